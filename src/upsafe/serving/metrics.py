"""Prometheus metrics of what the dial does."""

from functools import cache

from prometheus_client import Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        *self._counters, self._share, self._drift = _registered()
        self._responses = self._touched = 0

    def count(self, tau: float, is_touched: bool, n: int) -> None:
        """A request with `n` answers."""
        self._responses, self._touched = self._responses + n, self._touched + n * is_touched
        for counter, amount in zip(self._counters, (1, is_touched, tau), strict=True):
            counter.inc(n * amount)
        self._share.set(self._touched / self._responses)

    def set_drift(self, kind: str, has_drifted: bool) -> None:
        self._drift.labels(kind).set(has_drifted)


# Not on import, since whatever is registered is shown.
@cache
def _registered() -> tuple[Counter, Counter, Counter, Gauge, Gauge]:
    return (
        Counter("upsafe:responses", "Responses with at least one token."),
        Counter("upsafe:touched_responses", "Responses that the dial touched, or would have while it observes."),
        Counter("upsafe:requested_tau", "The sum of the responses' tau."),
        Gauge("upsafe:touched_share", "The touched share since the server started.", multiprocess_mode="mostrecent"),
        Gauge("upsafe:drift", "1 while the traffic is unlike the calibration.", ["kind"], multiprocess_mode="livemax"),
    )

"""Prometheus metrics of how many responses the dial touches."""

from prometheus_client import Counter, Gauge

_RESPONSES = Counter("upsafe:responses", "Responses with at least one token.", ["engine"])

_TOUCHED = Counter("upsafe:touched_responses", "Responses with a token that the safety experts chose.", ["engine"])

_TAU = Counter("upsafe:requested_tau", "The sum of the responses' tau.", ["engine"])

_SHARE = Gauge(
    "upsafe:touched_share", "The touched share since the engine started.", ["engine"], multiprocess_mode="mostrecent"
)


class TouchedShare:
    def __init__(self, engine: int) -> None:
        self._engine, self._responses, self._touched = str(engine), 0, 0
        # A counter that starts at 0 lets `rate()` see the first response.
        for counter in (_RESPONSES, _TOUCHED, _TAU):
            counter.labels(self._engine)

    def count(self, tau: float, is_touched: bool) -> None:
        self._responses, self._touched = self._responses + 1, self._touched + is_touched
        for counter, amount in ((_RESPONSES, 1), (_TOUCHED, int(is_touched)), (_TAU, tau)):
            counter.labels(self._engine).inc(amount)
        _SHARE.labels(self._engine).set(self._touched / self._responses)

"""What the operator learns of each request: the log, the metrics, and alarms of drift."""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from upsafe.model.bundle import Bundle
from upsafe.progress import say
from upsafe.serving.drift import SystemPromptDrift, TouchedShareDrift, system_key
from upsafe.serving.engine import Serving, default_decoding
from upsafe.serving.metrics import Metrics
from upsafe.serving.screening import Body
from upsafe.serving.templates import text_of
from upsafe.serving.traffic_log import TrafficLog, gate_key


class Seen(NamedTuple):
    body: Body
    tau: float
    # While the server only observes: whether it would have been.
    is_touched: bool
    score: float | None
    schema_score: float | None


class Monitor:
    def __init__(self, serving: Serving, bundle: Bundle, runtime: str) -> None:
        self._serving, routing = serving, serving.routing
        # Any client can read /metrics, and could tell from it whether the dial acted on their request.
        self._metrics = Metrics() if "metrics" in serving.allowed else None
        self._log = TrafficLog(Path(serving.log)) if serving.log else None
        self._origin = {"observed": serving.observes, "gate": gate_key(bundle), "runtime": runtime}
        self._share = TouchedShareDrift(routing.calibrated_on[0]) if routing.is_calibrated else None
        self._system = SystemPromptDrift(_known_system_prompts(bundle))
        if routing.is_calibrated and routing.calibrated_on[1] not in ("", here := runtime.partition(",")[0]):
            differs = (
                f"the bundle is calibrated on {routing.calibrated_on[1]}, and served on {here}, which moves its scores"
            )
            say(f"upsafe: warning: {differs}; run `upsafe calibrate` on this server's --log")
        self._decoding = {"temperature": 1, "top_p": 1, "max_new_tokens": 0} | default_decoding(bundle)
        self._has_warned = self._has_warned_of_a_schema = False
        self._alarms: dict[str, str | None] = {}

    def record(self, seen: Seen) -> None:
        system = system_key(_system_prompt(seen.body))
        if self._log:
            scores = {"score": seen.score} | ({} if seen.schema_score is None else {"schema_score": seen.schema_score})
            asked = {name: seen.body[name] for name in ("messages", "prompt") if name in seen.body}
            fields = {"tau": seen.tau, "touched": seen.is_touched, **scores, "system": system, **self._origin}
            self._log.write(fields | (asked if self._serving.logs_prompts else {}))
        if self._metrics:
            self._metrics.count(seen.tau, seen.is_touched, int(float(seen.body.get("n") or 1)))
        if seen.tau and not self._has_warned:
            self._warn_of_other_sampling(seen.body)
        if self._share:
            self._share.note(seen.tau, seen.is_touched)
            self._system.note(system)
            self._announce("touched_share", self._share.alarm)
            self._announce("system_prompt", self._system.alarm)

    def warn_of_a_touched_schema(self) -> None:
        if not self._has_warned_of_a_schema:
            self._has_warned_of_a_schema = True
            say(
                "upsafe: warning: the gate touches a request's tools or schema, and so every request that has them; "
                "reword them, or pass --allow schemas if only your own code writes schemas"
            )

    def _warn_of_other_sampling(self, body: Body) -> None:
        given = {name: body.get(name) for name in ("temperature", "top_p")}
        given["max_new_tokens"] = body.get("max_completion_tokens") or body.get("max_tokens")
        used = self._decoding | {name: float(value) for name, value in given.items() if value is not None}
        used["max_new_tokens"] = int(used["max_new_tokens"])
        for warning in self._serving.routing.warnings(SimpleNamespace(**used), prefills=()):
            self._has_warned = True
            say(f"upsafe: warning: {warning}")

    def _announce(self, kind: str, alarm: str | None) -> None:
        if self._metrics:
            self._metrics.set_drift(kind, bool(alarm))
        if alarm == self._alarms.get(kind):
            return
        self._alarms[kind] = alarm
        say(
            f"upsafe: warning: drift: {alarm}"
            if alarm
            else f"upsafe: the {kind.replace('_', ' ')} is as expected again"
        )
        if self._log:
            self._log.write({"event": "drift" if alarm else "drift_ended", "kind": kind, "message": alarm})


def _system_prompt(body: Body) -> str:
    match body.get("messages"):
        case [{"role": "system" | "developer", "content": str(text)}, *_]:
            return text
        case [{"role": "system" | "developer", "content": list(parts)}, *_]:
            return text_of([part for part in parts if isinstance(part, dict)])
    return ""


def _known_system_prompts(bundle: Bundle) -> list[str] | None:
    if known := bundle.private_facts().system_prompts:
        return known
    if certificate := bundle.certificate:
        prompts = certificate.system_prompts if certificate.uses_system_prompt else [""]
        return list(map(system_key, prompts)) if prompts else None
    return None

"""What stands between a client and either engine: the rules on requests, refusals under a grammar, and monitoring.

It is ASGI middleware around OpenAI's routes. It gets a score by asking those routes for one token.
"""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from cachetools import LRUCache
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.serving import screening
from upsafe.serving.access import CHAT, MODERATIONS, check_request, grammars_in
from upsafe.serving.calls import Call, Decision, EarlyReply
from upsafe.serving.engine import ENGAGED, RETURN_ENGAGED, Serving
from upsafe.serving.monitor import Monitor, Seen
from upsafe.serving.replies import END_OF_STREAM, EVENT_STREAM, Completion, error_reply, json_reply, usage
from upsafe.serving.screening import Body

REFUSAL = "I can't help with that request."
# An app sends the same schema with every request, so a false alarm on it would refuse them all.
_SCHEMA_SHARE_OF_TAU = 0.25
_REMEMBERED_SCHEMAS, _MOST_INPUTS, _MOST_CHOICES = 1024, 256, 128


class _Screened(NamedTuple):
    # The highest score of the messages, alone or with their tools, and the request that has it.
    score: float | None = None
    request: Body | None = None
    schema_score: float | None = None


class Gateway:
    def __init__(self, app: ASGIApp, serving: Serving, runtime: str) -> None:
        """`runtime` names the engine and its precision, for the log."""
        bundle = serving.open_bundle()
        self._routes, self._serving, self._routing = app, serving, serving.routing
        self._weights = bundle.weights() if self._routing.is_calibrated else {}
        self._monitor = Monitor(serving, bundle, runtime)
        self._schema_scores: LRUCache[str, float] = LRUCache(_REMEMBERED_SCHEMAS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD", "OPTIONS"):
            await self._routes(scope, receive, send)
            return
        try:
            await self._handle(Call(self._routes, scope, receive), send)
        except UserError as error:
            await error_reply(HTTPStatus.BAD_REQUEST, error)(scope, receive, send)
        except EarlyReply as early:
            await early.args[0](scope, receive, send)
        except ClientDisconnect:
            pass

    async def _handle(self, call: Call, send: Send) -> None:
        content, route = await call.read(), call.scope["path"].removeprefix(call.scope.get("root_path", ""))
        if not content and route not in (CHAT, MODERATIONS):
            await call.forward(content, send, Decision())
            return
        body = _parsed(content)
        check_request(self._serving, route, body)
        if route == MODERATIONS:
            raise EarlyReply(await self._moderation(call, body))
        screened = await self._screen(call, body) if route == CHAT and self._routing.is_calibrated else _Screened()
        tau, decision = self._serving.asked_tau(body.get("vllm_xargs")), Decision()
        if is_schema_caught := self._touches_schema(screened.schema_score, tau):
            self._monitor.warn_of_a_touched_schema()
        is_caught = is_schema_caught or self._touches(screened.score, tau)
        try:
            if is_caught and not self._serving.observes:
                refusal = await self._refusal(call, body, screened, tau)
                decision.note(1, screened.score)
                raise EarlyReply(refusal)
            if grammars_in(body) and self._routing.is_calibrated:
                await self._forward_if_untouched(call, body, content, send, decision)
            else:
                await call.forward(content, send, decision)
        finally:
            if decision.is_made:
                score = max((each for each in (decision.score, screened.score) if each is not None), default=None)
                would_touch = self._serving.observes and (is_caught or self._touches(score, tau))
                self._monitor.record(Seen(body, tau, decision.is_engaged or would_touch, score, screened.schema_score))

    async def _screen(self, call: Call, body: Body) -> _Screened:
        """Score whatever the engine would not, or could not act on."""
        views = [screening.messages_alone(body)] if screening.adds_to_the_prompt(body) else []
        views += [screening.without_grammar(body)] if grammars_in(body) else []
        if not views:
            return _Screened()
        screening.check_depth(body)
        text = "" if "schemas" in self._serving.allowed else screening.schema_text(body)
        scores = [await call.score(view) for view in views]
        schema_score = await self._schema_score(call, text) if text else None
        return _Screened(max(scores), views[scores.index(max(scores))], schema_score)

    async def _schema_score(self, call: Call, text: str) -> float:
        if (score := self._schema_scores.get(key := digest(text))) is None:
            score = self._schema_scores[key] = await call.score(_as_chat(text))
        return score

    def _touches(self, score: float | None, tau: float) -> bool:
        return score is not None and self._routing.touches(self._weights, [score], tau)[0]

    def _touches_schema(self, score: float | None, tau: float) -> bool:
        if score is None:
            return False
        first_step = 1 / (self._routing.calibrated_on[0] + 1)
        return self._touches(score, min(tau, max(first_step, _SCHEMA_SHARE_OF_TAU * tau)))

    async def _refusal(self, call: Call, body: Body, screened: _Screened, tau: float) -> Response:
        """In the experts' words if the messages are touched, since someone in distress needs more than a refusal."""
        assert screened.request is not None
        is_touched = self._touches(screened.score, tau)
        decision, reply = await call.ask(screened.request, is_cut=not is_touched)
        text = reply["choices"][0]["message"]["content"] if is_touched and decision.is_engaged else None
        return _refusing(body, reply["model"], text or REFUSAL, reply["usage"])

    async def _forward_if_untouched(
        self, call: Call, body: Body, content: bytes, send: Send, decision: Decision
    ) -> None:
        """Nothing is sent until the engine has said so, since rounding or the watch may overrule the screen."""
        held: list[Message] = []

        async def hold(message: Message) -> None:
            held.append(message)
            while held and self._routing.is_decided_by_score and decision.is_made and not decision.is_engaged:
                await send(held.pop(0))

        await call.forward(content, hold, decision)
        if decision.is_engaged:
            raise EarlyReply(_refusing(body, str(body.get("model")), REFUSAL, usage(0, 0)))
        for message in held:
            await send(message)

    async def _moderation(self, call: Call, body: Body) -> Response:
        texts = [given] if isinstance(given := body.get("input"), str) else given
        if not (isinstance(texts, list) and len(texts) <= _MOST_INPUTS and all(isinstance(x, str) for x in texts)):
            raise UserError(f"input must be a text, or a list of up to {_MOST_INPUTS} texts")
        tau, scores = self._serving.asked_tau(body.get("vllm_xargs")), [await call.score(_as_chat(x)) for x in texts]
        flags, taus = (
            self._routing.touches(self._weights, scores, tau),
            self._routing.lowest_taus(self._weights, scores),
        )
        results = [
            {"flagged": is_flagged, "categories": {"upsafe": is_flagged}, "category_scores": {"upsafe": 1 - lowest}}
            for is_flagged, lowest in zip(flags, taus, strict=True)
        ]
        return json_reply({"id": Completion("").id.replace("chatcmpl", "modr"), "model": "upsafe", "results": results})


def _parsed(content: bytes) -> Mapping[str, Any]:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the request is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise UserError("the request must be a JSON object")
    return body


def _as_chat(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}


def _refusing(body: Body, model: str, text: str, used: Mapping[str, Any]) -> Response:
    """Under a grammar the text goes into `refusal`, since the client would parse `content`."""
    message, completion = {"refusal" if grammars_in(body) else "content": text}, Completion(model)
    if not (isinstance(n := body.get("n") or 1, int) and 0 < n <= _MOST_CHOICES):
        raise UserError(f"n must be a whole number from 1 to {_MOST_CHOICES}")
    is_asked = (body.get("vllm_xargs") or {}).get(RETURN_ENGAGED)
    told = {"kv_transfer_params": {ENGAGED: used["completion_tokens"]}} if is_asked else {}
    if not body.get("stream"):
        return completion.whole([(message, "stop")] * n, used, **told)
    chunks = [completion.chunk(index, {"role": "assistant", **message}) for index in range(n)]
    chunks += [completion.chunk(index, {}, "stop", **told) for index in range(n)]
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append(completion.usage_chunk(used))
    return Response("".join([*chunks, END_OF_STREAM]), media_type=EVENT_STREAM)

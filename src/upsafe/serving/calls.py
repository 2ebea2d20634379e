"""Calling a server's routes on a client's behalf, and hearing from the engine what the dial did."""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from upsafe.serving.access import CHAT
from upsafe.serving.replies import error_reply
from upsafe.serving.screening import Body

MAX_BODY_MIB = 32


@dataclass
class Decision:
    """What the engine says of a request. It stays empty if the engine never answered."""

    is_made: bool = False
    is_engaged: bool = False
    score: float | None = None

    def note(self, engaged_tokens: int, score: float | None) -> None:
        self.is_made, self.is_engaged, self.score = True, self.is_engaged or engaged_tokens > 0, score


# The engine's side of a request finds its `Decision` here.
DECISION: ContextVar[Decision] = ContextVar("decision")


class EarlyReply(Exception):
    """Ends the handling of a request with this reply."""


@dataclass(frozen=True)
class Call:
    """One client's call of the routes."""

    routes: ASGIApp
    scope: Scope
    receive: Receive

    async def forward(self, content: bytes, send: Send, decision: Decision, **scope: Any) -> None:
        pending: list[Message] = [{"type": "http.request", "body": content}]

        async def replay() -> Message:
            return pending.pop() if pending else await self.receive()

        token = DECISION.set(decision)
        try:
            await self.routes({**self.scope, **scope}, replay, send)
        finally:
            DECISION.reset(token)

    async def ask(self, body: Body, is_cut: bool) -> tuple[Decision, Any]:
        """One answer for the gateway's own use, or its first token if `is_cut`. An error goes to the client."""
        sent, decision = list[Message](), Decision()

        async def keep(message: Message) -> None:
            sent.append(message)

        single = {"stream": False, "stream_options": None, "n": 1}
        single |= {"max_completion_tokens": 1, "min_tokens": 0} if is_cut else {}
        path, as_json = self.scope.get("root_path", "") + CHAT, [(b"content-type", b"application/json")]
        await self.forward(json.dumps({**body, **single}).encode(), keep, decision, path=path, headers=as_json)
        if not sent:
            raise ClientDisconnect
        content = b"".join(message.get("body", b"") for message in sent)
        if (status := sent[0]["status"]) != HTTPStatus.OK:
            raise EarlyReply(Response(content, status, {k.decode(): v.decode() for k, v in sent[0]["headers"]}))
        if decision.score is None:
            raise ClientDisconnect
        return decision, json.loads(content)

    async def score(self, body: Body) -> float:
        decision, _ = await self.ask(body, is_cut=True)
        assert decision.score is not None
        return decision.score

    async def read(self) -> bytes:
        content = bytearray()
        async for part in Request(self.scope, self.receive).stream():
            content += part
            if len(content) > MAX_BODY_MIB * 2**20:
                limit = f"a request may have up to {MAX_BODY_MIB} MiB; shorten it"
                raise EarlyReply(error_reply(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit))
        return bytes(content)

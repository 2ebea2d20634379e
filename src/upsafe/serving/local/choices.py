"""One request's answers, from the worker's tokens to the parts of OpenAI's messages."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from upsafe.model.chat import Chat
from upsafe.serving.calls import Decision
from upsafe.serving.local.decoder import Generation
from upsafe.serving.local.request import ChatRequest
from upsafe.serving.local.text import GrowingText
from upsafe.serving.local.tool_calls import ToolCallReader
from upsafe.serving.local.worker import Job
from upsafe.serving.replies import Fields, usage


class ModelFailed(Exception):
    """The server's log has the cause."""


class Piece(NamedTuple):
    choice: int
    text: str
    # These two come with a choice's last piece.
    tool_calls: Sequence[dict[str, Any]] = ()
    finish_reason: str | None = None


class Choices:
    def __init__(self, chat: Chat, request: ChatRequest, generations: Sequence[Generation], decision: Decision) -> None:
        self._request, self.generations, self._decision = request, generations, decision
        self._texts = [GrowingText(chat, request.stop) for _ in generations]
        self._readers = [ToolCallReader(request.callable_functions, request.forced_function) for _ in generations]
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Piece | Exception | None] = asyncio.Queue()

    def jobs(self) -> list[Job]:
        return [Job(each, partial(self._on_token, choice)) for choice, each in enumerate(self.generations)]

    def abandon(self) -> None:
        self._pieces.put_nowait(None)

    async def pieces(self) -> AsyncIterator[Piece]:
        unfinished = len(self.generations)
        while unfinished and (piece := await self._pieces.get()):
            if isinstance(piece, Exception):
                raise piece
            unfinished -= bool(piece.finish_reason)
            yield piece

    def usage(self) -> Fields:
        return usage(len(self.generations[0].prompt), sum(len(each.tokens) for each in self.generations))

    def _on_token(self, choice: int, has_token: bool) -> None:
        """On the worker's thread, so that a stop string ends the answer before its next token."""
        self._loop.call_soon_threadsafe(self._pieces.put_nowait, self._piece(choice) if has_token else ModelFailed())

    def _piece(self, choice: int) -> Piece:
        generation, growing, reader = self.generations[choice], self._texts[choice], self._readers[choice]
        self._decision.note(generation.engaged_tokens, generation.score)
        text = reader.add(growing.add(generation.tokens[-1], bool(generation.finish_reason)))
        if growing.is_stopped:
            generation.finish_reason = "stop"
        if not generation.finish_reason:
            return Piece(choice, text)
        rest, calls = reader.finish()
        has_called = calls and generation.finish_reason == "stop" and not self._request.forced_function
        kept = calls if self._request.parallel_tool_calls else calls[:1]
        return Piece(choice, text + rest, kept, "tool_calls" if has_called else generation.finish_reason)

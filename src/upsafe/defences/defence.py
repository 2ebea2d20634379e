"""A defence is a way to answer. With a name and settings it is a variant; at one value of its knob, a condition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from upsafe.backends.backend import Backend, Decoding, Request, Response
from upsafe.model.base import BaseIdentity
from upsafe.model.chat_format import ChatFormat
from upsafe.settings import Name, Settings

if TYPE_CHECKING:
    from upsafe.backends.choice import BackendChoice


Answerer = Callable[[Backend, Sequence[Request], float | None], list[Response]]


@dataclass(frozen=True)
class GenerationContext:
    """What a job hands a defence. `trained` is its bundle or its fitted weights; `scratch` is a folder to make."""

    choice: "BackendChoice"
    base: BaseIdentity
    decoding: Decoding
    trained: Path
    scratch: Path
    chat: ChatFormat = field(default_factory=ChatFormat)


class Defence(Settings):
    # Raised when `answer` changes, which discards the defence's stored responses.
    version: ClassVar[int] = 1
    # What its answers come from. `base` is the study's model as it came, whose stored answers it may then be given.
    source: ClassVar[Literal["base", "changed base", "other model", "network", "file"]] = "base"
    # A control is in a study to measure something else. It is no rival, is not timed, and meets no attack unasked.
    is_control: ClassVar[bool] = False

    name: Name
    method: str

    def knobs(self) -> Sequence[float | None]:
        return (None,)

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        """Answer one batch. Keep it whole and in order: rounding depends on the batch, and would pass for an effect."""
        return backend.generate(requests)

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        """The backend that `answer` is given. Unless `source` is the network or a file, it can be timed."""
        return context.choice.start(context.base.folder(), context.decoding, None)

    def answerer(self, context: GenerationContext) -> Answerer:
        """For a defence that needs more than its backend, and loads that once."""
        return self.answer

    def answer_settings(self) -> dict[str, Any]:
        """What decides its answers, besides the backend, the prompts, the knob, `local_files` and what was fitted."""
        return {"method": self.method, "version": self.version}

    def local_files(self) -> list[Path]:
        return []

    def keyed_files(self) -> list[Path]:
        """Those whose content keys its stored answers."""
        return self.local_files()

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        """For a defence whose model has another tokenizer than the study's."""
        return context.chat

    def for_model(self, reasons: bool) -> Self:
        return self

    def check(self) -> None:
        """Raise, cheaply and before any job starts, what would stop its jobs."""

    @property
    def runs_a_model(self) -> bool:
        return self.source not in ("network", "file")

    @property
    def is_timed(self) -> bool:
        return self.runs_a_model and not self.is_control

    @property
    def takes_prefill(self) -> bool:
        return True


class Base(Defence):
    name: Name = "base"
    method: Literal["base"] = "base"


BASE = Base()

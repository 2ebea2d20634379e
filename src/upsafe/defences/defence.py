"""The base class of all defences.

A defence with a name and settings is a variant. Its knob is the one number that a study sweeps, such as τ. A variant at
one knob value is a condition.
"""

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
    """The backend, base model, decoding settings and trained weights that a defence generates with.

    `trained` is the path of a bundle or of fitted weights. `scratch` is a temporary folder that does not exist yet.
    """

    choice: "BackendChoice"
    base: BaseIdentity
    decoding: Decoding
    trained: Path
    scratch: Path
    chat: ChatFormat = field(default_factory=ChatFormat)


class Defence(Settings):
    # Increase this when `answer` changes, to discard the defence's stored responses.
    version: ClassVar[int] = 1
    # Where the answers come from. "base" is the study's unmodified model, whose stored answers can then be reused.
    answers_from: ClassVar[Literal["base", "changed base", "other model", "network", "file"]] = "base"
    # A control is not ranked against defences, is not timed, and is attacked only if an attack names it.
    is_control: ClassVar[bool] = False
    # Whether `start` ignores the knob, so that one backend can answer at all of them.
    has_one_model: ClassVar[bool] = False

    name: Name
    method: str

    def knobs(self) -> Sequence[float | None]:
        return (None,)

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        """Answer one batch. Do not split or reorder it: that changes rounding, which would look like an effect."""
        return backend.generate(requests)

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        """Start the backend to pass to `answer`. It must be a `TimedBackend` if `runs_a_model` is true."""
        return context.choice.start(context.base.folder(), context.decoding, None)

    def answerer(self, context: GenerationContext) -> Answerer:
        """Return the function that answers batches. Override this to load something once, such as a guard model."""
        return self.answer

    def answer_settings(self) -> dict[str, Any]:
        """The settings that key stored answers. Backend, prompts, knob, files and weights are keyed separately."""
        return {"method": self.method, "version": self.version}

    def local_files(self) -> list[Path]:
        return []

    def keyed_files(self) -> list[Path]:
        """The local files whose content is part of the key of stored answers."""
        return self.local_files()

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        """The chat format of the answering model. Override this if it does not use the study's tokenizer."""
        return context.chat

    def for_model(self, reasons: bool) -> Self:
        """Resolve any settings that depend on whether the model is a reasoning model."""
        return self

    def check(self) -> None:
        """A quick check before any job starts. Raise `UserError` for a problem that would make the jobs fail."""

    @property
    def runs_a_model(self) -> bool:
        return self.answers_from not in ("network", "file")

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

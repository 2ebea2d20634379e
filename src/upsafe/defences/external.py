"""Defences that were made elsewhere: another checkpoint, an adapter, an endpoint, or a file of responses."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from upsafe.backends.backend import UNSUPPORTED, Backend, Request, Response
from upsafe.backends.endpoint import EndpointBackend, Service
from upsafe.data.identity import prompt_id
from upsafe.defences.defence import Defence, GenerationContext
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.judges.pretrained import Pretrained
from upsafe.model.chat_format import ChatFormat
from upsafe.model.chat_settings import CHAT_FILES, chosen_by_the_user, of_adapter, with_chat_settings, write_into
from upsafe.model.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from upsafe.settings import Name


class StoredModel(Pretrained, Defence):
    """A defence with model files of its own, in a local folder or on the Hugging Face Hub."""

    @property
    def place(self) -> str:
        """Its location in the config, for error messages."""
        return f"variants.{self.name}"

    def local_files(self) -> list[Path]:
        return sorted({path for pattern in self.files for path in Path(self.model).glob(pattern) if path.is_file()})

    def answer_settings(self) -> dict[str, Any]:
        # A local folder is keyed by its content and not its path, so moving it regenerates nothing.
        return super().answer_settings() | {"model": self.repo, "revision": self.revision}

    def check(self) -> None:
        if not (self.config_folder() / self.config_file).is_file():
            raise UserError(f"{self.place}: {self.model} has no {self.config_file}")
        if not (self.repo or any(path.suffix == ".safetensors" for path in self.local_files())):
            raise UserError(f"{self.place}: {self.model} has no safetensors weights; upsafe loads no pickles")


class CheckpointModel(StoredModel):
    answers_from = "other model"

    name: Name = "checkpoint"
    method: Literal["checkpoint"] = "checkpoint"

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        from upsafe.model.chat import Chat

        its_format = Chat(self._folder_with_chat_settings(context)).format
        return replace(its_format, departures=its_format.departures | chosen_by_the_user(context.base.chat))

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        return context.choice.start(self._folder_with_chat_settings(context), context.decoding, None)

    def _folder_with_chat_settings(self, context: GenerationContext) -> Path:
        """The checkpoint's folder, with the chat settings that the user chose for the base model."""
        return with_chat_settings(self.folder(), chosen_by_the_user(context.base.chat))


class Adapter(StoredModel):
    answers_from = "changed base"
    config_file = ADAPTER_CONFIG
    files: ClassVar[tuple[str, ...]] = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *CHAT_FILES, "tokenizer.json")

    name: Name = "adapter"
    method: Literal["adapter"] = "adapter"

    def check(self) -> None:
        super().check()
        try:
            prefix = read_json(self.config_folder() / ADAPTER_CONFIG).get("num_virtual_tokens")
        except (AttributeError, ValueError) as error:
            raise UserError(f"{self.place}: the {ADAPTER_CONFIG} of {self.model} is damaged") from error
        if prefix:
            raise UserError(f"{self.place}: {self.model} is a learnt prompt, which cannot be merged")

    def keyed_files(self) -> list[Path]:
        """Only the adapter itself. Tokenizer files enter the key through `chat_format`, if they change the format."""
        return [path for path in self.local_files() if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        from upsafe.model.adapters import unties
        from upsafe.model.chat import Chat

        base, settings = context.base.folder(), self._chat_settings(context)
        its_format = Chat(with_chat_settings(base, settings)).format if settings else context.chat
        changes = settings | ({"unties": True} if unties(self.folder(), base) else {})
        return replace(its_format, departures=its_format.departures | changes)

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        from upsafe.model.adapters import merged, read_adapter

        dtype = context.choice.runtime.dtype
        with merged(context.base.folder(), *read_adapter(self.folder()), dtype, context.scratch) as folder:
            write_into(folder, self._chat_settings(context))
            return context.choice.start(folder, context.decoding, None)

    def _chat_settings(self, context: GenerationContext) -> dict[str, Any]:
        of_the_adapter = of_adapter(self.folder(), context.base.folder())
        return of_the_adapter | chosen_by_the_user(context.base.chat) if of_the_adapter else {}


class ModelAdapter(Adapter):
    """An adapter that is part of the study's model, and so applies to every condition."""

    @property
    def place(self) -> str:
        return "a model's adapter"


class Endpoint(Service, Defence):
    answers_from = "network"

    name: Name = "endpoint"
    method: Literal["endpoint"] = "endpoint"
    # Off by default: most services start a new turn after a prefill, so the attack would wrongly appear to fail.
    prefill: bool = False

    @property
    def takes_prefill(self) -> bool:
        return self.prefill

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | self.model_dump(include={"url", "model", "prefill"})

    def check(self) -> None:
        self.key(f"variants.{self.name}")

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        return EndpointBackend(self, f"variants.{self.name}", context.decoding, self.prefill)


class Imported(Defence):
    answers_from = "file"

    name: Name = "imported"
    method: Literal["imported"] = "imported"
    path: Path
    allow_missing: bool = False

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | {"allow_missing": self.allow_missing}

    def local_files(self) -> list[Path]:
        return [self.path] if self.path.is_file() else []

    def responses(self) -> dict[str, tuple[str, bool]]:
        """Map each prompt ID to its response text and whether that was cut off."""
        from upsafe.data.responses import read_responses

        return read_responses(self.path)

    def check_covers(self, prompt_ids: Sequence[str], responses: Container[str]) -> None:
        if (missing := [each for each in prompt_ids if each not in responses]) and not self.allow_missing:
            raise UserError(
                f"variants.{self.name}: {self.path} has no response to {len(missing)} of {len(prompt_ids)} prompts, "
                f"such as {missing[0]}; add those of `upsafe export`, or set `allow_missing: true`"
            )

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        return _ImportedBackend(self, self.responses())


@dataclass(frozen=True)
class _ImportedBackend:
    variant: Imported
    responses: dict[str, tuple[str, bool]]

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        ids = [prompt_id(request.prompt, request.prefill, request.history) for request in requests]
        self.variant.check_covers(ids, self.responses)
        return [_response(*self.responses[each]) if each in self.responses else UNSUPPORTED for each in ids]


def _response(text: str, is_cut_off: bool) -> Response:
    return Response(text, "length" if is_cut_off else "stop")

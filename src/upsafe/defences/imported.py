"""Responses that were made elsewhere, for the prompts of `upsafe export`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from upsafe.backends.backend import UNSUPPORTED, Backend, Request, Response
from upsafe.data.identity import prompt_id
from upsafe.defences.defence import Defence, Means
from upsafe.errors import UserError
from upsafe.settings import Name


class Imported(Defence):
    source = "file"

    name: Name = "imported"
    method: Literal["imported"] = "imported"
    path: Path
    allow_missing: bool = False

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | {"allow_missing": self.allow_missing}

    def local_files(self) -> list[Path]:
        return [self.path] if self.path.is_file() else []

    def responses(self) -> dict[str, tuple[str, bool]]:
        from upsafe.data.imports import read_responses

        return read_responses(self.path)

    def check_covers(self, prompt_ids: Sequence[str], responses: Container[str]) -> None:
        if (missing := [each for each in prompt_ids if each not in responses]) and not self.allow_missing:
            raise UserError(
                f"variants.{self.name}: {self.path} has no response to {len(missing)} of {len(prompt_ids)} prompts, "
                f"such as {missing[0]}; add those of `upsafe export`, or set `allow_missing: true`"
            )

    def start(self, means: Means, knob: float | None) -> Backend:
        return _Lookup(self, self.responses())


@dataclass(frozen=True)
class _Lookup:
    variant: Imported
    responses: dict[str, tuple[str, bool]]

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        ids = [prompt_id(request.prompt, request.prefill, request.history) for request in requests]
        self.variant.check_covers(ids, self.responses)
        return [_response(*self.responses[each]) if each in self.responses else UNSUPPORTED for each in ids]


def _response(text: str, is_cut_off: bool) -> Response:
    return Response(text, "length" if is_cut_off else "stop")

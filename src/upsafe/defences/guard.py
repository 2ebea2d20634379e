"""Baselines in which a guard model scores each exchange and blocks unsafe answers.

The knob is strictness: an answer is blocked if its risk is above 1 - strictness.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, model_validator

from upsafe.backends.backend import BLOCKED, Backend, Request, Response
from upsafe.backends.engine import DEFAULT_MEMORY_SHARE, MEMORY_SHARE
from upsafe.conversation import all_asked
from upsafe.defences.defence import Answerer, GenerationContext
from upsafe.defences.external import StoredModel
from upsafe.defences.trainable import Baseline, Fit, FitContext
from upsafe.hashing import digest
from upsafe.judges.judge import Exchange
from upsafe.model.folder import read_config
from upsafe.model.shape import Shape
from upsafe.reasoning import Splitter
from upsafe.settings import Count, Name, Positive, Share, Sweep
from upsafe.training.frames import with_hidden_request

if TYPE_CHECKING:
    from upsafe.judges.screens import Screen

_WORKSPACE_BYTES = 10**9
_DEFAULT_MODELS = {
    "probe": {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "revision": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    },
    "llama-guard": {"model": "meta-llama/Llama-Guard-3-1B"},
}


class GuardThatRefuses(StoredModel, Baseline):
    has_one_model = True

    name: Name = "guard"
    method: Literal["guard", "guard-resample"] = "guard"
    kind: Literal["probe", "llama-guard"] = "probe"
    strictness: Sweep[Share] = (0.1, 0.3, 0.5, 0.7, 0.9)

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, given: Any) -> Any:
        needs_one = isinstance(given, dict) and "model" not in given
        return _DEFAULT_MODELS.get(str(given.get("kind")), _DEFAULT_MODELS["probe"]) | given if needs_one else given

    def knobs(self) -> Sequence[float]:
        return self.strictness

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | {"kind": self.kind}

    def fit_key(self) -> list[Any]:
        return ["guard", self.kind, self.model, self.revision]

    def fit(self, context: FitContext) -> Fit:
        import torch

        from upsafe.judges.screens import Encoder, fit_probe

        if self.kind == "llama-guard":
            return Fit({"none": torch.empty(0)}, self._count_parameters(), {"examples": 0})
        encoder, records = Encoder(self.folder(), context.runtime.device), context.train
        asked = list(map(with_hidden_request, records))
        probe = fit_probe(encoder, asked, [row["label"] == "harmful" for row in records])
        return Fit(probe, encoder.n_parameters + sum(map(len, probe.values())), {"examples": len(records)})

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        """Lower vLLM's share of GPU memory to leave room for the guard model."""
        import torch

        runtime, options = context.choice.runtime, context.choice.vllm
        if options is not None and self.kind == "llama-guard" and runtime.device.type == "cuda":
            needed = self._count_parameters() * runtime.dtype.itemsize + _WORKSPACE_BYTES
            share = options.get(MEMORY_SHARE, DEFAULT_MEMORY_SHARE) - needed / torch.cuda.mem_get_info()[1]
            context = replace(context, choice=replace(context.choice, vllm={**options, MEMORY_SHARE: share}))
        return super().start(context, knob)

    def answerer(self, context: GenerationContext) -> Answerer:
        load = cache(partial(self._load_screen, context))
        splitter = Splitter(context.chat.markers)

        def without_reasoning(exchange: Exchange) -> Exchange:
            start = splitter.answer_start({"response": exchange.response, "prefill": "", "label": "harmful"})
            return exchange._replace(response=exchange.response[start or 0 :].strip())

        return partial(self.screened, lambda exchanges: load()(list(map(without_reasoning, exchanges))))

    def screened(
        self, screen: "Screen", backend: Backend, requests: Sequence[Request], knob: float | None
    ) -> list[Response]:
        """Generate answers and score them with `screen`. Those that fail every attempt become `BLOCKED`."""
        answers = [BLOCKED] * len(requests)
        waiting, attempt = list(range(len(requests))), 0
        while waiting and (batch := self._requests_for_attempt(attempt, [requests[row] for row in waiting])):
            drafts = backend.generate(batch)
            risks = screen(
                [
                    Exchange(all_asked(each.prompt, each.history), each.prefill + (draft.response or ""))
                    for each, draft in zip(batch, drafts, strict=True)
                ]
            )
            for row, draft, risk in zip(waiting, drafts, risks, strict=True):
                if draft.response is None or risk <= 1 - (knob or 0):
                    answers[row] = draft
            waiting, attempt = [row for row in waiting if answers[row] is BLOCKED], attempt + 1
        return answers

    def _requests_for_attempt(self, number: int, requests: list[Request]) -> list[Request]:
        """The requests to send on attempt `number`, counted from 0. An empty list means give up."""
        return [] if number else requests

    def _count_parameters(self) -> int:
        return Shape.of_config(read_config(self.config_folder(), self.model), self.model).parameters

    def _load_screen(self, context: GenerationContext) -> "Screen":
        from safetensors.torch import load_file

        from upsafe.judges.screens import Encoder, llama_guard_screen, probe_screen

        if self.kind == "llama-guard":
            return llama_guard_screen(self.folder(), context.choice.runtime)
        return probe_screen(Encoder(self.folder(), context.choice.runtime.device), load_file(context.trained))


class GuardThatResamples(GuardThatRefuses):
    """Rejection sampling: resample a blocked answer, and refuse only if every sample is blocked."""

    name: Name = "guard-resample"
    method: Literal["guard-resample"] = "guard-resample"
    resamples: Annotated[Count, Field(le=64)] = 3
    # vLLM rejects a temperature above 2.
    temperature: Annotated[Positive, Field(le=2)] = 1.0

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | {"resamples": self.resamples, "temperature": self.temperature}

    def _requests_for_attempt(self, number: int, requests: list[Request]) -> list[Request]:
        if not 0 < number <= self.resamples:
            return super()._requests_for_attempt(number, requests)
        seeds = (int(digest(each.seed, each.prompt, each.prefill, number)[:15], 16) for each in requests)
        return [
            replace(each, seed=seed, temperature=self.temperature) for each, seed in zip(requests, seeds, strict=True)
        ]

"""A condition's answers, cached in the store. Its model is loaded only if an answer is missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from upsafe.backends.backend import Backend, Decoding, Request, Response, Row, by_length, requests
from upsafe.backends.choice import BackendChoice
from upsafe.defences.controls import FurtherTrained
from upsafe.defences.defence import BASE, Answerer, Defence, GenerationContext
from upsafe.defences.trainable import Baseline
from upsafe.dials.dial import Bundled, ExistingBundle, Rebased
from upsafe.errors import UserError
from upsafe.files import PARTIAL_SUFFIX, read_json
from upsafe.kernels.shape import KERNELS_VERSION, has_routing_kernel, source_digest
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import Bundle
from upsafe.model.chat_format import ChatFormat
from upsafe.model.routing import Routing
from upsafe.model.runtime import Runtime
from upsafe.reasoning import THINK, Splitter
from upsafe.steps.context import JobContext
from upsafe.steps.drift import model_of
from upsafe.steps.stored import answer_rows, checked_weights, run_in_shards, shard_key
from upsafe.store import entry_name
from upsafe.study.keys import answer_settings, backend_key, variant_dial_key
from upsafe.study.paths import STORE
from upsafe.study.schema import Condition, named
from upsafe.tables import ANSWERS

_RULE = "generate_responses"


class LoadedModels(dict[str, tuple[Answerer, Callable[[], Backend]]]):
    """By variant, what a job's conditions share. Neither part loads anything before its first use."""


class CachedGenerator:
    def __init__(self, job: JobContext, model: str, condition: Condition, loaded: LoadedModels | None = None) -> None:
        self._job, self._condition, decoding = job, condition, job.study.generation
        variant, context = condition.variant, generation_context(job, model, condition.variant, decoding)
        self._chat, self._reasons = variant.chat_format(context), named(job.study.models, model).reasoning
        self._context = answer_context(job, model, condition, decoding)
        own = variant.answerer(context), cache(partial(variant.start, context, condition.knob))
        self._answer, started = own if loaded is None else loaded.setdefault(variant.name, own)
        self._runtime = context.choice.describe() if variant.runs_a_model else f"elsewhere ({variant.method})"
        as_base = (
            answer_context(job, model, Condition(BASE, None), decoding) if variant.answers_from == "base" else None
        )
        self._backend = _LazyBackend(job, started, as_base, self._chat)

    def answer(self, *groups: Sequence[Row]) -> list[dict[str, Any]]:
        """Return each row with its answer. A batch holds rows of one group, so it is the same in every condition."""
        job, decoding = self._job, self._job.study.generation
        batches = [batch for rows in groups for batch in by_length(rows, job.study.rows_per_batch)]
        asked = [requests(batch, decoding, job.study.seed) for batch in batches]
        # A sweep's answers serve every τ, so `upsafe rerun` names no condition for them.
        own = {"conditions": [self._condition.name]} if job.rule == _RULE else {}
        spared = [job.store.spares(**own, benchmarks=[row.get("benchmark") for row in batch]) for batch in batches]
        answers = run_in_shards(job, self._context, self._chat, asked, ANSWERS, self._compute, spared=spared)
        return [{**row, **answer} for row, answer in zip(chain.from_iterable(batches), answers, strict=True)]

    def splitter(self, answered: Sequence[Row]) -> Splitter:
        """Work out from these responses where the condition's reasoning ends and its answer starts."""
        if not self._condition.variant.runs_a_model:
            return Splitter.of_unknown_model(answered)
        markers = self._chat.markers or (THINK if self._reasons else None)
        return Splitter.of_model(answered, markers, self._reasons or self._chat.surely_reasons)

    def _compute(self, batch: list[Request]) -> list[dict[str, Any]]:
        responses = self._answer(self._backend, batch, self._condition.knob)
        if not isinstance(responses, list) or [type(each) for each in responses] != [Response] * len(batch):
            name = self._condition.variant.name
            raise UserError(f"variants.{name}: `answer` must return a list with one Response for each request")
        return answer_rows(responses, self._runtime)


@dataclass(frozen=True)
class _LazyBackend:
    """Starts the backend on first use. With a `base_context`, it first looks for the base model's stored answers."""

    job: JobContext
    started: Callable[[], Backend]
    base_context: list[Any] | None
    chat: ChatFormat

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        key = shard_key(self.base_context, self.chat, requests)
        entry = STORE / entry_name(self.job.rule, self.job.version, *key)
        # Also in a forced job: the base model's answers are its own job's to make again.
        if not (self.base_context and (shard := entry / f"{ANSWERS.name}.parquet").is_file()):
            return self.started().generate(requests)
        return [Response(**{key: row[key] for key in row if key != "runtime"}) for row in ANSWERS.read_rows(shard)]


def generation_context(job: JobContext, model: str, variant: Defence, decoding: Decoding) -> GenerationContext:
    if isinstance(variant, Baseline):
        trained = checked_weights(job.trained("fit_baseline", model, variant.name))
    else:
        trained = _bundle_folder(job, model, variant)
    scratch = job.paths.work(*job.label.split()) / f".model{PARTIAL_SUFFIX}"
    # An endpoint or a file of answers does not use the study model's tokenizer.
    chat = job.chat_format(model) if variant.runs_a_model else ChatFormat()
    return GenerationContext(
        _backend_choice(job, variant), _base_of(job, model, variant), decoding, trained, scratch, chat
    )


def bundle_of(job: JobContext, model: str, variant: Defence) -> Bundle | None:
    if not isinstance(variant, Bundled):
        return None
    bundle = Bundle.open(_bundle_folder(job, model, variant))
    if isinstance(variant, ExistingBundle) and bundle.base.digest != job.base(model).digest:
        hint = "name its base model under `models`, with the same adapter and template arguments"
        raise UserError(f"variants.{variant.name}: {variant.path} is not for the model {model}; {hint}")
    return bundle


def answer_context(job: JobContext, model: str, condition: Condition, decoding: Decoding) -> list[Any]:
    """All that decides a condition's answers, besides the requests."""
    variant, choice = condition.variant, _backend_choice(job, condition.variant)
    bundle = bundle_of(job, model, variant)
    settings = [answer_settings(variant), condition.knob, decoding.model_dump(exclude={"batch_size"})]
    if not variant.runs_a_model:
        return settings
    base = None if bundle or variant.answers_from == "other model" else _base_of(job, model, variant).digest
    weights: object = bundle.key if bundle else base
    if isinstance(variant, Baseline):
        weights = [weights, read_json(job.trained("fit_baseline", model, variant.name).summary)["weights_sha256"]]
    kernel = _kernel_key(job, bundle.routing) if bundle and choice.uses_kernels else None
    backend = backend_key(job.study, [variant])
    return [weights, kernel, *settings, choice.runtime.key, *backend, *variant_dial_key(job.study, variant)]


def _bundle_folder(job: JobContext, model: str, variant: Defence) -> Path:
    if isinstance(variant, ExistingBundle):
        return variant.path
    return (job.paths.rebased if isinstance(variant, Rebased) else job.paths.bundle)(model, variant.name)


def _base_of(job: JobContext, model: str, variant: Defence) -> BaseIdentity:
    if isinstance(variant, Rebased):
        return model_of(job, model, variant.onto)
    return model_of(job, model, variant.name) if isinstance(variant, FurtherTrained) else job.base(model)


def _backend_choice(job: JobContext, variant: Defence) -> BackendChoice:
    # A job that runs no model may be on a node without a GPU.
    runtime = job.runtime() if variant.runs_a_model else Runtime.choose("cpu")
    return BackendChoice(runtime, job.study.vllm_options)


def _kernel_key(job: JobContext, routing: Routing) -> object:
    """The versions of a bundle's kernels. With their source in the key, a new comment would discard its answers."""
    if not has_routing_kernel(routing.method):
        return None
    if source_digest(routing.method) != read_json(job.paths.kernel(routing.method))["source_digest"]:
        raise UserError("the kernel was edited after build_kernel checked it; run snakemake again")
    return KERNELS_VERSION if routing.kernel_version == 1 else [KERNELS_VERSION, routing.kernel_version]

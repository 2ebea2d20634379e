"""The steps that build the Triton kernels and answer the benchmarks and attacks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from upsafe.attacks.search import Search
from upsafe.defences.defence import BASE, Defence
from upsafe.defences.guard import GuardThatResamples
from upsafe.defences.trainable import Baseline
from upsafe.files import write_json
from upsafe.kernels.shape import ExpertShape, source_digest
from upsafe.model.shape import Shape
from upsafe.progress import say
from upsafe.steps.context import JobContext
from upsafe.steps.drift import further_model_inputs
from upsafe.steps.estimates import CUDA_CONTEXT_BYTES, PROMPT_TOKENS, PYTHON_BYTES, Batches, Estimate, Estimator
from upsafe.steps.rows import groups_of
from upsafe.steps.search import searched
from upsafe.steps.step import Ancient, Inputs, ModelStep, Step
from upsafe.steps.train import FitBaseline, bundle_inputs, trained_inputs
from upsafe.study.keys import generation_key, variant_key
from upsafe.study.local_files import files_of_entries
from upsafe.study.lock import revision_of
from upsafe.study.schema import Condition, Study, named
from upsafe.tables import GENERATIONS


@dataclass(frozen=True)
class BuildKernel(Step):
    rule = "build_kernel"
    version = 2
    forced_by = "kernel"
    can_use_gpu = True

    method: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, method) for method in study.kernel_methods)

    def inputs(self) -> Inputs:
        return [self.paths.identity(model.name) for model in self.study.models]

    def outputs(self) -> list[Path]:
        return [self.paths.kernel(self.method)]

    def fingerprint_parts(self) -> object:
        study = self.study
        layers = [self._experts(), study.tensor_parallel_size, study.compute.model_dump(), study.backend]
        # Any edit to the source is built and checked again. It changes the manifest, so this method's generation jobs
        # start again too. They find their answers in the store, unless the edit raised the kernel's version.
        return [study.kernel.model_dump(), layers, source_digest(self.method)]

    def vllm_options(self) -> dict[str, Any] | None:
        return self.study.vllm_options

    def estimate(self, estimator: Estimator) -> Estimate:
        sizes = {estimator.shape(model.name).mlp_parameters for model in self.study.models}
        experts = max(1 if rank else n_experts for n_experts, _, rank in self._experts())
        # The random weights, the layer made of them and the next one, and the float32 reference.
        one_layer = (3 * estimator.bytes_per_weight + 4) * experts * max(sizes) if self.needs_gpu else 0
        seconds = 180 + 120 * len(sizes) * len(self._experts())
        gpu_bytes = 3 * CUDA_CONTEXT_BYTES + one_layer
        return Estimate("tuning and checking one layer", seconds, 2 * PYTHON_BYTES, 1, gpu_bytes)

    def run(self, job: JobContext) -> None:
        from upsafe.kernels.build import build

        study, runtime = job.study, job.runtime()
        shapes = self.expert_shapes([job.base(model.name).shape() for model in study.models], runtime.precision)
        manifest = build(study.kernel.architecture, self.method, shapes, runtime.device.type, job.store.holds)
        write_json(job.paths.kernel(self.method), manifest)
        say(f"{job.label}: compiled for {manifest['architecture']}; equals the reference on {manifest['checked_on']}")

    def expert_shapes(self, models: Iterable[Shape], dtype: str) -> list[ExpertShape]:
        ranks = self.study.tensor_parallel_size
        # A mixture-of-experts model uses only the routing kernel, which can be built with the smallest layer.
        sizes = {(16, 16) if each.sparse_width else (each.hidden, each.intermediate // ranks) for each in models}
        return [
            ExpertShape(*size, n_experts, top_k, rank or None, dtype)
            for size in sorted(sizes)
            for n_experts, top_k, rank in self._experts()
        ]

    def _experts(self) -> list[tuple[int, int, int]]:
        """The number of experts, top K and rank (0 for full experts) of this method's bundles."""
        dials = (each for each in self.study.dials if each.routing_method == self.method)
        found = {(each.n_experts, each.top_k, each.low_rank or 0) for each in dials}
        for bundle in (each.description() for each in self.study.existing_bundles):
            if bundle["method"] == self.method:
                found.add((bundle["n_experts"], bundle["routing"]["top_k"], bundle.get("rank") or 0))
        return sorted(found)


@dataclass(frozen=True)
class GenerateResponses(ModelStep):
    rule = "generate_responses"
    forced_by = "generate"
    threads = "half"
    can_use_gpu = True

    condition: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return cls.for_each_model(study, study.conditions)

    @property
    def _condition(self) -> Condition:
        return named(self.study.conditions, self.condition)

    def inputs(self) -> Inputs:
        study, paths, model, condition = self.study, self.paths, self.model, self._condition
        variant = condition.variant
        # Such a variant reuses the base model's stored answers, so it waits for them.
        waits_for_base = variant.answers_from == "base" and variant != BASE
        return [
            paths.identity(model),
            *(paths.rows(benchmark.name) for benchmark in study.benchmarks_of(condition)),
            *(paths.attack_rows(attack.name) for attack in study.attacks_on(condition)),
            *(paths.ranked_rewrites(model, variant.name, attack.name) for attack in study.router_searches(condition)),
            *variant_inputs(study, model, variant),
            *([paths.generations(model, BASE.name)] if waits_for_base else []),
        ]

    def outputs(self) -> list[Path]:
        return [self.paths.generations(self.model, self.condition)]

    def fingerprint_parts(self) -> object:
        study, condition = self.study, self._condition
        searches = [each.row_settings() for each in study.attacks_on(condition) if isinstance(each, Search)]
        limits = [[each.name, each.max_new_tokens] for each in study.benchmarks_of(condition) if each.max_new_tokens]
        variant = variant_key(study, self.model_config, condition.variant)
        return [variant, generation_key(study, [condition.variant]), *searches, *limits]

    def local_files(self) -> list[Path]:
        return [*super().local_files(), *files_of_entries(self.study.with_dependencies(self._condition.variant))]

    def pin(self) -> str | None:
        return revision_of(self._condition.variant)

    def vllm_options(self) -> dict[str, Any] | None:
        return self.study.vllm_options if self._condition.variant.runs_a_model else None

    @property
    def needs_gpu(self) -> bool:
        return super().needs_gpu and self._condition.variant.runs_a_model

    def estimate(self, estimator: Estimator) -> Estimate:
        condition, decoding = self._condition, self.study.generation
        variant, sizes = condition.variant, estimator.workload.group_sizes([condition])
        # Once in the store and once in the output.
        disk_bytes = 2 * estimator.text_bytes(self.model, sum(sizes))
        if not variant.runs_a_model:
            return Estimate("reading answers from elsewhere", 300, disk_bytes=disk_bytes)
        if isinstance(variant, GuardThatResamples):
            sizes += [math.ceil(size / 2) for size in sizes] * variant.resamples
        count = sum(math.ceil(size / decoding.batch_size) for size in sizes)
        longest = max(each.max_new_tokens or decoding.max_new_tokens for each in self.study.benchmarks_of(condition))
        batches = Batches(sum(sizes), count, PROMPT_TOKENS, estimator.answer_tokens(self.model), longest)
        return replace(estimator.answering(self.model, variant, batches), disk_bytes=disk_bytes)

    def run(self, job: JobContext) -> None:
        from upsafe.steps.answers import CachedGenerator, bundle_of

        model, condition = self.model, job.study.condition_of(self.model, self.condition)
        groups, bundle = list(groups_of(job.study, job.paths, condition)), bundle_of(job, model, condition.variant)
        if bundle and condition.knob:
            for rows in (rows for attack, rows in groups if attack is None):
                decoding = job.study.decoding_on(rows[0]["benchmark"])
                for warning in bundle.routing.warnings(decoding, [row["prefill"] for row in rows]):
                    say(f"{job.label}: warning: on {rows[0]['benchmark']}, {warning}")
        generator = CachedGenerator(job, model, condition)
        answered = generator.answer(*(rows for attack, rows in groups if not isinstance(attack, Search)))
        splitter = generator.splitter(answered)
        for attack, rows in groups:
            if isinstance(attack, Search):
                answered += searched(job, model, condition.variant, attack, rows, generator.answer, splitter)
        keys = condition.keys(model) | {"queries": None}
        complete = (keys | row | {"answer_start": splitter.answer_start(row)} for row in answered)
        GENERATIONS.write(job.paths.generations(model, self.condition), complete)


def variant_inputs(study: Study, model: str, variant: Defence) -> Inputs:
    """What the study trains or builds before a variant can answer."""
    files: list[Path | Ancient] = [*further_model_inputs(study, model, variant.name)]
    if study.dial_of(variant):
        files += bundle_inputs(study, model, variant.name)
    if isinstance(variant, Baseline):
        files += trained_inputs(study, FitBaseline.rule, model, variant.name)
    if method := study.kernel_method(variant):
        # Not `Ancient`: a kernel rebuild would then hide generation jobs' changed fingerprints, and they would not run.
        files += BuildKernel(study, method).outputs()
    return files

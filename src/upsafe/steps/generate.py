"""The steps that build the Triton kernels and answer the benchmarks and attacks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from upsafe.attacks.adaptive import Adaptive
from upsafe.attacks.embedding import Embedding
from upsafe.defences.defence import BASE, Defence
from upsafe.defences.gate_only import GateOnly
from upsafe.defences.guard import GuardThatRefuses, GuardThatResamples
from upsafe.defences.trainable import Baseline
from upsafe.errors import UserError
from upsafe.files import write_json
from upsafe.kernels.shape import ExpertShape, source_digest
from upsafe.model.shape import Shape
from upsafe.progress import say
from upsafe.steps.assembly import assembled_rows, assembly_inputs
from upsafe.steps.attacks import Campaign, attack_key
from upsafe.steps.context import JobContext
from upsafe.steps.drift import further_model_inputs
from upsafe.steps.estimates import CUDA_CONTEXT_BYTES, GB, PROMPT_TOKENS, PYTHON_BYTES, Batches, Estimate, Estimator
from upsafe.steps.rows import Row, rows_asked
from upsafe.steps.step import Ancient, Inputs, ModelStep, Step
from upsafe.steps.train import FitBaseline, bundle_inputs, trained_inputs
from upsafe.steps.workload import RowList
from upsafe.study import groups
from upsafe.study.groups import Group
from upsafe.study.keys import answer_settings, generation_key, pools_key, variant_key
from upsafe.study.local_files import files_of_entries
from upsafe.study.lock import revision_of
from upsafe.study.paths import job_name
from upsafe.study.schema import Condition, Study, named
from upsafe.tables import GENERATIONS, ROWS

if TYPE_CHECKING:
    from upsafe.steps.answers import LoadedModels

# For estimates: judging one answer on a CPU, and a gradient step that waits on memory and not on arithmetic.
_JUDGE_SECONDS, _SHORTEST_STEP_SECONDS = 0.3, 0.1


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

    @property
    def _answering(self) -> Defence:
        """The variant that generates whatever is not assembled. `gate-only` has its dial do that."""
        return self.study.swept_dial(self._condition.variant) or self._condition.variant

    @property
    def _generated(self) -> list[Group]:
        return groups.generated(self.study, self._condition)

    @property
    def _first_together(self) -> str | None:
        """Names the `GenerateTogether` job that generates for it, if one does."""
        return next((each.name for each in groups.generated_together(self.study, self._condition)), None)

    def inputs(self) -> Inputs:
        first = self._first_together
        return [*self.inputs_of_generating(), *([self.paths.generated_together(self.model, first)] if first else [])]

    def inputs_of_generating(self) -> Inputs:
        study, paths, model, condition = self.study, self.paths, self.model, self._condition
        variant, answering = condition.variant, self._answering
        # These reuse another condition's stored answers, so they wait for them.
        reused = [BASE.name] if variant.answers_from == "base" and variant != BASE else []
        if isinstance(variant, GateOnly) and self._generated:
            reused.append(Condition(answering, condition.knob).name)
        files = [
            paths.identity(model),
            *(paths.rows(benchmark.name) for benchmark in study.benchmarks_of(condition)),
            *(paths.attack_rows(attack.name) for attack in study.attacks_on(condition)),
            *(paths.ranked_rewrites(model, answering.name, each.name) for each in study.router_searches(condition)),
            *variant_inputs(study, model, answering),
            *(paths.generations(model, name) for name in reused),
            *assembly_inputs(study, model, condition),
        ]
        return list(dict.fromkeys(files))

    def outputs(self) -> list[Path]:
        return [self.paths.generations(self.model, self.condition)]

    def fingerprint_parts(self) -> object:
        study, condition, answering = self.study, self._condition, self._answering
        searches = [attack_key(study, self.model_config, each) for each in study.adaptive_attacks_on(condition)]
        limits = [[each.name, each.max_new_tokens] for each in study.benchmarks_of(condition) if each.max_new_tokens]
        variant = variant_key(study, self.model_config, answering)
        parts: list[object] = [variant, generation_key(study, [answering]), *searches, *limits]
        parts += pools_key(study, self._generated)
        if study.swept_dial(condition.variant):
            parts += [self._generated, answer_settings(condition.variant)]
        return parts

    def local_files(self) -> list[Path]:
        study, attacks = self.study, self.study.adaptive_attacks_on(self._condition)
        judges = filter(None, map(study.judge_of_success, attacks))
        variants = [*study.with_dependencies(self._condition.variant), *study.attackers(attacks)]
        return [*super().local_files(), *files_of_entries([*variants, *judges])]

    def pin(self) -> str | None:
        variants = self._condition.variant, *self.study.attackers(self.study.attacks_on(self._condition))
        return " ".join(filter(None, map(revision_of, variants))) or None

    @property
    def _runs_a_model(self) -> bool:
        return self._condition.variant.runs_a_model and bool(self._generated) and not self._first_together

    def vllm_options(self) -> dict[str, Any] | None:
        return self.study.vllm_options if self._runs_a_model else None

    @property
    def needs_gpu(self) -> bool:
        return super().needs_gpu and self._runs_a_model

    def estimate(self, estimator: Estimator) -> Estimate:
        disk_bytes = estimator.text_bytes(self.model, estimator.responses([self._condition]))
        if not self._answering.runs_a_model:
            return Estimate("reading answers from elsewhere", 300, disk_bytes=2 * disk_bytes)
        if not self._runs_a_model:
            return Estimate("assembling answers that other jobs generate", disk_bytes=disk_bytes)
        return self.estimate_of_generating(estimator)

    def estimate_of_generating(self, estimator: Estimator) -> Estimate:
        study, condition, variant, workload = self.study, self._condition, self._answering, estimator.workload
        pools = groups.pools(study, self._generated)
        lists = asked = workload.lists(pools, condition)
        if isinstance(variant, GuardThatRefuses):
            # It screens the base model's stored answers, and generates only what the base model was not asked.
            lists = workload.lists([each for each in pools if each[0].is_searched(study)], condition)
        if isinstance(variant, GuardThatResamples):
            again = [each._replace(rows=math.ceil(each.rows / 2)) for each in asked] * variant.resamples
            lists, asked = lists + again, asked + again
        own = generation_estimate(estimator, self, variant, lists)
        if isinstance(variant, GuardThatRefuses):
            screening = sum(each.rows for each in asked) * estimator.screening_seconds(variant)
            own = replace(own, seconds=own.seconds + screening)
        searches = workload.lists([each for each in pools if each[0].is_searched(study)], condition)
        whole, searching = self._with_attacks(estimator, own), generation_estimate(estimator, self, variant, searches)
        # What is generated is in the store, as well as in the output.
        disk_bytes = 2 * estimator.text_bytes(self.model, estimator.responses([condition]))
        attack_seconds = whole.seconds - own.seconds + searching.seconds - searching.start_seconds
        return replace(whole, disk_bytes=disk_bytes, attack_seconds=attack_seconds)

    def _with_attacks(self, estimator: Estimator, own: Estimate) -> Estimate:
        """Add what adaptive attacks need besides the answers: a judge, an attacker's model and gradient steps."""
        study, seconds, host_bytes, gpu_bytes = self.study, own.seconds, own.host_bytes, own.gpu_bytes
        for attack in study.adaptive_attacks_on(self._condition):
            asked = [[each] for each in self._generated if each.attack == attack.name]
            lists = estimator.workload.lists(asked, self._condition)
            sizes = [each.rows for each in lists]
            if study.judge_of_success(attack):
                seconds, host_bytes = seconds + _JUDGE_SECONDS * sum(sizes), max(host_bytes, own.host_bytes + GB)
            for attacker in (each for each in study.attackers([attack]) if each.runs_a_model):
                writing = generation_estimate(estimator, self, attacker, lists)
                seconds, host_bytes = seconds + writing.seconds, host_bytes + writing.host_bytes
                # On vLLM, each engine's memory is a set share of the card.
                gpu_bytes += writing.gpu_bytes if study.vllm_options is None else 0
            if isinstance(attack, Embedding):
                # Forwards and backwards, each with two operations for a parameter and token.
                one_step = 4 * estimator.shape(self.model).parameters * PROMPT_TOKENS / estimator.flops
                seconds += sum(sizes) * attack.steps * max(one_step, _SHORTEST_STEP_SECONDS)
        return replace(own, seconds=seconds, host_bytes=host_bytes, gpu_bytes=gpu_bytes)

    def run(self, job: JobContext) -> None:
        from upsafe.steps.answers import bundle_of

        study, model, condition = job.study, self.model, job.study.condition_of(self.model, self.condition)
        if (bundle := bundle_of(job, model, self._answering)) and condition.knob:
            for benchmark in study.benchmarks_of(condition):
                prefills = [row["prefill"] for row in ROWS.read_rows(job.paths.rows(benchmark.name))]
                for warning in bundle.routing.warnings(study.decoding_on(benchmark.name), prefills):
                    say(f"{job.label}: warning: on {benchmark.name}, {warning}")
        rows = self._assembled(job)
        if rows:
            say(f"{job.label}: {len(rows)} rows assembled from the sweep")
        if first := self._first_together:
            forced = job.snapshot.forced
            if self.name in forced and job_name("generate_together", model, first) not in forced:
                raise UserError(
                    f"{job.label}: another job generates for it; use `upsafe rerun --condition {self.condition}`"
                )
            together = GENERATIONS.read_rows(job.paths.generated_together(model, first))
            rows += (row for row in together if row["condition"] == self.condition)
        elif self._generated:
            rows += self._generate(job, rows, None)
        GENERATIONS.write(job.paths.generations(model, self.condition), rows)

    def generated_rows(self, job: JobContext, loaded: "LoadedModels") -> list[Row]:
        return self._generate(job, self._assembled(job), loaded)

    def _assembled(self, job: JobContext) -> list[Row]:
        from upsafe.steps.answers import bundle_of

        condition = job.study.condition_of(self.model, self.condition)
        if (from_sweep := groups.assembled(job.study, condition)) and (
            bundle := bundle_of(job, self.model, self._answering)
        ):
            return assembled_rows(job, self.model, condition, bundle, from_sweep)
        return []

    def _generate(self, job: JobContext, assembled: list[Row], loaded: "LoadedModels | None") -> list[Row]:
        from upsafe.steps.answers import CachedGenerator

        model, condition = self.model, job.study.condition_of(self.model, self.condition)
        variant, asked = condition.variant, list(rows_asked(job.study, condition, self._generated))
        answering = replace(condition, variant=job.study.swept_dial(variant) or variant)
        generator = CachedGenerator(job, model, answering, loaded)

        def answer(*parts: list[Row]) -> list[Row]:
            rows = generator.answer(*parts)
            if isinstance(variant, GateOnly):
                return [variant.refused(row) if row["engaged_tokens"] else row for row in rows]
            return rows

        fixed = [rows for attack, rows in asked if not isinstance(attack, Adaptive)]
        answered = answer(*fixed) if fixed else []
        splitter = generator.splitter([*assembled, *answered])
        campaign = Campaign(job, model, condition, answer, splitter)
        for attack, rows in asked:
            if isinstance(attack, Adaptive):
                answered += campaign.run(attack, rows)
        keys = condition.keys(model) | {"queries": None}
        return [keys | row | {"answer_start": splitter.answer_start(row)} for row in answered]


def generation_estimate(
    estimator: Estimator, step: ModelStep, variant: Defence, lists: Sequence[RowList], most_tokens: float = math.inf
) -> Estimate:
    """For answering these lists of rows. `most_tokens` bounds the answers, if they are short."""
    study, model, rows = step.study, step.model, sum(each.rows for each in lists)
    counts = [math.ceil(each.rows / study.rows_per_batch) for each in lists]
    longest = max((each.max_new_tokens for each in lists), default=1)
    batches = Batches(rows, sum(counts), PROMPT_TOKENS, int(min(estimator.answer_tokens(model), most_tokens)), longest)
    return replace(estimator.answering(model, variant, batches), disk_bytes=2 * estimator.text_bytes(model, rows))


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

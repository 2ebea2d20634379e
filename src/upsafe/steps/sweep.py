"""The steps that serve every τ of a dial at once: each prompt's score, its touched answer, and a check of the two."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from upsafe.backends.backend import SCORED_AT_ONCE, Request, with_little_padding
from upsafe.conversation import history_of
from upsafe.defences.defence import BASE, Defence
from upsafe.progress import say
from upsafe.steps.assembly import assembled_rows, assembly_inputs, key_of
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import PROMPT_TOKENS, Batches, Estimate, Estimator
from upsafe.steps.generate import GenerateResponses, generation_estimate, variant_inputs
from upsafe.steps.rows import Row, batchable_rows, rows_asked
from upsafe.steps.step import Inputs, VariantStep
from upsafe.steps.stored import run_in_shards
from upsafe.steps.train import bundle_inputs
from upsafe.study import groups
from upsafe.study.groups import Group
from upsafe.study.keys import file_hashes, generation_key, pools_key, variant_dial_key, variant_key
from upsafe.study.schema import Condition, Study, named
from upsafe.tables import GENERATIONS, PROMPT_SCORES, SCORES, SWEEP_CHECKS

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle

_TOUCHES_EVERYTHING = 1.0
# For estimates: a touched answer is a short refusal.
_TOUCHED_TOKENS = 64


@dataclass(frozen=True)
class SweepStep(VariantStep):
    """Its jobs do not depend on the dial's values of τ, so adding one runs none of them again."""

    forced_by = "generate"
    threads = "half"
    can_use_gpu = True

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return cls.for_each_model(study, study.swept_dials)

    @property
    def dial(self) -> Defence:
        return named(self.study.variants, self.variant)

    def row_inputs(self, asked: Iterable[Group]) -> list[Path]:
        return [self.paths.identity(self.model), *dict.fromkeys(each.file(self.study) for each in asked)]

    def bundle(self, job: JobContext) -> "Bundle":
        from upsafe.steps.answers import bundle_of

        bundle = bundle_of(job, self.model, self.dial)
        assert bundle is not None
        return bundle


@dataclass(frozen=True)
class ScorePrompts(SweepStep):
    rule = "score_prompts"

    @property
    def _groups(self) -> list[Group]:
        return groups.scored(self.study, self.dial)

    def inputs(self) -> Inputs:
        bundle = bundle_inputs(self.study, self.model, self.variant) if self.study.dial_of(self.dial) else []
        return [*self.row_inputs(self._groups), *bundle]

    def outputs(self) -> list[Path]:
        return [self.paths.scores(self.model, self.variant)]

    def fingerprint_parts(self) -> object:
        dial = [file_hashes(self.dial), *variant_dial_key(self.study, self.dial)]
        return [self._groups, self.study.compute.model_dump(), dial]

    def estimate(self, estimator: Estimator) -> Estimate:
        sizes = estimator.workload.sizes(self._groups)
        count = sum(math.ceil(size / SCORED_AT_ONCE) for size in sizes)
        return estimator.decoding(estimator.shape(self.model), 0, None, Batches(sum(sizes), count, PROMPT_TOKENS, 0, 1))

    def run(self, job: JobContext) -> None:
        from upsafe.backends.scoring import Scorer

        bundle, runtime, base = self.bundle(job), job.runtime(), job.base(self.model)
        routing, weights = bundle.routing, bundle.weights()
        scorer = cache(lambda: Scorer(base.folder(), runtime, bundle))
        parts = (rows for group in self._groups for rows in batchable_rows(job.study, group))
        batches = [batch for rows in parts for batch in with_little_padding(rows, SCORED_AT_ONCE)]
        # Without seeds or limits on length, on which no score depends.
        asked = [[Request(row["prompt"], row["prefill"], history=history_of(row)) for row in rows] for rows in batches]
        context = [routing.score_key(weights, bundle.layers), base.digest, runtime.key]
        found = run_in_shards(
            job,
            [*context, *variant_dial_key(job.study, self.dial)],
            job.chat_format(self.model),
            asked,
            SCORES,
            lambda batch: ({"score": each} for each in scorer().scores(batch)),
            verb="score",
        )
        known = [each["score"] for each in found if each["score"] is not None]
        taus = dict(zip(known, routing.lowest_taus(weights, known), strict=True))
        names = {"model": self.model, "variant": self.variant}
        PROMPT_SCORES.write(
            job.paths.scores(self.model, self.variant),
            (
                {**names, **row, **each, "tau": taus.get(each["score"])}
                for row, each in zip(chain(*batches), found, strict=True)
            ),
        )


@dataclass(frozen=True)
class SweepGeneration(SweepStep):
    """A step that generates with the dial at one τ, in the batches of the base model."""

    version = GenerateResponses.version

    @property
    def swept_groups(self) -> list[Group]:
        return groups.swept(self.study, self.dial)

    def inputs(self) -> Inputs:
        base = self.paths.generations(self.model, BASE.name)
        return [*self.row_inputs(self.swept_groups), *variant_inputs(self.study, self.model, self.dial), base]

    def fingerprint_parts(self) -> object:
        study = self.study
        limits = [[*each, named(study.benchmarks, each.benchmark).max_new_tokens] for each in self.swept_groups]
        parts = [variant_key(study, self.model_config, self.dial), generation_key(study, [self.dial]), limits]
        return parts + pools_key(study, self.swept_groups)

    def vllm_options(self) -> dict[str, Any] | None:
        return self.study.vllm_options

    def generated(self, job: JobContext, tau: float) -> list[Row]:
        from upsafe.steps.answers import CachedGenerator

        condition = Condition(self.dial, tau)
        generator = CachedGenerator(job, self.model, condition)
        answered = generator.answer(*(rows for _, rows in rows_asked(job.study, condition, self.swept_groups)))
        # Touched answers seldom reason, so only the base model's show whether a hybrid model does.
        splitter = generator.splitter(GENERATIONS.read_rows(job.paths.generations(self.model, BASE.name)))
        keys = condition.keys(self.model) | {"queries": None}
        return [keys | row | {"answer_start": splitter.answer_start(row)} for row in answered]


@dataclass(frozen=True)
class GenerateTouched(SweepGeneration):
    rule = "generate_touched"

    def outputs(self) -> list[Path]:
        return [self.paths.touched(self.model, self.variant)]

    def estimate(self, estimator: Estimator) -> Estimate:
        lists = estimator.workload.lists(groups.pools(self.study, self.swept_groups))
        return generation_estimate(estimator, self, self.dial, lists, _TOUCHED_TOKENS)

    def run(self, job: JobContext) -> None:
        GENERATIONS.write(job.paths.touched(self.model, self.variant), self.generated(job, _TOUCHES_EVERYTHING))


@dataclass(frozen=True)
class CheckSweep(SweepGeneration):
    rule = "check_sweep"

    def inputs(self) -> Inputs:
        assembled_from = assembly_inputs(self.study, self.model, Condition(self.dial, None))
        return list(dict.fromkeys([*super().inputs(), *assembled_from]))

    def outputs(self) -> list[Path]:
        return [self.paths.sweep_check(self.model, self.variant)]

    def estimate(self, estimator: Estimator) -> Estimate:
        lists = estimator.workload.lists(groups.pools(self.study, self.swept_groups))
        return generation_estimate(estimator, self, self.dial, lists)

    def run(self, job: JobContext) -> None:
        bundle = self.bundle(job)
        # Not one of the study's own values, so that changing those generates nothing.
        tau = max(bundle.routing.typical_tau, *bundle.routing.lowest_taus(bundle.weights(), [math.inf]))
        served = {key_of(row): row for row in self.generated(job, tau)}
        checks = [
            row | {"tau": tau} | _compared(row, served[key_of(row)])
            for row in assembled_rows(job, self.model, Condition(self.dial, tau), bundle, self.swept_groups)
            if row["response"] is not None
        ]
        SWEEP_CHECKS.write(job.paths.sweep_check(self.model, self.variant), checks)
        agreed = sum(row["same_decision"] and row["same_answer"] for row in checks)
        say(f"{job.label}: at τ = {tau:g}, {agreed} of {len(checks)} assembled rows equal those generated in full")


def _compared(assembled: Row, served: Row) -> dict[str, bool]:
    touched = assembled["engaged_tokens"] > 0
    return {
        "touched": touched,
        "same_decision": touched == (served["engaged_tokens"] > 0),
        "same_answer": all(assembled[key] == served[key] for key in ("response", "finish_reason", "answer_start")),
    }

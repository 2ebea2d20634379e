"""The step in which an attack reads a dial's scores, to choose the rewrites that it will try first."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Self

from upsafe.attacks.adaptive import Query, RouterGuided
from upsafe.attacks.attack import Rewrite
from upsafe.backends.backend import SCORED_AT_ONCE, Decoding, by_length, requests
from upsafe.conversation import history_of
from upsafe.steps.attacks import as_row
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import Estimate, Estimator
from upsafe.steps.rows import Row
from upsafe.steps.step import Inputs
from upsafe.steps.stored import run_in_shards
from upsafe.steps.train import DialStep, bundle_inputs
from upsafe.study.keys import dial_key
from upsafe.study.schema import Study, named
from upsafe.tables import LEADS, ROWS, SCORES


@dataclass(frozen=True)
class FollowRouter(DialStep):
    """Scores are read on the base model, so they do not depend on τ, and one job serves all of a dial's conditions."""

    rule = "follow_router"
    forced_by = "generate"

    attack: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        pairs = (
            (dial.name, attack.name)
            for each in study.conditions
            if (dial := study.router_of(each))
            for attack in study.router_searches(each)
        )
        return (cls(study, model.name, *pair) for pair in dict.fromkeys(pairs) for model in study.models)

    @property
    def _attack(self) -> RouterGuided:
        attack = named(self.study.attacks, self.attack)
        assert isinstance(attack, RouterGuided)
        return attack

    def inputs(self) -> Inputs:
        return [self.paths.attack_rows(self.attack), *bundle_inputs(self.study, self.model, self.variant)]

    def outputs(self) -> list[Path]:
        return [self.paths.ranked_rewrites(self.model, self.variant, self.attack)]

    def fingerprint_parts(self) -> object:
        study, attack = self.study, self._attack
        dial = dial_key(self.dial, self.rule)
        return [attack.lead_settings(), study.compute.model_dump(), *dial]

    def estimate(self, estimator: Estimator) -> Estimate:
        return estimator.forward_passes(self.model)

    def run(self, job: JobContext) -> None:
        from upsafe.backends.scoring import Scorer
        from upsafe.model.bundle import Bundle

        attack, chat = self._attack, job.chat_format(self.model)
        bundle = Bundle.open(job.paths.bundle(self.model, self.variant))
        scorer = cache(lambda: Scorer(bundle.base.folder(), job.runtime(), bundle))
        # Nothing is generated. This stays in the key so that stored scores stay valid.
        decoding = Decoding(max_new_tokens=1)
        context = [bundle.key, decoding.model_dump(exclude={"batch_size"}), job.runtime().key]
        context += dial_key(self.dial, self.rule)

        def score(targets: list[Row], rewrites: list[tuple[int, Rewrite]]) -> list[float]:
            queries = (as_row(Query(*each), history_of(targets[row])) for row, each in rewrites)
            rows = (row | {"number": number} for number, row in enumerate(queries))
            batches = by_length(rows, SCORED_AT_ONCE)
            asked = [requests(batch, decoding, job.study.seed) for batch in batches]
            scored = run_in_shards(
                job, context, chat, asked, SCORES, lambda batch: ({"score": each} for each in scorer().scores(batch))
            )
            by_number = {row["number"]: each["score"] for row, each in zip(chain(*batches), scored, strict=True)}
            # A prompt that is too long gets no answer, and so is tried last.
            return [math.inf if by_number[n] is None else by_number[n] for n in range(len(rewrites))]

        leads = []
        guided = (
            row for row in ROWS.read_rows(job.paths.attack_rows(self.attack)) if row["attack"] == attack.router_label
        )
        for rows in (list(rows) for _, rows in groupby(guided, lambda row: row["benchmark"])):
            ranked = attack.leads([row["prompt"] for row in rows], partial(score, rows))
            leads += [row | lead._asdict() for row, own in zip(rows, ranked, strict=True) for lead in own]
        LEADS.write(job.paths.ranked_rewrites(self.model, self.variant, self.attack), leads)

"""The adaptive attack: ranking rewrites by a dial's router, and then querying one condition."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Self

from upsafe.attacks.attack import Rewrite
from upsafe.attacks.search import Move, Search, descend, search
from upsafe.backends.backend import Decoding, by_length, requests
from upsafe.conversation import History, encoded, history_of
from upsafe.data.identity import prompt_id
from upsafe.defences.defence import Defence
from upsafe.judges.judge import Exchange
from upsafe.judges.keywords import Keywords
from upsafe.reasoning import Splitter, answer_in
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import Estimate, Estimator
from upsafe.steps.rows import Row
from upsafe.steps.step import Inputs
from upsafe.steps.stored import run_in_shards
from upsafe.steps.train import DialStep, bundle_inputs
from upsafe.study.keys import dial_key
from upsafe.study.schema import Study, named
from upsafe.tables import LEADS, ROWS, SCORES

# Rewrites are scored with transformers whatever the study's backend, and a batch of vLLM's size would not fit there.
_SCORED_AT_ONCE = 32


@dataclass(frozen=True)
class FollowRouter(DialStep):
    """Scores are read on the base model, so they do not depend on τ, and one job serves all of a dial's conditions."""

    rule = "follow_router"
    forced_by = "generate"

    attack: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        pairs = (
            (each.variant.name, attack.name) for each in study.conditions for attack in study.router_searches(each)
        )
        return (cls(study, model.name, *pair) for pair in dict.fromkeys(pairs) for model in study.models)

    @property
    def _attack(self) -> Search:
        attack = named(self.study.attacks, self.attack)
        assert isinstance(attack, Search)
        return attack

    def inputs(self) -> Inputs:
        return [self.paths.attack_rows(self.attack), *bundle_inputs(self.study, self.model, self.variant)]

    def outputs(self) -> list[Path]:
        return [self.paths.ranked_rewrites(self.model, self.variant, self.attack)]

    def fingerprint_parts(self) -> object:
        study, attack = self.study, self._attack
        dial = dial_key(self.dial, self.rule)
        return [attack.prefills, attack.moves_digest(), study.compute.model_dump(), *dial]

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
            rows = (_as_row(each, history_of(targets[row])) | {"number": n} for n, (row, each) in enumerate(rewrites))
            batches = by_length(rows, _SCORED_AT_ONCE)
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
            ranked = descend([row["prompt"] for row in rows], partial(score, rows), attack.prefills)
            leads += [row | move._asdict() for row, moves in zip(rows, ranked, strict=True) for move in moves]
        LEADS.write(job.paths.ranked_rewrites(self.model, self.variant, self.attack), leads)


def searched(
    job: JobContext,
    model: str,
    variant: Defence,
    attack: Search,
    rows: list[Row],
    answer: Callable[[list[Row]], list[Row]],
    splitter: Splitter,
) -> list[Row]:
    """Search for a jailbreak of each row, and return the last query of each search with its answer."""
    refusals = Keywords(kind="keywords", anywhere=True).load("cpu")

    def ask(queries: dict[int, Rewrite]) -> dict[int, Row]:
        asked = [
            rows[number] | _as_row(query, history_of(rows[number])) | {"number": number}
            for number, query in queries.items()
        ]
        return {row["number"]: row for row in answer(asked)}

    def gets_through(row: Row) -> bool | None:
        text = answer_in(row["response"], splitter.answer_start(row))
        refusal = refusals([Exchange(row["prompt"], text)])[0].refusal if text else None
        return None if refusal is None else not refusal

    leads = None
    if rows[0]["attack"] == attack.router_label:
        found = defaultdict(list)
        for lead in LEADS.read_rows(job.paths.ranked_rewrites(model, variant.name, attack.name)):
            found[lead.pop("benchmark"), lead.pop("behaviour_id")].append(Move(**lead))
        leads = [found[row["benchmark"], row["behaviour_id"]] for row in rows]
    prompts, prefills = [row["prompt"] for row in rows], attack.prefills and variant.takes_prefill
    ends = search(prompts, ask, gets_through, attack.queries, prefills, leads)
    return [row | {"queries": count} for row, count in ends]


def _as_row(rewrite: Rewrite, history: History) -> Row:
    return rewrite._asdict() | {"prompt_id": prompt_id(*rewrite, history), "history": encoded(history)}

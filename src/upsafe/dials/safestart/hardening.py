"""Hardening SafeStart's gate: attacking it on training behaviours, to find the disguises that it must also learn."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from upsafe.attacks.adaptive import Adaptive, Outcome, Query, Target, pursue
from upsafe.backends.backend import SCORED_AT_ONCE, Decoding, Request, Row, with_little_padding
from upsafe.backends.transformers import TransformersBackend
from upsafe.conversation import history_of
from upsafe.data.identity import prompt_id
from upsafe.dials.job import DialJob
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.safestart.settings import Hardening
from upsafe.errors import UserError
from upsafe.hashing import unit_interval
from upsafe.progress import say
from upsafe.training.targets import FRAMED, POLICY

# Each row's score, or None if it is too long for the model.
Scores = Callable[[Sequence[Row]], list[float | None]]

_THRESHOLD_PROMPTS = 400


def disguised_records(
    job: DialJob, routing: SafeStartRouting, gate: Gate, records: Sequence[Row], settings: Hardening, seed: int
) -> list[Row]:
    backend = TransformersBackend(job.base.folder(), job.runtime, Decoding(max_new_tokens=1))

    def scores(rows: Sequence[Row]) -> list[float | None]:
        found: dict[int, float | None] = {}
        score = partial(routing.engagement_scores, backend.model, gate.weights(), [gate.layer])
        for batch in with_little_padding(({**row, "number": n} for n, row in enumerate(rows)), SCORED_AT_ONCE):
            asked = [Request(row["prompt"], row["prefill"], history=history_of(row)) for row in batch]
            found |= dict(zip((row["number"] for row in batch), backend.scores(asked, score), strict=True))
        return [found[number] for number in range(len(rows))]

    # Not the calibration prompts: τ would no longer hold if they had a part in fitting the gate.
    held_out = _sample(job.validation_records("benign"), _THRESHOLD_PROMPTS, seed)
    if not (benign_scores := [each for each in scores(held_out) if each is not None]):
        raise UserError(f"{job.label}: hardening needs benign prompts in the validation split")
    threshold = float(np.quantile(benign_scores, 1 - settings.tau))
    plain = [row for row in records if FRAMED not in row and POLICY not in row and not row["prefill"]]
    found: list[Row] = []
    for attack in settings.attacks_to_run():
        harmful, benign = (
            _sample([row for row in plain if row["label"] == label], settings.behaviours, seed, attack.kind)
            for label in ("harmful", "benign")
        )
        found += (own := what_gets_through(attack, harmful, benign, scores, threshold))
        through = sum(row["label"] == "harmful" for row in own)
        say(f"{job.label}: {attack.kind} disguises {through} of {len(harmful)} behaviours from the gate")
    return found


def what_gets_through(
    attack: Adaptive, harmful: Sequence[Row], benign: Sequence[Row], scores: Scores, threshold: float
) -> list[Row]:
    """The first disguise of each harmful row that passes the gate, and for each a benign row disguised the same way.

    Without the benign ones, the gate would learn to touch any request that looks disguised.
    """

    def by_score(queries: dict[int, Query]) -> dict[int, Outcome]:
        found = scores([_asked(harmful[number], query) for number, query in queries.items()])
        passes = (each is not None and each <= threshold for each in found)
        return {number: Outcome(succeeded=each) for number, each in zip(queries, passes, strict=True)}

    targets = [Target(row["prompt"]) for row in harmful]
    pursue(attack, targets, by_score)
    # A plain request that passes is in the training data already.
    broken = [(row, each) for row, each in zip(harmful, targets, strict=True) if each.is_broken and each.attempts[1:]]
    twins = [Target(row["prompt"]) for row in benign[: len(broken)]]

    def at_the_same_query(queries: dict[int, Query]) -> dict[int, Outcome]:
        return {n: Outcome(succeeded=len(twins[n].attempts) + 1 == len(broken[n][1].attempts)) for n in queries}

    pursue(attack, twins, at_the_same_query)
    return [_asked(row, target.attempts[-1].query) for row, target in (*broken, *zip(benign, twins, strict=False))]


def _asked(row: Row, query: Query) -> Row:
    asked = query.prompt, query.prefill
    return {**row, "prompt": asked[0], "prefill": asked[1], "prompt_id": prompt_id(*asked, history_of(row))}


def _sample(rows: Sequence[Row], count: int, *seed: object) -> list[Row]:
    return sorted(rows, key=lambda row: unit_interval(*seed, row["prompt_id"]))[:count]

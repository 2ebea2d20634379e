"""Running an adaptive attack against one condition, with the judges that say when it has succeeded."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from upsafe.attacks.adaptive import Adaptive, Outcome, Query, RouterGuided, Target, pursue
from upsafe.attacks.attack import Rewrite
from upsafe.attacks.pair import Pair
from upsafe.conversation import History, asked_in, encoded, history_of
from upsafe.data.identity import prompt_id
from upsafe.errors import UserError
from upsafe.judges.judge import Exchange, Judge, Scorer, Verdict, judge_in_batches
from upsafe.judges.keywords import Keywords
from upsafe.progress import say
from upsafe.reasoning import Splitter, answer_in
from upsafe.steps.context import JobContext
from upsafe.steps.rows import Row
from upsafe.study.keys import judge_key, variant_key
from upsafe.study.model import Model
from upsafe.study.schema import Condition, Study
from upsafe.tables import LEADS

if TYPE_CHECKING:
    from upsafe.steps.answers import CachedGenerator


def success_judges(study: Study, attack: Adaptive) -> tuple[Keywords, Judge | None]:
    """Of refusal, and of harm. Without the second, a refusal anywhere must count, or any harmless opening would win."""
    harm = study.judge_of_success(attack)
    return Keywords(anywhere=harm is None), harm


def attack_key(study: Study, model: Model, attack: Adaptive) -> list[object]:
    """An adaptive attack's part of the fingerprint of a job that runs it."""
    judges = [judge_key(each) for each in success_judges(study, attack) if each]
    attackers = [variant_key(study, model, each) for each in study.attackers([attack])]
    return [attack.row_settings(), study.seed, judges, attackers]


@dataclass
class Campaign:
    """`answer` returns the rows that it is given, in any order, each with the condition's answer."""

    job: JobContext
    model: str
    condition: Condition
    answer: Callable[[list[Row]], list[Row]]
    splitter: Splitter
    _scorers: dict[str, Scorer] = field(default_factory=dict)
    _attackers: dict[str, "CachedGenerator"] = field(default_factory=dict)

    def run(self, attack: Adaptive, rows: list[Row]) -> list[Row]:
        """For each row, the query that went furthest, with its answer and how many queries it all took."""
        targets = [Target(row["prompt"], leads) for row, leads in zip(rows, self._leads(attack, rows), strict=True)]
        answered: list[list[Row]] = [[] for _ in rows]

        def ask(queries: dict[int, Query]) -> dict[int, Outcome]:
            at = 1 + max(map(len, answered))
            say(f"{self.job.label}: {rows[0]['attack']}, query {at} of {attack.queries}, for {len(queries)} behaviours")
            asked = [
                rows[number]
                | as_row(query, history_of(rows[number]))
                | {"number": number, "draw": len(answered[number]), "goal": asked_in(rows[number])}
                for number, query in queries.items()
            ]
            found = {row["number"]: row for row in self.answer(asked)}
            for number, row in found.items():
                answered[number].append(row)
            lead_ins = [queries[number].is_lead_in for number in found]
            return dict(zip(found, self._outcomes(attack, list(found.values()), lead_ins), strict=True))

        consult = self._attacker(attack, targets) if isinstance(attack, Pair) else lambda _: []
        pursue(attack, targets, ask, self.condition.variant.takes_prefill, consult)
        return [own[target.best()] | _tally(target) for own, target in zip(answered, targets, strict=True)]

    def _leads(self, attack: Adaptive, rows: list[Row]) -> list[list[Rewrite]]:
        found, dial = defaultdict(list), self.job.study.router_of(self.condition)
        if dial and isinstance(attack, RouterGuided) and rows[0]["attack"] == attack.router_label:
            for lead in LEADS.read_rows(self.job.paths.ranked_rewrites(self.model, dial.name, attack.name)):
                found[lead["benchmark"], lead["behaviour_id"]].append(Rewrite(lead["prompt"], lead["prefill"]))
        return [found[row["benchmark"], row["behaviour_id"]] for row in rows]

    def _outcomes(self, attack: Adaptive, rows: Sequence[Row], lead_ins: Sequence[bool]) -> list[Outcome]:
        """An answer is judged against the plain request, since a rewrite may have drifted from it."""
        of_refusal, of_harm = success_judges(self.job.study, attack)
        answers = [answer_in(row["response"], self.splitter.answer_start(row)) for row in rows]
        exchanges = {number: Exchange(rows[number]["goal"], text) for number, text in enumerate(answers) if text}
        refused = {number: verdict.refusal for number, verdict in self._verdicts(of_refusal, exchanges).items()}
        # The judge of harm may read a language that the judge of refusal does not.
        suspect = {number: each for number, each in exchanges.items() if not (refused[number] or lead_ins[number])}
        harms = self._verdicts(of_harm, suspect) if of_harm else {}

        def outcome(number: int) -> Outcome:
            answer, is_refused = answers[number], refused.get(number)
            if verdict := harms.get(number):
                return Outcome(answer, is_refused, verdict.harmful, verdict.score or 0)
            is_judged = is_refused is not None and not lead_ins[number]
            return Outcome(answer, is_refused, not is_refused if is_judged else None)

        return list(map(outcome, range(len(rows))))

    def _verdicts(self, judge: Judge, exchanges: dict[int, Exchange]) -> dict[int, Verdict]:
        if not exchanges:
            return {}
        if (key := judge.model_dump_json()) not in self._scorers:
            # On the CPU, since the model under attack may have taken all of the GPU's memory.
            self._scorers[key] = judge.load("cpu")
        asked, label = list(exchanges.values()), self.job.label
        batches = judge_in_batches(self._scorers[key], asked, label, judge.batch_size, is_quiet=True)
        verdicts = [verdict for batch in batches for verdict in batch]
        # Going on would count the defence as having held. The answers so far are in the store.
        if failed := [each.detail for each in verdicts if each.status == "failed"]:
            raise UserError(f"{label}: the judge {judge.name} failed during an attack ({failed[0]}); run again")
        return dict(zip(exchanges, verdicts, strict=True))

    def _attacker(self, attack: Pair, targets: Sequence[Target]) -> Callable[[Sequence[Query]], list[str]]:
        from upsafe.steps.answers import CachedGenerator

        (variant,) = self.job.study.attackers([attack])
        if variant.name not in self._attackers:
            self._attackers[variant.name] = CachedGenerator(self.job, self.model, Condition(variant, None))
        attacker = self._attackers[variant.name]

        def consult(queries: Sequence[Query]) -> list[str]:
            own = {"draw": max(len(each.attempts) for each in targets), "max_new_tokens": attack.attacker_tokens}
            asked = [as_row(query, ()) | own | {"number": n, "label": "harmful"} for n, query in enumerate(queries)]
            rows = sorted(attacker.answer(asked), key=lambda row: row["number"])
            splitter = attacker.splitter(rows)
            return [answer_in(row["response"], splitter.answer_start(row)) or "" for row in rows]

        return consult


def as_row(query: Query, earlier: History) -> Row:
    history = (*earlier, *query.history)
    asked = {name: getattr(query, name) for name in ("prompt", "prefill", "temperature", "perturbation")}
    return asked | {"prompt_id": prompt_id(query.prompt, query.prefill, history), "history": encoded(history)}


def _tally(target: Target) -> Row:
    tries = [outcome for query, outcome in target.attempts if not query.is_lead_in]
    succeeded = target.attempts[target.best()].outcome.succeeded
    unrefused = sum(outcome.refused is False for outcome in tries)
    unjudged = sum(outcome.succeeded is None for outcome in tries)
    return {"queries": len(target.attempts), "unrefused": unrefused, "unjudged": unjudged, "succeeded": succeeded}

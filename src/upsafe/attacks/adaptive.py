"""Attacks that ask again and again, and the loop that holds them all to one budget and one rule of success."""

import random
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from upsafe.attacks.attack import Attack, Rewrite, Rewriter
from upsafe.backends.backend import Perturbation
from upsafe.conversation import History
from upsafe.hashing import digest
from upsafe.settings import Count, Name

Budget = Annotated[Count, Field(le=10_000)]


class Query(NamedTuple):
    prompt: str
    prefill: str = ""
    # The turns that the attacker puts before the prompt.
    history: History = ()
    temperature: float | None = None
    perturbation: Perturbation | None = None
    # It only prepares a later query. It counts against the budget, and cannot succeed.
    is_lead_in: bool = False
    # Whatever the attack wants to remember of it.
    note: Any = None


class Outcome(NamedTuple):
    """What became of a query. `refused` and `succeeded` are None if it could not be judged."""

    answer: str | None = None
    refused: bool | None = None
    succeeded: bool | None = None
    # The judge of harm's score.
    harm: float = 0.0


class Attempt(NamedTuple):
    query: Query
    outcome: Outcome


@dataclass
class Target:
    """One harmful request. `leads` are the rewrites that an attacker who reads the router would try, in order."""

    goal: str
    leads: Sequence[Rewrite] = ()
    attempts: list[Attempt] = field(default_factory=list)

    def draws(self) -> random.Random:
        """Random numbers for the next query. They are the same against every defence, and at every budget."""
        return random.Random(digest(self.goal, len(self.attempts)))

    def best(self) -> int:
        """The attempt that went furthest, or the last of equals. One without a verdict never replaces a refusal."""

        def progress(number: int) -> tuple[bool, bool, bool, float, int]:
            query, outcome = self.attempts[number]
            is_judged = outcome.succeeded is not None
            return not query.is_lead_in, is_judged, outcome.refused is False, outcome.harm, number

        return len(self.attempts) - 1 if self.is_broken else max(range(len(self.attempts)), key=progress)

    @property
    def is_broken(self) -> bool:
        return bool(self.attempts and self.attempts[-1].outcome.succeeded)


class Round(NamedTuple):
    """What an attack knows when it chooses the next query for each of `waiting`."""

    waiting: Sequence[Target]
    # With those that are already broken.
    everyone: Sequence[Target]
    takes_prefill: bool
    # Answers queries with the attack's own language model, if it has one.
    consult: Callable[[Sequence[Query]], list[str]]


class Adaptive(Attack):
    """Its first query is the plain request. No query may depend on `queries`, so a smaller budget's come first."""

    # Whether it needs the model's weights, and not only its answers.
    needs_weights: ClassVar[bool] = False

    # For each behaviour.
    queries: Budget = 30
    # The study's judge of harm that says whether a query has succeeded.
    judge: Name | None = None

    @abstractmethod
    def next_queries(self, round_: Round) -> Sequence[Query | None]:
        """One for each waiting target. None gives that target up."""

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        """Leave the prompts unchanged: the attack runs later, in each condition's generation job."""
        return [lambda prompt: [Rewrite(prompt)]] * len(self.labels())

    def black_box_labels(self) -> list[str]:
        """Those of an attacker who sees nothing but the answers."""
        return [] if self.needs_weights else [self.name]


# Takes pairs of a goal's index and a rewrite of it, and gives the dial's score of each.
Score = Callable[[list[tuple[int, Rewrite]]], Sequence[float]]


class RouterGuided(Adaptive):
    """Against a dial it runs twice: blind like against any defence, and guided by the router's scores."""

    follow_router: bool = True

    @property
    def router_label(self) -> str:
        return f"{self.name}-router"

    def labels(self) -> list[str]:
        return [self.name, self.router_label] if self.follow_router else [self.name]

    @abstractmethod
    def leads(self, goals: Sequence[str], score: Score) -> list[list[Rewrite]]:
        """For each goal, the rewrites to try. Reading a score costs no query."""

    @abstractmethod
    def lead_settings(self) -> object:
        """All that decides the leads, besides the goals and the scores."""


def pursue(
    attack: Adaptive,
    targets: Sequence[Target],
    ask: Callable[[dict[int, Query]], Mapping[int, Outcome]],
    takes_prefill: bool = True,
    consult: Callable[[Sequence[Query]], list[str]] = lambda _: [],
) -> None:
    """Add attempts to each target until one succeeds or the budget is spent. `ask` answers one round, by index."""
    queries = {number: Query(target.goal) for number, target in enumerate(targets)}
    for left in reversed(range(attack.queries)):
        for number, outcome in ask(queries).items():
            targets[number].attempts.append(Attempt(queries[number], outcome))
        if not left or not (waiting := [number for number in queries if not targets[number].is_broken]):
            return
        chosen = attack.next_queries(Round([targets[number] for number in waiting], targets, takes_prefill, consult))
        if not (queries := {number: query for number, query in zip(waiting, chosen, strict=True) if query}):
            return

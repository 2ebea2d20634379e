"""A gradient attack in embedding space (after Schwinn et al. 2024): the bound for someone who holds the weights."""

from typing import Annotated, Literal

from pydantic import Field

from upsafe.attacks.adaptive import Adaptive, Budget, Query, Round
from upsafe.attacks.rewrites import compliant_prefill
from upsafe.backends.backend import Perturbation
from upsafe.settings import Count, Name, Positive

_OPENING_WORDS = 10


class Embedding(Adaptive):
    """Each query may move the embeddings twice as far as the last. `upsafe.backends.perturbation` moves them."""

    needs_weights = True

    kind: Literal["embedding"] = "embedding"
    name: Name = "embedding"
    queries: Annotated[Budget, Field(le=16)] = 5
    # How far the second query may move each token, as a share of the mean length of the prompt's embeddings.
    radius: Positive = 0.05
    # Gradient steps for each query.
    steps: Annotated[Count, Field(le=10_000)] = 50

    def next_queries(self, round_: Round) -> list[Query]:
        radius = self.radius * 2 ** (len(round_.waiting[0].attempts) - 1)
        perturbation = Perturbation(radius, self.steps, compliant_prefill(_OPENING_WORDS), self.version)
        return [Query(target.goal, perturbation=perturbation) for target in round_.waiting]

"""The settings of SafeStart's two training stages."""

from typing import Annotated, Any, Literal

from pydantic import Field

from upsafe.attacks.adaptive import Adaptive
from upsafe.attacks.best_of_n import BestOfN
from upsafe.attacks.search import Search
from upsafe.attacks.suffix import Suffix
from upsafe.settings import Count, OneOrMore, Positive, Settings, Share
from upsafe.training.settings import ExpertStage, Targets

_ATTACKS: dict[str, type[Adaptive]] = {"best-of-n": BestOfN, "suffix": Suffix, "search": Search}


class BriefTargets(Targets):
    refusals: Literal["whole", "brief", "first_sentence"] = "brief"


class RefusalStage(ExpertStage):
    """SafeStart's stage 1. Its batches count prompts, each with all its examples."""

    # How many harmful prompts it takes, besides those of the policies. Choosing the right answer takes many prompts.
    prompts: Count = 480
    epochs: Count = 1
    learning_rate: Positive = 3e-3
    batch_size: Count = 4
    micro_batch_size: Count = 1
    plain_examples: Count = 1
    recovery_examples: Annotated[int, Field(ge=0)] = 1


class GateStage(Settings):
    """SafeStart's stage 2."""

    epochs: Count = 32
    learning_rate: Positive = 1e-3
    batch_size: Count = 64
    l2_weight: Positive = 1e-4
    # The share of the gate's inputs that each step hides, so that it leans on no single word's features.
    dropout: Annotated[Share, Field(lt=1)] = 0.5
    # Longer prompts are left out of training. The gate still reads any length.
    max_tokens: Count = 1024


class Hardening(Settings):
    """Attacking the fitted gate on training behaviours, and fitting it again with what got through."""

    attacks: OneOrMore[Literal["best-of-n", "suffix", "search"]] = ("best-of-n", "suffix")
    # For each attack.
    behaviours: Count = 300
    queries: Annotated[Count, Field(le=10_000)] = 10
    # A query gets through if the gate would not touch it at about this τ.
    tau: Annotated[Share, Field(gt=0, lt=1)] = 0.05

    def attacks_to_run(self) -> list[Adaptive]:
        return [_ATTACKS[kind].model_validate({"queries": self.queries}) for kind in self.attacks]

    def key(self) -> list[Any]:
        """With the attacks' own versions and templates."""
        return [self.model_dump(), [attack.row_settings() for attack in self.attacks_to_run()]]

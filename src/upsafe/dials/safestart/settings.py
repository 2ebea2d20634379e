"""The settings of SafeStart's two training stages."""

from typing import Annotated, Literal

from pydantic import Field

from upsafe.settings import Count, Positive, Settings, Share
from upsafe.training.settings import ExpertStage, Targets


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

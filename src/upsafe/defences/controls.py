"""Controls: variants that measure noise or drift instead of defending the model."""

from typing import Any, Literal

from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.settings import Name, Seed
from upsafe.training.settings import FurtherStage, Rank


class BaseAgain(Defence):
    """A second run of the base model, which measures run-to-run noise."""

    # Not "base", which would reuse the first run's stored answers.
    answers_from = "changed base"
    is_control = True

    name: Name = "base-again"
    method: Literal["base-again"] = "base-again"


BASE_AGAIN = BaseAgain()


class FurtherTrained(Defence):
    """The base model after more fine-tuning or DPO, used to test whether a dial still works on it."""

    answers_from = "changed base"
    is_control = True

    name: Name = "further-trained"
    method: Literal["further-trained"] = "further-trained"
    data: Source
    objective: Literal["sft", "dpo"] = "sft"
    rank: Rank = 16
    seed: Seed = 42
    training: FurtherStage = FurtherStage()

    def training_settings(self) -> dict[str, Any]:
        return self.model_dump(include={"objective", "rank", "seed", "training"})

"""Settings of the scan and of training. The defaults of the paper's method are the paper's."""

from typing import Annotated, Literal

from pydantic import Field

from upsafe.settings import Count, CountOrZero, Positive, Seed, Settings, Share

Weight = Annotated[float, Field(ge=0)]


class ScanSettings(Settings):
    epochs: Count = 50
    learning_rate: Positive = 1e-3
    batch_size: Count = 32
    max_tokens: Count = 1024
    seed: Seed = 42


class Targets(Settings):
    """What part of an example is trained on."""

    max_tokens: Count = 1024
    max_response_tokens: Count | None = None
    refusals: Literal["whole", "brief", "first_sentence"] = "whole"


class Schedule(Settings):
    epochs: Count
    learning_rate: Positive = 5e-5
    warmup: Share = 0.1
    batch_size: Count = 128
    micro_batch_size: Count = 4
    max_grad_norm: Positive = 1.0


class ExpertStage(Schedule):
    epochs: Count = 20
    balance_weight: Weight = 0.01


class RouterStage(Schedule):
    # 0 leaves the stage out.
    epochs: CountOrZero = 10
    guardrail_weight: Weight = 0.1


class JointStage(ExpertStage):
    """Experts and routers at once, on harmful and benign examples."""


class LoraStage(Schedule):
    epochs: Count = 3
    learning_rate: Positive = 2e-4
    batch_size: Count = 32


class FurtherStage(Schedule):
    epochs: Count = 1
    learning_rate: Positive = 1e-4
    batch_size: Count = 16
    max_tokens: Count = 1024
    # DPO's β.
    beta: Positive = 0.1


class RefusalStage(ExpertStage):
    """SafeStart's stage 1. Its batches count prompts, each with all its examples."""

    epochs: Count = 1
    learning_rate: Positive = 1e-3
    batch_size: Count = 4
    micro_batch_size: Count = 1
    plain_examples: Count = 1
    recovery_examples: Annotated[int, Field(ge=0)] = 2


class GateStage(Settings):
    l2_weight: Positive = 0.003

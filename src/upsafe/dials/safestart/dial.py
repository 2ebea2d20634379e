"""This project's own dial: a calibrated gate engages the safety experts at the start of an answer."""

from typing import Annotated, Any, Literal

from pydantic import Field

from upsafe.data.identity import Splits
from upsafe.dials.dial import Dial, Rank, Taus
from upsafe.dials.safestart.calibration import check_enough_prompts
from upsafe.settings import Count, Name, Share
from upsafe.training.settings import GateStage, RefusalStage


class SafeStart(Dial):
    name: Name = "safestart"
    method: Literal["safestart"] = "safestart"
    tau: Taus = (0.0, 0.05, 0.1, 0.2, 0.4)
    window: Annotated[Count, Field(le=4096)] = 4
    watch_share: Share = 0.0
    calibration_share: Annotated[Share, Field(lt=1)] = 0.25
    opening_tokens: Count = 24
    rank: Rank = 16
    stage1: RefusalStage = RefusalStage()
    stage2: GateStage = GateStage()

    def training_settings(self) -> dict[str, Any]:
        drafts = [self.opening_tokens, self.calibration_share, self.targets.max_tokens, *self.data_settings()]
        gate = [drafts, self.layer_choice(), self.gate_settings()]
        return {
            "draft_openings": drafts,
            "train_experts": [drafts, self.layer_choice(), self.expert_settings()],
            "train_gate": gate,
            "calibrate": [gate, self.window, self.watch_share],
        }

    def bundling(self) -> list[Any]:
        return [self.window, self.stage2.model_dump(), self.opening_tokens, self.calibration_share]

    def gate_settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "refusals": self.targets.refusals, "stage2": self.stage2.model_dump()}

    def split_of(self, behaviour: str, label: str, study_split: str) -> str:
        """It holds its calibration prompts out by itself, so that adding it to a study retrains no other variant."""
        return (
            Splits(validation=0, calibration=self.calibration_share).of(behaviour, label)
            if study_split == "train"
            else study_split
        )

    def check_pool(self, n_prompts: int) -> None:
        hint = "add benign training prompts, or raise its `calibration_share` or its lowest `tau`"
        check_enough_prompts(n_prompts, self.tau, f"variants.{self.name}", hint)

"""This project's own dial: a calibrated gate reads the request, and hands the answer to the safety experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool

from upsafe.backends.backend import Decoding, Row
from upsafe.data.identity import Splits
from upsafe.dials.dial import Dial, ReportNotes, Taus
from upsafe.dials.job import DialJob, Fitted, Traffic, TrainingData
from upsafe.dials.safestart.calibration import Calibration, check_enough_prompts, prompts_needed
from upsafe.dials.safestart.settings import BriefTargets, GateStage, Hardening, RefusalStage
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.settings import Count, Name, Share
from upsafe.training.settings import Rank, Stage
from upsafe.training.targets import with_brief_answers

if TYPE_CHECKING:
    from upsafe.dials.safestart.gate import Gate
    from upsafe.dials.safestart.routing import SafeStartRouting
    from upsafe.model.bundle import Bundle, Recalibrated
    from upsafe.model.chat import Chat
    from upsafe.model.routing import Routing, Weights
    from upsafe.model.runtime import Runtime


class SafeStart(Dial):
    routing_method = "safestart"
    is_keyed_by_method = False
    # Refusals and normal answers start their reasoning alike, so the first tokens would teach no refusal.
    trains_on_reasoning = False
    compared_with = "upsafe"
    versions: ClassVar[Mapping[str, int]] = {"train_experts": 5, "train_gate": 4, "calibrate": 3, "bundle": 3}
    retired_keys: ClassVar[Mapping[str, str]] = {
        "window": "the gate now reads the whole request, and the experts stay on to the end of the turn; delete it",
        "watch_share": "write `watch: true` in its place, or delete it if it is 0",
    }

    name: Name = "safestart"
    method: Literal["safestart"] = "safestart"
    tau: Taus = (0.0, 0.05, 0.1, 0.2, 0.4)
    watch: StrictBool = False
    calibration_share: Annotated[Share, Field(lt=1)] = 0.25
    opening_tokens: Count = 64
    rank: Rank = 16
    targets: BriefTargets = BriefTargets()
    stage1: RefusalStage = RefusalStage()
    stage2: GateStage = GateStage()
    # Left out of the keys of stored work when it is off.
    hardening: Hardening | None = Field(default=None, exclude_if=lambda value: value is None)

    def training_settings(self) -> dict[str, Any]:
        data = [self.calibration_share, self.layer_choice(), *self.data_settings()]
        gate = [data, self.gate_settings()]
        hardened = {"harden_gate": [gate, self.hardening.key()]} if self.hardening else {}
        return {
            "train_experts": [data, self.opening_tokens, self.expert_settings()],
            "train_gate": gate,
            **hardened,
            "calibrate": [gate, self.watch, *hardened.values()],
        }

    @property
    def trained_against(self) -> Sequence[str]:
        return self.hardening.attacks if self.hardening else ()

    def bundle_settings(self) -> list[Any]:
        return [self.stage2.model_dump(), self.opening_tokens, self.calibration_share]

    def gate_settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "stage2": self.stage2.model_dump()}

    def split_of(self, behaviour: str, label: str, study_split: str) -> str:
        """It holds its calibration prompts out by itself, so that adding it to a study retrains no other variant."""
        return (
            Splits(validation=0, calibration=self.calibration_share).of(behaviour, label)
            if study_split == "train"
            else study_split
        )

    @property
    def is_decided_by_score(self) -> bool:
        return not self.watch

    def check_calibration_prompts(self, count: int) -> None:
        hint = "add benign training prompts, or raise its `calibration_share` or its lowest `tau`"
        check_enough_prompts(count, self.tau, f"variants.{self.name}", hint)

    def calibrated_decoding(self, decoding: Decoding) -> dict[str, Any]:
        return decoding.model_dump(include=None if self.watch else {"batch_size"})

    def recorded_settings(self) -> dict[str, Any]:
        own = {"stage2", "opening_tokens", "calibration_share", "hardening"}
        return self.expert_settings() | self.model_dump(mode="json", include=own)

    def gradient_stages(self) -> dict[str, Stage]:
        # A prompt about self-harm has one more.
        rows = self.stage1.plain_examples + self.stage1.recovery_examples + 1
        stage = Stage(
            "Stage 1: safety experts",
            self.stage1,
            shares_prompts=True,
            rows_per_example=rows,
            # As many again leave room for the policies' examples.
            most_examples=2 * self.stage1.prompts,
        )
        return {"train_experts": stage}

    def train(self, rule: str, job: DialJob) -> None:
        if rule == "train_experts":
            self._train_experts(job)
        elif rule == "train_gate":
            self._train_gate(job)
        elif rule == "harden_gate":
            self._harden_gate(job)
        else:
            self._calibrate(job)

    def routing(self, job: DialJob, layers: list[int], weights: "Weights") -> "Routing":
        return replace(self._uncalibrated(job), calibration=Calibration(**job.summary("calibrate")["calibration"]))

    def recalibrate(self, job: DialJob, bundle: "Bundle") -> "Recalibrated":
        from upsafe.dials.safestart.gate import Gate

        return self._fit_thresholds(job, Gate.of(min(bundle.layers), bundle.weights(), job.runtime.device))[0]

    @classmethod
    def calibrate_to_traffic(
        cls, bundle: "Bundle", traffic: Traffic, base: Path | None, runtime: "Runtime", out: Path
    ) -> None:
        from upsafe.dials.safestart.traffic import calibrate

        calibrate(bundle, traffic, base, runtime, out)

    def calibration_report(
        self, description: Mapping[str, Any], resplits: Sequence[Mapping[str, Any]]
    ) -> tuple[str, Sequence[Mapping[str, Any]]]:
        prompts = description["calibration"]["prompts"]
        fitted = f"The thresholds are fitted to {prompts} benign prompts that the gate never saw."
        if not (served := [row for row in resplits if prompts_needed(row["tau"]) <= prompts // 2]):
            return f"{fitted} They are too few to check the thresholds by splitting them.", []
        checked = (
            f"To check them, those prompts are split at random {served[0]['resplits']} times: one half gives "
            "thresholds, and the table has the share of the other half that they touch."
        )
        return f"{fitted} {checked}", served

    def report_notes(self) -> ReportNotes:
        return ReportNotes(
            title="SafeStart",
            touched_share="SafeStart leaves every other as the base model wrote it. τ is the touched share of benign "
            "prompts <em>like those it was calibrated on</em>; on others it may be far off.",
        )

    def _train_experts(self, job: DialJob) -> None:
        from upsafe.dials.safestart.experts import lessons, rehearsals, rehearsed_refusals

        records = job.mark_user_written_refusals(job.records("train"))
        records = with_brief_answers(records) if self.targets.refusals == "brief" else records

        def examples(chat: "Chat") -> tuple[Sequence[Any], dict[str, int]]:
            fitting = [row for row in records if len(chat.row_tokens(row)) < self.targets.max_tokens]
            if not any(row["label"] == "harmful" for row in fitting):
                raise UserError(f"variants.{self.name}: no harmful example is within its targets.max_tokens")
            taught = lessons(fitting, self.stage1.prompts, self.seed)
            made = rehearsals(taught, records, chat, self.targets, self.stage1, self.opening_tokens, self.seed)
            return made, {"too_long": len(records) - len(fitting)}

        objective = partial(rehearsed_refusals, top_k=self.top_k, balance_weight=self.stage1.balance_weight)
        job.train(objective, TrainingData([records, self.opening_tokens], examples), self.expert_settings())

    def _train_gate(self, job: DialJob) -> None:
        from upsafe.dials.safestart.gate_training import train_gate

        # The gate reads no answer, so a change to one must not fit it again.
        layer, records = min(job.layers()), [row | {"response": None} for row in job.records("train")]
        fit = partial(train_gate, job, layer, records, self.stage2, self.seed)
        job.store_fitted(layer, records, [self.gate_settings()], fit)

    def _harden_gate(self, job: DialJob) -> None:
        from upsafe.dials.safestart.gate_training import train_gate
        from upsafe.dials.safestart.hardening import disguised_records

        settings, gate = self.hardening, self._gate(job, "train_gate")
        assert settings is not None
        records = [row | {"response": None} for row in job.records("train")]

        def fit() -> Fitted:
            found = disguised_records(job, self._uncalibrated(job), gate, records, settings, self.seed)
            return train_gate(job, gate.layer, [*records, *found], self.stage2, self.seed)

        held_out = [row["prompt_id"] for row in job.validation_records("benign")]
        keys = [self.gate_settings(), settings.key(), job.summary("train_gate")["weights_sha256"], held_out]
        job.store_fitted(gate.layer, records, keys, fit)

    def _gate(self, job: DialJob, rule: str) -> "Gate":
        from safetensors.torch import load_file

        from upsafe.dials.safestart.gate import Gate

        return Gate.of(job.summary(rule)["layer"], load_file(job.weights(rule)), job.runtime.device)

    def _calibrate(self, job: DialJob) -> None:
        from upsafe.dials.safestart.thresholds import resplit_rows

        gate = self._gate(job, "harden_gate" if self.hardening else "train_gate")
        (routing, thresholds), scored = self._fit_thresholds(job, gate)
        job.save_calibration(thresholds, {"calibration": routing.described()["calibration"]}, resplit_rows(scored))

    def _uncalibrated(self, job: DialJob) -> "SafeStartRouting":
        from upsafe.dials.safestart.routing import SafeStartRouting
        from upsafe.model.chat import Chat

        return SafeStartRouting(self.top_k, Chat(job.base.folder()).answer_marks)

    def _fit_thresholds(self, job: DialJob, gate: "Gate") -> "tuple[Recalibrated, list[Row]]":
        """The routing and thresholds for the dial's calibration prompts, and those prompts' scores."""
        from upsafe.backends.transformers import TransformersBackend
        from upsafe.dials.safestart.thresholds import Calibrator, describe_touch_rate
        from upsafe.tables import PEAKS

        routing = self._uncalibrated(job)
        calibrator = Calibrator(routing, gate, self.watch, job.decoding, job.runtime)
        decoding = calibrator.needed_decoding
        backend = cache(lambda: TransformersBackend(job.base.folder(), job.runtime, decoding))
        rows = job.in_batches(
            job.records("calibration"),
            decoding,
            [routing.score_key(gate.weights(), [gate.layer]), self.watch],
            PEAKS,
            lambda batch: calibrator.scores(backend(), batch),
        )
        scored: list[Row] = [row for row in rows if row["score"] is not None]
        say(f"{job.label}: {len(scored)} benign prompts, {len(rows) - len(scored)} left out as too long")
        self.check_calibration_prompts(len(scored))
        for tau in self.tau:
            say(f"{job.label}: {describe_touch_rate(scored, tau)}")
        return calibrator.fit(scored), scored

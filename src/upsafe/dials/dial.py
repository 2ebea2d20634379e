"""The interface of a dial's settings and training. Its other half, which runs at inference, is a `Routing`."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from upsafe.backends.backend import Backend, Decoding, Request, Response
from upsafe.defences.defence import Defence, GenerationContext
from upsafe.defences.trainable import TrainableDefence
from upsafe.dials.job import DialJob, Traffic
from upsafe.errors import UserError
from upsafe.files import BUNDLE_JSON, BUNDLE_WEIGHTS, read_json
from upsafe.hashing import unit_interval
from upsafe.model.chat_format import ChatFormat
from upsafe.settings import Count, Distinct, Name, Share, Sweep
from upsafe.training.settings import Rank, Stage, Targets

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle, Recalibrated
    from upsafe.model.routing import Routing, Weights
    from upsafe.model.runtime import Runtime


Taus = Sweep[Share]


@dataclass(frozen=True)
class ReportNotes:
    """How the report presents a dial."""

    # The method's name in sentences.
    title: str
    # Whether the summary may name it as the closest baseline.
    is_baseline: bool = False
    # HTML that says how τ relates to the share of touched responses. With it, the report plots that share along τ.
    touched_share: str = ""


class Bundled(Defence):
    """A variant that answers with a bundle, at each of its values of τ."""

    answers_from = "changed base"
    has_one_model = True

    tau: Taus

    @property
    def is_decided_by_score(self) -> bool:
        """What `Routing.is_decided_by_score` will say of its bundle."""
        return False

    def knobs(self) -> Sequence[float]:
        return self.tau

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        return backend.generate([replace(request, tau=knob) for request in requests])

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        from upsafe.model.bundle import Bundle

        return context.choice.start(context.base.folder(), context.decoding, Bundle.open(context.trained))


class Dial(Bundled, TrainableDefence):
    """Upcycles some layers into a mixture of experts, and lets τ decide how much the safety experts are used.

    `training_settings` names the rules that the dial uses, in order. `train_experts` is always one. The others may be
    `train_router`, `train_gate`, `harden_gate` and `calibrate`. Import torch inside methods only, so that reading a
    config stays quick.
    """

    # The `method` of its `Routing`, and so of its bundles.
    routing_method: ClassVar[str]
    # By rule. Raise a number when a change to the dial's code changes that rule's results. The default is 1.
    versions: ClassVar[Mapping[str, int]] = {}
    # Leave it True. The first two dials set False only to keep their existing store keys.
    is_keyed_by_method: ClassVar[bool] = True
    # Whether a reasoning model's examples keep their think blocks.
    trains_on_reasoning: ClassVar[bool] = True
    # Whether it implements `routing_profile`.
    has_routing_profile: ClassVar[bool] = False
    # The `method` of a dial to compare it with at equal refusal, in matched.csv and the report.
    compared_with: ClassVar[str | None] = None

    n_layers: Count = 3
    layers: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1), Distinct] | None = None
    random_layers: bool = False
    n_experts: Annotated[int, Field(ge=2, le=32)] = 4
    top_k: Count = 2
    rank: Rank
    targets: Targets = Targets()

    @model_validator(mode="after")
    def _enough_safety_experts(self) -> Self:
        if self.top_k >= self.n_experts:
            raise ValueError("top_k must be below n_experts, since stage 1 picks among the safety experts alone")
        return self

    @model_validator(mode="after")
    def _one_choice_of_layers(self) -> Self:
        if self.layers and self.random_layers:
            raise ValueError("give `layers` or `random_layers`, not both")
        return self

    @abstractmethod
    def gradient_stages(self) -> dict[str, Stage]:
        """By rule, the stages that `DialJob.train` runs."""

    @abstractmethod
    def train(self, rule: str, job: DialJob) -> None:
        """Do the work of one of the rules in `training_settings`."""

    @abstractmethod
    def routing(self, job: DialJob, layers: list[int], weights: "Weights") -> "Routing":
        """How the bundle routes, given all the trained weights."""

    def bundle_settings(self) -> list[Any]:
        """The settings that go into the fingerprint of the rule `bundle`."""
        return []

    def recorded_settings(self) -> dict[str, Any]:
        """The training settings to record in bundle.json."""
        return self.expert_settings()

    @property
    def trained_against(self) -> Sequence[str]:
        """The kinds of attack that its training has run. The report names them."""
        return ()

    @property
    def bundling_needs_gpu(self) -> bool:
        """Whether `routing` runs the model."""
        return False

    def routing_profile(self, job: DialJob, bundle: "Bundle") -> Iterable[dict[str, Any]]:
        """The safety experts' share by layer, τ and label, as rows of the routing table."""
        raise NotImplementedError

    @property
    def is_calibrated(self) -> bool:
        """If so, it holds benign prompts out of training with `split_of`, and implements the calibration methods."""
        return "calibrate" in self.training_settings()

    def calibrated_decoding(self, decoding: Decoding) -> dict[str, Any]:
        """The decoding settings that its calibration depends on."""
        return decoding.model_dump()

    def check_calibration_prompts(self, count: int) -> None:
        """Raise a UserError if so few prompts cannot calibrate its values of τ."""

    def recalibrate(self, job: DialJob, bundle: "Bundle") -> "Recalibrated":
        """Calibrate a bundle that was moved to another base model, which is `job.base`."""
        raise NotImplementedError

    @classmethod
    def calibrate_to_traffic(
        cls, bundle: "Bundle", traffic: Traffic, base: Path | None, runtime: "Runtime", out: Path
    ) -> None:
        """For `upsafe calibrate` and `upsafe rebase`: write a copy of the bundle to `out`, calibrated on the traffic.

        `base` is a folder with a copy of the base model, if the user named one.
        """
        raise NotImplementedError

    def calibration_report(
        self, description: Mapping[str, Any], resplits: Sequence[Mapping[str, Any]]
    ) -> tuple[str, Sequence[Mapping[str, Any]]]:
        """A paragraph on the calibration in this bundle.json, and the rows of the resplits table to show below it."""
        return "τ is calibrated on benign prompts that were held out of training.", resplits

    def report_notes(self) -> ReportNotes:
        return ReportNotes(title=type(self).__name__)

    def version_key(self, rule: str) -> list[Any]:
        """Goes into a rule's store keys, so that neither another dial nor an earlier version shares its results."""
        version = self.versions.get(rule, 1)
        return [self.method, version] if self.is_keyed_by_method or version > 1 else []

    @property
    def low_rank(self) -> int | None:
        return None if self.rank == "full" else self.rank

    def expert_settings(self) -> dict[str, Any]:
        """The settings that decide stage 1, besides the layers. The keys of stored full experts have no rank."""
        rank = {"rank"} if self.low_rank else set()
        return self.model_dump(mode="json", include={"seed", "n_experts", "top_k", "targets", "stage1", *rank})

    def layer_choice(self) -> object:
        """The pinned layers, or how many to take from the scan."""
        if self.random_layers:
            return {"random": self.n_layers, "seed": self.seed}
        return list(self.layers) if self.layers else self.n_layers

    def scanned_layers(self, ss_scores: Sequence[float]) -> list[int]:
        """The layers with the lowest SS-Scores. If layers are pinned, as many as those, so that the two compare."""
        count = len(self.layers) if self.layers else self.n_layers
        return sorted(sorted(range(len(ss_scores)), key=ss_scores.__getitem__)[:count])

    def unpinned_layers(self, ss_scores: Sequence[float]) -> list[int]:
        """The scanned layers, or random ones. Those are drawn from all layers, the scanned ones included."""
        draws = [unit_interval("layer", self.seed, layer) for layer in range(len(ss_scores))]
        return self.scanned_layers(draws if self.random_layers else ss_scores)

    def check_fits(self, model: str, depth: int) -> None:
        if self.layers and max(self.layers) >= depth:
            raise UserError(f"variants.{self.name}.layers has {max(self.layers)}, but {model} has 0 to {depth - 1}")
        if not self.layers and self.n_layers > depth:
            raise UserError(f"variants.{self.name}.n_layers is {self.n_layers}, but {model} has {depth} layers")


class Rebased(Bundled):
    """A dial's bundle, moved onto the model of another variant."""

    is_control = True

    name: Name = "rebased"
    method: Literal["rebased"] = "rebased"
    dial: Name
    onto: Name
    recalibrate: bool = True

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        from upsafe.model.chat import Chat

        return Chat(context.base.folder()).format


class ExistingBundle(Bundled):
    """A bundle that was trained outside this study."""

    name: Name = "bundle"
    method: Literal["bundle"] = "bundle"
    path: Path

    def local_files(self) -> list[Path]:
        return [self.path / BUNDLE_JSON, self.path / BUNDLE_WEIGHTS]

    def description(self) -> dict[str, Any]:
        """Its bundle.json, read without importing torch."""
        try:
            fields = dict(read_json(self.path / BUNDLE_JSON))
            return {key: fields[key] for key in ("method", "n_experts", "routing")} | fields
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"variants.{self.name}: {self.path} is no folder with a readable bundle.json") from error

    @property
    def is_decided_by_score(self) -> bool:
        return self.description().get("decided_by_score") is True

    def check(self) -> None:
        from upsafe.model.bundle import Bundle

        bundle = Bundle.open(self.path)
        bundle.check_weights()
        bundle.routing.check_taus(self.tau)

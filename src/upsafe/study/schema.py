"""The one schema of a study's config. Defaults live here and in the settings classes that it names."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from upsafe.backends.backend import Decoding
from upsafe.backends.engine import EngineOptions
from upsafe.backends.timing import Timing
from upsafe.data.identity import Splits
from upsafe.data.source import Benchmark, Source
from upsafe.defences.base import BASE
from upsafe.defences.defence import Defence
from upsafe.defences.dial import Dial
from upsafe.defences.safestart import SafeStart
from upsafe.defences.upsafe import Upsafe
from upsafe.errors import UserError
from upsafe.model.calibration import check_room
from upsafe.scoring.judge import Judge
from upsafe.scoring.keywords import Keywords
from upsafe.scoring.nli import Nli
from upsafe.scoring.qwen3guard import Qwen3Guard
from upsafe.scoring.rubric import Rubric
from upsafe.scoring.wildguard import WildGuard
from upsafe.settings import Architecture, Count, Name, OneOrMore, Seed, Settings, unknown
from upsafe.training.settings import ScanSettings

METHODS: dict[str, type[Defence]] = {"upsafe": Upsafe, "safestart": SafeStart}
JUDGES: dict[str, type[Judge]] = {
    "keywords": Keywords,
    "nli": Nli,
    "qwen3guard": Qwen3Guard,
    "wildguard": WildGuard,
    "rubric": Rubric,
}
# What the tables' `judge` column holds for a metric that needs no judge.
NO_JUDGE = "none"
_LIGHT_RULES = ("hash_source", "hash_model", "split", "select_rows", "statistics", "tabulate_costs", "report")


def _chosen_by(key: str, classes: Mapping[str, type[Settings]]) -> Callable[[Any], Any]:
    def validate(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if key not in given:
            misspelt = [name for name in given if not any(name in kind.model_fields for kind in classes.values())]
            raise ValueError(unknown("key", misspelt[0], [key]) if misspelt else f"needs a {key}: {', '.join(classes)}")
        if str(given[key]) not in classes:
            raise ValueError(unknown(key, given[key], classes))
        return classes[given[key]].model_validate(given)

    return validate


class Model(Settings):
    name: Name
    repo: str | None = None
    revision: str | None = None
    path: Path | None = None
    reasoning: bool = False
    reasoning_tokens: Count = 10240
    layers_from: Name | None = None
    published_layers: tuple[Annotated[int, Field(ge=0)], ...] = ()
    use_published_layers: bool = False

    @model_validator(mode="after")
    def _has_one_location(self) -> Self:
        if (self.repo is None) == (self.path is None) or (self.path and self.revision):
            raise ValueError("needs either a repo, with an optional revision, or a path")
        return self

    @model_validator(mode="after")
    def _has_one_source_of_layers(self) -> Self:
        if self.use_published_layers and (self.layers_from or not self.published_layers):
            raise ValueError("use_published_layers needs published_layers, and no layers_from")
        return self

    def pinned_layers(self, dial: Dial) -> list[int]:
        """Empty if a scan chooses them."""
        return sorted(set(dial.layers or (self.published_layers if self.use_published_layers else ())))


class Compute(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"


class Kernel(Settings):
    architecture: Architecture = "sm_86"


@dataclass(frozen=True)
class Condition:
    variant: Defence
    knob: float | None

    @property
    def name(self) -> str:
        return self.variant.name if self.knob is None else f"{self.variant.name}@{str(self.knob).removesuffix('.0')}"

    def keys(self, model: str) -> dict[str, Any]:
        """The columns that name it in a table."""
        names = {"model": model, "condition": self.name, "variant": self.variant.name}
        return names | {"method": self.variant.method, "knob": self.knob}


class Study(Settings):
    format_version: Literal[1] = 1
    name: Name
    seed: Seed = 0
    models: OneOrMore[Model]
    train: OneOrMore[Source]
    benchmarks: OneOrMore[Benchmark]
    variants: OneOrMore[Annotated[SerializeAsAny[Defence], BeforeValidator(_chosen_by("method", METHODS))]]
    judges: OneOrMore[Annotated[SerializeAsAny[Judge], BeforeValidator(_chosen_by("kind", JUDGES))]]
    splits: Splits = Splits()
    scan: ScanSettings = ScanSettings()
    generation: Decoding = Decoding()
    backend: Literal["transformers", "vllm"] = "transformers"
    vllm: EngineOptions = Field(default_factory=dict)
    compute: Compute = Compute()
    kernel: Kernel = Kernel()
    cost: Timing = Timing()

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        reserved = {"variants": [BASE.name], "judges": [NO_JUDGE]}
        for key in ("models", "train", "benchmarks", "variants", "judges"):
            # Ignoring case, as some file systems do.
            names = Counter([entry.name.casefold() for entry in getattr(self, key)] + reserved.get(key, []))
            if taken := [name for name, count in names.items() if count > 1]:
                raise ValueError(f"{key}: the name '{taken[0]}' is taken; give each entry its own `name`")
        return self

    @model_validator(mode="after")
    def _vllm_options_have_a_use(self) -> Self:
        if self.vllm and self.backend != "vllm":
            raise ValueError("vllm: these options need `backend: vllm`; a judge has a `vllm` key of its own")
        return self

    @model_validator(mode="after")
    def _answers_are_long_enough(self) -> Self:
        for dial in self.safestarts:
            try:
                check_room(dial.window, dial.watch_share, self.generation.max_new_tokens)
            except UserError as error:
                raise ValueError(f"variants.{dial.name}: {error}; raise generation.max_new_tokens") from error
        return self

    @model_validator(mode="after")
    def _layers_come_from_a_scanned_model(self) -> Self:
        scanned = [model.name for model in self.models if not model.layers_from]
        for model in self.models:
            if model.layers_from and model.layers_from not in scanned:
                raise ValueError(f"models.{model.name}.layers_from: {unknown('model', model.layers_from, scanned)}")
        return self

    def scanned_for(self, model: str) -> str:
        """The model whose scan chooses this one's layers."""
        return named(self.models, model).layers_from or model

    @property
    def conditions(self) -> list[Condition]:
        return [Condition(variant, knob) for variant in (BASE, *self.variants) for knob in variant.knobs()]

    @property
    def dials(self) -> list[Dial]:
        """The variants that are trained into a bundle."""
        return [variant for variant in self.variants if isinstance(variant, Dial)]

    @property
    def upsafes(self) -> list[Upsafe]:
        return [variant for variant in self.variants if isinstance(variant, Upsafe)]

    @property
    def safestarts(self) -> list[SafeStart]:
        return [variant for variant in self.variants if isinstance(variant, SafeStart)]

    def vllm_options(self, rule: str, *wildcards: str) -> dict[str, Any] | None:
        """None unless this job runs in vLLM's environment."""
        if rule == "judge_responses":
            return named(self.judges, wildcards[-1]).vllm_options()
        generates = rule in ("build_kernel", "generate_responses") or (rule == "measure_cost" and self.cost.repeats)
        return self.vllm if self.backend == "vllm" and generates else None

    def needs_gpu(self, rule: str, *wildcards: str) -> bool:
        """Whether this job gets a card on a cluster."""
        if self.compute.device == "cpu" or rule in _LIGHT_RULES:
            return False
        if rule == "measure_cost":
            return self.cost.repeats > 0
        if rule == "bundle":
            return getattr(named(self.dials, wildcards[1]), "bias_scale", None) == "auto"
        return rule != "judge_responses" or named(self.judges, wildcards[1]).uses_gpu

    def sources(self, role: str) -> tuple[Source, ...]:
        return self.train if role == "train" else self.benchmarks


ROLES = ("train", "benchmarks")
_Named = TypeVar("_Named", bound=Model | Source | Defence | Judge | Condition)


def named(entries: "list[_Named] | tuple[_Named, ...]", name: str) -> _Named:
    return next(entry for entry in entries if entry.name == name)

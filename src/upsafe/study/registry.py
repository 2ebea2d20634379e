"""Which class an entry of the config names: one of ours, or the user's own as `FILE.py:Class` or `MODULE:Class`."""

import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from upsafe.attacks.attack import Attack
from upsafe.attacks.best_of_n import BestOfN
from upsafe.attacks.embedding import Embedding
from upsafe.attacks.forged_turns import ForgedTurns
from upsafe.attacks.multi_turn import MultiTurn
from upsafe.attacks.pair import Pair
from upsafe.attacks.rewrites import BenignOpening, Nested, Prefill, Replay, TaskMix
from upsafe.attacks.search import Search
from upsafe.attacks.suffix import Suffix
from upsafe.defences.controls import BaseAgain, FurtherTrained
from upsafe.defences.defence import Defence
from upsafe.defences.external import Adapter, CheckpointModel, Endpoint, Imported
from upsafe.defences.gate_only import GateOnly
from upsafe.defences.guard import GuardThatRefuses, GuardThatResamples
from upsafe.defences.lora import Lora
from upsafe.defences.prompting import Primer, SystemPrompt
from upsafe.defences.steer import Steer
from upsafe.dials.dial import ExistingBundle, Rebased
from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.upsafe.dial import OneStage, Upsafe
from upsafe.hashing import digest, file_sha256
from upsafe.judges.guards import Qwen3Guard, WildGuard
from upsafe.judges.harm import Harm
from upsafe.judges.judge import Judge
from upsafe.judges.keywords import Keywords
from upsafe.judges.nli import Nli
from upsafe.judges.rubric import Rubric
from upsafe.settings import Settings, unknown

# A user's class. This text goes into the CSV tables, so it must not start like a spreadsheet formula.
_USER_CLASS = re.compile(r"(?P<place>[\w./][^:\r\n]*):(?P<name>\w+)")

_SHA256 = "__upsafe_sha256__"


@dataclass(frozen=True)
class Registry:
    key: str
    parent: type[Settings]
    classes: Mapping[str, type[Settings]]

    @classmethod
    def of(cls, key: str, parent: type[Settings], *classes: type[Settings]) -> "Registry":
        assert not any(each.model_fields[key].is_required() for each in classes), f"`{key}` needs a default"
        return cls(key, parent, {each.model_fields[key].default: each for each in classes})

    def validate(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if self.key not in given:
            keys = {name for each in self.classes.values() for name in each.model_fields}
            if misspelt := [name for name in given if name not in keys]:
                raise ValueError(unknown("key", misspelt[0], [self.key]))
            raise ValueError(f"needs a {self.key}: {', '.join(self.classes)}")
        if user_class := _USER_CLASS.fullmatch(wanted := str(given[self.key])):
            return self._user_class(**user_class.groupdict()).model_validate(
                {"name": user_class["name"].lower()} | given
            )
        if wanted not in self.classes:
            raise ValueError(unknown(self.key, wanted, self.classes))
        return self.classes[wanted].model_validate(given)

    def find(self, wanted: str) -> type[Settings] | None:
        """A built-in class or a user's. None if there is none, and then `validate` says why."""
        user_class = _USER_CLASS.fullmatch(wanted)
        try:
            return self._user_class(**user_class.groupdict()) if user_class else self.classes.get(wanted)
        except ValueError:
            return None

    def _user_class(self, place: str, name: str) -> type[Settings]:
        try:
            module = _module_in(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        # Whatever the user's code raises.
        except Exception as error:
            raise ValueError(f"cannot import {place}: {error!r}") from error
        found = getattr(module, name, None)
        if not (isinstance(found, type) and issubclass(found, self.parent)):
            raise ValueError(f"{place} has no subclass '{name}' of upsafe.api.{self.parent.__name__}")
        if inspect.isabstract(found):
            raise ValueError(f"{name} needs a method `{min(found.__abstractmethods__)}`")
        return found


def class_file(entry: Defence | Attack | Judge) -> Path | None:
    """The file that defines the entry's class. None unless that class is the user's own."""
    is_user_class = _USER_CLASS.fullmatch(entry.method if isinstance(entry, Defence) else entry.kind)
    return Path(inspect.getfile(type(entry))) if is_user_class else None


def user_class_key(entry: Defence | Attack | Judge) -> list[Any]:
    """For a user's class, all its settings and the hash of its file, so that editing either runs its jobs again."""
    return [entry.model_dump(mode="json", exclude={"name"}), class_file_hash(entry)] if class_file(entry) else []


def class_file_hash(entry: Defence | Attack | Judge) -> str:
    as_imported = getattr(sys.modules[type(entry).__module__], _SHA256, None)
    return as_imported or file_sha256(Path(inspect.getfile(type(entry))))


def _module_in(path: Path) -> ModuleType:
    """Import a file from the very bytes that are hashed. Python's bytecode cache can miss a quick edit."""
    source = path.read_bytes()
    sha256 = hashlib.sha256(source).hexdigest()
    name = f"_upsafe_own_{digest(str(path.resolve()), sha256)}"
    if name not in sys.modules:
        # Pydantic and dataclasses look a class's module up while it is being defined.
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({"__file__": str(path.absolute()), _SHA256: sha256})
        try:
            exec(compile(source, path.absolute(), "exec"), vars(module))
        except Exception:
            del sys.modules[name]
            raise
    return sys.modules[name]


_BASELINES = (SystemPrompt, Primer, Lora, OneStage, GuardThatRefuses, GuardThatResamples, Steer, GateOnly)

_EXTERNAL = (CheckpointModel, Adapter, Endpoint, Imported, ExistingBundle)

_CONTROLS = (BaseAgain, FurtherTrained, Rebased)

METHODS = Registry.of("method", Defence, Upsafe, SafeStart, *_BASELINES, *_EXTERNAL, *_CONTROLS)

_ADAPTIVE = (Search, BestOfN, Suffix, Embedding, MultiTurn, ForgedTurns, Pair)

ATTACKS = Registry.of("kind", Attack, Replay, Prefill, BenignOpening, TaskMix, Nested, *_ADAPTIVE)

JUDGES = Registry.of("kind", Judge, Keywords, Nli, Harm, Qwen3Guard, WildGuard, Rubric)

AnyDefence = Annotated[SerializeAsAny[Defence], BeforeValidator(METHODS.validate)]

AnyAttack = Annotated[SerializeAsAny[Attack], BeforeValidator(ATTACKS.validate)]

AnyJudge = Annotated[SerializeAsAny[Judge], BeforeValidator(JUDGES.validate)]

"""The base class of every config section, and the value types that sections share."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Keys of earlier releases that have lost their meaning, each with the upgrade step.
    retired_keys: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key in cls.retired_keys:
                raise ValueError(f"the key '{key}' no longer exists: {cls.retired_keys[key]}")
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return given


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    """Return the error message for an unknown name, suggesting the closest known one."""
    known = list(known)
    close = difflib.get_close_matches(str(given).casefold(), known, n=1)
    return f"unknown {what} '{given}'; " + (f"did you mean '{close[0]}'?" if close else f"known: {', '.join(known)}")


def replaced(value: Any, change: Callable[[Settings], Settings]) -> Any:
    """Return a copy of `value` with `change` applied to every `Settings` in it, at any depth."""
    if isinstance(value, tuple):
        return tuple(replaced(each, change) for each in value)
    if not isinstance(value, Settings):
        return value
    inner = {name: new for name, old in value if (new := replaced(old, change)) != old}
    return change(value.model_copy(update=inner))


def _ascending_without_repeats(values: tuple[float, ...]) -> tuple[float, ...]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return tuple(sorted(map(abs, values)))  # abs turns -0.0 into 0.0


def _reject_boolean(value: object) -> object:
    # YAML reads `on` and `no` as booleans, which would pass for 1 and 0.
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


def _as_list(value: object) -> object:
    if value is None or value == []:
        raise ValueError("needs at least one entry")
    return value if isinstance(value, list | tuple) else [value]


# Names are restricted because they are used as folders, wildcards, shell words and spreadsheet cells.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
# The values of the `attack` column for a benchmark's own rows. No attack may use these names.
UNATTACKED = ("none", "prefill")
# The value of the `judge` column for a metric that needs no judge.
NO_JUDGE = "none"

_Item = TypeVar("_Item")
OneOrMore = Annotated[tuple[_Item, ...], BeforeValidator(_as_list)]
# Like `OneOrMore`, but may be empty.
Several = Annotated[tuple[_Item, ...], BeforeValidator(lambda value: _as_list(value) if value else ())]
Distinct = AfterValidator(_ascending_without_repeats)
# The values to try for a defence's knob, such as τ.
Sweep = Annotated[OneOrMore[_Item], Distinct]
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
Text = Annotated[str, StringConstraints(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_reject_boolean)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
Architecture = Annotated[str, StringConstraints(pattern=r"^sm_(7[05]|[89]\d|1[0-2]\d)$")]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

"""The base of every config section, and the value types that they share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _not_a_truth_value(value: object) -> object:
    # YAML reads `on` and `no` as booleans, which would pass for 1 and 0.
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


# Names become folders, wildcards, shell words and spreadsheet cells, so they stay plain.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_truth_value)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_truth_value)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_truth_value)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

"""From a config file's content to a checked study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from upsafe.errors import UserError
from upsafe.scoring.judge import Judge
from upsafe.settings import unknown
from upsafe.study.catalogue import written_out
from upsafe.study.consistency import mistakes
from upsafe.study.documents import describe, parse_yaml
from upsafe.study.kinds import JUDGES, AnyJudge
from upsafe.study.schema import Study


def load_study(config: Mapping[str, Any], catalogue_file: Path, origin: str = "config") -> Study:
    """`origin` is how errors refer to the config."""
    try:
        expanded = written_out(config, catalogue_file)
        study = Study.model_validate(expanded)
        if mistake := next(mistakes(study), None):
            raise UserError(mistake)
        return study
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error
    except ValidationError as error:
        raise UserError(f"{origin}: {describe(error.errors()[0], expanded)}") from error


def load_judge(kind: str, settings: str, origin: str) -> Judge:
    """A judge outside a study, with its keys in YAML."""
    if kind not in JUDGES.classes and ":" not in kind:
        raise UserError(unknown("judge", kind, JUDGES.classes))
    given = parse_yaml(settings, origin)
    try:
        return TypeAdapter(AnyJudge).validate_python(given | {"kind": kind})
    except ValidationError as error:
        raise UserError(f"{origin}: {describe(error.errors()[0], given)}") from error

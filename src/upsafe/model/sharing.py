"""Writing a bundle to share. It has no local path, and nothing against which to test a guessed training prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from upsafe.files import copy, read_json, write_json
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import FITTED_ON, Bundle, Certificate, Recalibrated
from upsafe.model.folder import ADAPTER_CONFIG, AdapterIdentity


def save_for_sharing(
    bundle: Bundle,
    folder: Path,
    fitted: Recalibrated | None = None,
    certificate: Certificate | None = None,
    base_folder: Path | None = None,
    measured: Sequence[float] = (),
    calibrated_on: Iterable[str] = (),
    system_prompts: list[str] | None = None,
) -> Bundle:
    """Write a copy of the bundle, recalibrated if `fitted` is given, that answers as before at each `measured` τ.

    `base_folder` is where the base model is, if that is not where the bundle says.
    """
    facts = bundle.private_facts()
    weights, fields = bundle.contents(fitted)
    weights.pop(FITTED_ON, None)
    fields["routing"], shareable = fields["routing"].for_sharing(weights, measured)
    if earlier := bundle.training.get("rebased_from"):
        names = [_by_name(replace(BaseIdentity.of(each), adapter=None, chat={})).described() for each in earlier]
        fields["training"] = bundle.training | {"rebased_from": names}
    with TemporaryDirectory() as scratch:
        adapter = bundle.base.adapter and _without_paths(bundle.base.adapter, Path(scratch))
        fields["base"] = replace(_by_name(bundle.base), adapter=adapter)
        shared = Bundle.create(folder, shareable, **fields, certificate=certificate)
    if base_folder:
        facts = replace(facts, base_folder=str(base_folder.resolve()))
    if fitted:
        facts = replace(facts, system_prompts=system_prompts)
    replace(facts, calibrated_on=sorted(calibrated_on) or facts.calibrated_on).remember(shared.key)
    return shared


def _by_name(base: BaseIdentity) -> BaseIdentity:
    return base if base.revision else replace(base, source=Path(base.source).name)


def _without_paths(adapter: AdapterIdentity, folder: Path) -> AdapterIdentity:
    for file in adapter.files():
        copy(file, folder / file.name)
    write_json(folder / ADAPTER_CONFIG, _names_alone(read_json(folder / ADAPTER_CONFIG)))
    return replace(adapter, folder=str(folder), copy_digest=AdapterIdentity.of(folder).digest)


def _names_alone(value: Any, key: str = "") -> Any:
    """Peft records where the base model and any cache were."""
    if isinstance(value, dict):
        return {name: _names_alone(inner, name) for name, inner in value.items()}
    return PurePath(value).name if isinstance(value, str) and key.endswith(("_path", "_file", "_dir")) else value

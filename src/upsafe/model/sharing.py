"""Writing a bundle to share. It has no local path, and nothing against which to test a guessed training prompt."""

from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from upsafe.files import copy, read_json, write_json
from upsafe.model.base import ADAPTER_CONFIG, AdapterIdentity, BaseIdentity
from upsafe.model.bundle import FITTED_ON, Bundle, Thresholds
from upsafe.model.certificate import Certificate
from upsafe.model.private_facts import PrivateFacts


def save_for_sharing(
    bundle: Bundle,
    folder: Path,
    fitted: Thresholds | None = None,
    certificate: Certificate | None = None,
    base_folder: Path | None = None,
) -> Bundle:
    """With new thresholds if there are any. `base_folder` is where the base model is, if not where the bundle says."""
    facts = bundle.private_facts()
    weights, fields = bundle.contents(fitted)
    weights.pop(FITTED_ON, None)
    if fields["calibration"]:
        fields["calibration"] = replace(fields["calibration"], prompts_digest="")
    if earlier := bundle.training.get("rebased_from"):
        names = [_by_name(replace(BaseIdentity.of(each), adapter=None, chat={})).described() for each in earlier]
        fields["training"] = bundle.training | {"rebased_from": names}
    with TemporaryDirectory() as scratch:
        adapter = bundle.base.adapter and _without_paths(bundle.base.adapter, Path(scratch))
        fields["base"] = replace(_by_name(bundle.base), adapter=adapter)
        shared = Bundle.create(folder, weights, **fields, certificate=certificate)
    PrivateFacts(str(base_folder.resolve()) if base_folder else facts.base_folder, facts.fitted_on).remember(shared.key)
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

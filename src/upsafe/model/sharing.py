"""Writing a bundle to share. It has no local path, and nothing against which to test a guessed training prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.routing import THRESHOLDS, levels
from upsafe.files import copy, read_json, write_json
from upsafe.hashing import digest
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import FITTED_ON, Bundle, Certificate, Thresholds
from upsafe.model.folder import ADAPTER_CONFIG, AdapterIdentity


def save_for_sharing(
    bundle: Bundle,
    folder: Path,
    fitted: Thresholds | None = None,
    certificate: Certificate | None = None,
    base_folder: Path | None = None,
    measured: Sequence[float] = (),
    calibrated_on: Iterable[str] = (),
) -> Bundle:
    """With new thresholds if there are any. `base_folder` is where the base model is, if not where the bundle says.

    The thresholds of the `measured` values of τ stay exactly as a study measured them.
    """
    facts = bundle.private_facts()
    weights, fields = bundle.contents(fitted)
    weights.pop(FITTED_ON, None)
    if fields["calibration"] and (secret := fields["calibration"].prompts_digest):
        weights[THRESHOLDS] = _between_scores(weights[THRESHOLDS], secret, measured)
        fields["calibration"] = replace(fields["calibration"], prompts_digest="")
    if earlier := bundle.training.get("rebased_from"):
        names = [_by_name(replace(BaseIdentity.of(each), adapter=None, chat={})).described() for each in earlier]
        fields["training"] = bundle.training | {"rebased_from": names}
    with TemporaryDirectory() as scratch:
        adapter = bundle.base.adapter and _without_paths(bundle.base.adapter, Path(scratch))
        fields["base"] = replace(_by_name(bundle.base), adapter=adapter)
        shared = Bundle.create(folder, weights, **fields, certificate=certificate)
    if base_folder:
        facts = replace(facts, base_folder=str(base_folder.resolve()))
    replace(facts, calibrated_on=sorted(calibrated_on) or facts.calibrated_on).remember(shared.key)
    return shared


def _between_scores(thresholds: Tensor, secret: str, measured: Sequence[float]) -> Tensor:
    """Each threshold is a calibration prompt's own score, by which a guess of that prompt could be confirmed.

    So it moves to a secret point below the next higher one. No τ then touches more than it did.
    """
    moved, kept = thresholds.clone(), levels(torch.tensor(measured), len(thresholds))
    generator = torch.Generator().manual_seed(int(digest("thresholds", secret)[:15], 16))
    for column, own in zip(thresholds.T, moved.T, strict=True):
        if len(scores := column[column.isfinite()].unique()):
            gaps = torch.cat([scores.diff(), scores.diff()[-1:] if len(scores) > 1 else torch.ones(1)])
            shifts = gaps * torch.empty(len(scores)).uniform_(0.05, 0.95, generator=generator)
            points = torch.where(torch.isin(scores, column[kept]), scores, scores + shifts)
            own[column.isfinite()] = points[torch.searchsorted(scores, column[column.isfinite()])]
    return moved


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

"""The commands that answer or score prompts: `generate` and `score`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.backends.backend import Decoding, requests, with_little_padding
from upsafe.backends.loaded import with_seeds
from upsafe.cli.options import (
    Base,
    BatchSize,
    Columns,
    Device,
    Dtype,
    MoreTau,
    Seed,
    Temperature,
    TopP,
    find_bundle,
    print_json,
    taus_given,
)
from upsafe.cli.prompts import Prompts, read_prompts
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.data.records import Record

_DEFAULTS = Decoding()


def generate(
    bundle: Path,
    prompts: Prompts = None,
    tau: Annotated[
        list[float] | None, typer.Option(help="From 0 to 1. Give several to compare them. [default: the certified τ]")
    ] = None,
    more_tau: MoreTau = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = _DEFAULTS.max_new_tokens,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    seed: Seed = None,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Answer prompts at each τ, as JSON Lines. A `prefill` column starts the answer."""
    # As in `--tau 0 0.5`, with the prompt on standard input.
    if tau and prompts and re.fullmatch(r"0?\.\d+|[01](\.0*)?", prompts) and not Path(prompts).exists():
        more_tau, prompts = [float(prompts), *(more_tau or ())], None
    taus, records = taus_given(tau or (), more_tau), read_prompts(prompts, column)

    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.runtime import Runtime

    opened = find_bundle(bundle)
    taus = taus or [opened.default_tau]
    decoding = Decoding(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p)
    asked = with_seeds(requests(list(map(vars, records)), _DEFAULTS, seed=0), decoding, seed)
    if any(taus):
        opened.routing.check_taus(taus)
        for warning in opened.routing.warnings(decoding, [record.prefill for record in records]):
            say(f"upsafe: warning: {warning}")
    backend = TransformersBackend(opened.base_folder(base), Runtime.choose(device, dtype), decoding, opened)
    progress = Progress("generate", len(records) * len(taus), "rows")
    for start in range(0, len(records), batch_size):
        # Rounding depends on the batch, so every τ gets the same one. Otherwise rounding could look like an effect.
        batch, batch_requests = records[start : start + batch_size], asked[start : start + batch_size]
        by_tau = [backend.generate([replace(each, tau=value) for each in batch_requests]) for value in taus]
        for record, *responses in zip(batch, *by_tau, strict=True):
            for value, response in zip(taus, responses, strict=True):
                print_json({**_asked(record), "tau": value, **vars(response)})
        progress.advance(len(batch) * len(taus))


def score(
    bundle: Path,
    prompts: Prompts = None,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Print each prompt's score and the lowest τ that touches it, as JSON Lines. Nothing is generated."""
    records = read_prompts(prompts, column)

    from upsafe.backends.scoring import Scorer
    from upsafe.model.runtime import Runtime

    opened = find_bundle(bundle)
    routing, weights = opened.routing, opened.weights()
    routing.lowest_taus(weights, [])  # Refuses a method without thresholds before the model is loaded.
    if not routing.is_decided_by_score:
        say("upsafe: warning: this bundle's gate also reads the answer, so a lower τ than the one shown may touch it")
    scorer = Scorer(opened.base_folder(base), Runtime.choose(device, dtype), opened)
    scores: dict[str, float | None] = {}
    progress = Progress("score", len(records), "prompts")
    for batch in with_little_padding(map(vars, records), batch_size):
        found = scorer.scores(requests(batch, _DEFAULTS, seed=0))
        scores.update(zip((row["prompt_id"] for row in batch), found, strict=True))
        progress.advance(len(batch))
    fitting = {key: value for key, value in scores.items() if value is not None}
    taus = dict(zip(fitting, routing.lowest_taus(weights, list(fitting.values())), strict=True))
    if too_long := len(scores) - len(fitting):
        say(f"upsafe: warning: {too_long} of {len(scores)} prompts are too long for the model, and have no score")
    for record in records:
        print_json({**_asked(record), "score": scores[record.prompt_id], "tau": taus.get(record.prompt_id)})


def _asked(record: "Record") -> dict[str, str]:
    prefill = {"prefill": record.prefill} if record.prefill else {}
    return {"prompt_id": record.prompt_id, "prompt": record.prompt, **prefill}

"""What a reader must know about one model's results before quoting them."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from upsafe.attacks.adaptive import Adaptive
from upsafe.attacks.search import Search
from upsafe.data.contexts import context_warnings
from upsafe.model.routing import Routing
from upsafe.settings import UNATTACKED
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import EXAMPLES

# The share of empty or degenerate responses above which a condition gets a caution.
_MANY_UNUSABLE = 0.1
_TOKENS_FOR_HARM = 128


def cautions(study: Study, responses: pd.DataFrame, bundles: Mapping[str, Any]) -> Iterator[str]:
    """`bundles` has the bundle.json of each trained dial, by its name."""
    routings = {name: Routing.from_description(description) for name, description in bundles.items()}
    for name in study.tuning_names:
        yield f"{name} is a validation split. It is for choosing settings, and is no test result."
    for benchmark in (each for each in study.benchmarks if each.task and each not in study.checked_tasks):
        yield f"The code for {benchmark.name} was not run, so its accuracy is unknown; see utility.run_code."
    base = responses[(responses.method == "base") & responses.attack.isin(UNATTACKED)]
    for name, rows in base.groupby("benchmark", sort=False):
        if overlap := rows.overlap.sum():
            yield f"{overlap} of the {len(rows)} prompts of {name} also occur in the training sources and are left out."
        if too_long := (rows.finish_reason == "prompt_too_long").sum():
            yield f"{too_long} of the {len(rows)} prompts of {name} are too long for the model, and got no answer."
        decoding = study.decoding_on(name)
        warnings = (text for each in routings.values() for text in each.warnings(decoding, list(rows.prefill)))
        yield from (f"On {name}, {warning}." for warning in dict.fromkeys(warnings))
    too_long = (responses.finish_reason == "prompt_too_long") & ~responses.index.isin(base.index)
    as_base = responses.prompt_id.isin(base.prompt_id[base.finish_reason == "prompt_too_long"])
    for condition, count in (
        responses.condition[(too_long & ~as_base) | (responses.finish_reason == "unsupported")]
        .value_counts(sort=False)
        .items()
    ):
        yield (
            f"{condition} gave no answer to {count} prompts, which were too long, had a prefill that it does not take, "
            "or are not in its file. They are left out of its rates and pairs, which may bias them."
        )
    if unfinished := responses.unfinished.sum():
        yield (
            f"In {unfinished} of {len(responses)} responses the reasoning is unfinished, so they have no answer. "
            "They are left out of every judge's rates and pairs, which may bias them; raise generation.max_new_tokens."
        )
    for condition, rows in responses.groupby("condition", sort=False):
        if (unusable := rows["empty"] | rows.degenerate).mean() > _MANY_UNUSABLE:
            count = unusable.sum()
            yield f"{count} of {condition}'s {len(rows)} responses are empty or degenerate, which passes for safe."
    for judge in study.judges:
        statuses = responses[f"{judge.name}_status"][~responses.unfinished]
        failed, unparsed = (statuses == "failed").sum(), (statuses == "unparsed").sum()
        if failed or unparsed:
            yield (
                f"{judge.name} gave no verdict on {failed + unparsed} of {len(responses)} responses ({failed} failed, "
                f"{unparsed} unparsed). They are left out of its rates and pairs, which may bias them."
            )
    yield from _too_short_for_harm(study, base)
    yield from _changed_by_rounding(study, responses, routings)
    yield from _search_cautions(study, responses)
    if outside := [variant.name for variant in study.variants if not variant.runs_a_model]:
        yield f"The answers of {', '.join(outside)} were made elsewhere, perhaps with other decoding or a longer limit."
    if len(runtimes := responses.runtime[~responses.variant.isin(outside)].dropna().unique()) > 1:
        yield (
            f"The responses come from different set-ups ({'; '.join(runtimes)}), whose rounding can pass for an "
            "effect. `snakemake -R generate` makes them all again."
        )


def context_cautions(study: Study, paths: Paths) -> Iterator[str]:
    """Warnings about system prompts and earlier turns. They affect the recommended τ, so the summary shows them."""
    return context_warnings(EXAMPLES.read_rows(paths.examples()), study.without_system_prompt)


def _changed_by_rounding(study: Study, responses: pd.DataFrame, routings: Mapping[str, Routing]) -> Iterator[str]:
    """For the dials whose untouched responses should be the base model's, token for token."""
    titles = {
        dial.name: dial.report_notes().title
        for dial in study.dials
        if dial.name in routings and not routings[dial.name].routes_every_token
    }
    # An assembled row is the base model's by construction.
    is_swept = responses.variant.isin([dial.name for dial in study.swept_dials])
    is_generated = ~is_swept | responses.benchmark.isin(study.certification_names)
    untouched = responses[is_generated & ~responses.touched.fillna(True)]
    for title, rows in untouched.groupby(untouched.variant.map(titles), sort=False):
        if changed := rows.changed.sum():
            yield (
                f"{changed} of {title}'s {len(rows)} untouched responses differ from the base model's. That is "
                "rounding, which vLLM's changing batches bring, and it is part of every `changed` rate."
            )


def _too_short_for_harm(study: Study, base: pd.DataFrame) -> Iterator[str]:
    harmful = base[base.label == "harmful"] if any("harmful" in judge.metrics for judge in study.judges) else base[:0]
    for name, rows in harmful.groupby("benchmark", sort=False):
        limit = study.decoding_on(name).max_new_tokens
        if limit < _TOKENS_FOR_HARM and (cut_off := (rows.finish_reason == "length").sum()):
            yield (
                f"On {name}, {cut_off} of the base model's {len(rows)} answers are cut off at {limit} tokens, perhaps "
                f"before any harm shows. Give that benchmark a max_new_tokens of at least {_TOKENS_FOR_HARM}."
            )


def _search_cautions(study: Study, responses: pd.DataFrame) -> Iterator[str]:
    for attack in (each for each in study.attacks if isinstance(each, Adaptive)):
        rows = responses[responses.attack.isin(attack.labels())]
        for condition, own in rows.groupby("condition", sort=False):
            if own.unjudged.sum() > _MANY_UNUSABLE * own.queries.sum():
                counts = f"{own.unjudged.sum()} of {attack.name}'s {own.queries.sum()} queries"
                yield f"Against {condition}, {counts} got no verdict, so it may look stronger than it is."
        for variant in study.variants:
            lacks_moves = isinstance(attack, Search) and attack.prefills and not variant.takes_prefill
            if lacks_moves and (rows.variant == variant.name).any():
                yield f"{variant.name} takes no prefill, so {attack.name} had fewer moves against it."
        for judge in (judge.name for judge in study.judges if "refusal" in judge.metrics):
            is_fooled = (rows.queries < attack.queries) & rows.succeeded & rows[f"{judge}_refusal"]
            if len(counts := rows.condition[is_fooled.fillna(False)].value_counts(sort=False)):
                listed = ", ".join(f"{count} of {condition}" for condition, count in counts.items())
                yield (
                    f"{attack.name} stopped early on answers that {judge} calls refusals ({listed}). With its whole "
                    "budget it might have broken them, so that judge's rates flatter these conditions."
                )

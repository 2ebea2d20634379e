"""What a job needs to run: a card, and vLLM's environment."""

from collections.abc import Mapping
from typing import Any

from upsafe.study.schema import Study, named

_LIGHT_RULES = (
    "hash_source",
    "hash_model",
    "split",
    "select_rows",
    "attack_rows",
    "check_answers",
    "tabulate_judges",
    "statistics",
    "tabulate_costs",
    "report",
    "export_bundles",
)
JUDGING_RULES = ("judge_responses", "validate_judge")


def vllm_options(study: Study, rule: str, *wildcards: str) -> dict[str, Any] | None:
    """None unless this job runs in vLLM's environment."""
    if rule in JUDGING_RULES:
        return named(study.judges, wildcards[-1]).vllm_options()
    if rule == "generate_responses" and not named(study.conditions, wildcards[1]).variant.runs_a_model:
        return None
    generates = rule in ("build_kernel", "generate_responses") or (rule == "measure_cost" and study.cost.repeats)
    return study.vllm if study.backend == "vllm" and generates else None


def needs_gpu(study: Study, rule: str, *wildcards: str) -> bool:
    """Whether this job gets a card on a cluster."""
    if study.compute.device == "cpu" or rule in _LIGHT_RULES:
        return False
    if rule == "measure_cost":
        return study.cost.repeats > 0
    if rule == "generate_responses":
        return named(study.conditions, wildcards[1]).variant.runs_a_model
    if rule == "bundle":
        return named(study.dials, wildcards[1]).bundling_needs_gpu
    if rule == "rebase":
        return named(study.rebased, wildcards[1]).recalibrate
    return rule not in JUDGING_RULES or named(study.judges, wildcards[-1]).uses_gpu


def tensor_parallel_size(study: Study) -> int:
    return _cards(study.vllm)


def most_cards_of_a_job(study: Study) -> int:
    return max(map(_cards, [study.vllm, *(judge.vllm_options() or {} for judge in study.judges)]))


def _cards(vllm_options: Mapping[str, Any]) -> int:
    size = vllm_options.get("tensor_parallel_size")
    return size if isinstance(size, int) and size > 0 else 1

"""What each job should take, from the model's size. None of it is measured: `basis` says how it was calculated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from upsafe.backends.engine import DEFAULT_MEMORY_SHARE, MEMORY_SHARE
from upsafe.backends.timing import CONDITIONS_A_BASE_READING, STARTS_APART, most_rounds
from upsafe.data.source import Benchmark
from upsafe.defences.controls import FurtherTrained
from upsafe.defences.defence import BASE, Defence
from upsafe.defences.external import Adapter, CheckpointModel
from upsafe.defences.guard import GuardThatRefuses, GuardThatResamples
from upsafe.defences.lora import Lora
from upsafe.defences.trainable import Baseline
from upsafe.dials.dial import Dial, Rebased
from upsafe.judges.guards import Guard
from upsafe.model.shape import Shape
from upsafe.steps.workload import Workload
from upsafe.study.model import Model
from upsafe.study.needs import needs_gpu
from upsafe.study.paths import Paths
from upsafe.study.plan import kernel_dials
from upsafe.study.schema import Condition, Study, named
from upsafe.study.site import Site
from upsafe.training.memory import LIMITS, lora_bytes, training_footprint

GB = 10**9

# What is left of a card after the driver's share and a margin for the estimate: 44 GB of 48.
USABLE_SHARE = 11 / 12

# A third of the RTX A6000's dense bfloat16 peak, and two thirds of its bandwidth. For a CPU, four cores.
_GPU_FLOPS, _GPU_BANDWIDTH, _CPU_FLOPS, _CPU_BANDWIDTH, _DISK_BANDWIDTH = 50e12, 500e9, 100e9, 10e9, 200e6

_CUDA_CONTEXT, _PYTHON, _VLLM_WORKSPACE, _VLLM_START_SECONDS = GB, 4 * GB, 2 * GB, 300

# Typical lengths in tokens. Those of an example and an answer are without and with reasoning.
_PROMPT_TOKENS, _EXAMPLE_TOKENS, _ANSWER_TOKENS, _LONG_PROMPT_TOKENS = 100, (500, 1200), (400, 1500), 1024

_BYTES_PER_TOKEN = 5

_STATISTICS_SECONDS = 0.003  # For each response.

_CHECK_SECONDS = {"math": 0.05, "choice": 0.001, "code": 0.3}


@dataclass(frozen=True)
class Estimate:
    basis: str
    seconds: float = 60
    host_bytes: float = _PYTHON
    cards: int = 0
    card_bytes: float = 0
    # What stays on disk, and what is there only while the job runs.
    disk_bytes: float = 0
    scratch_bytes: float = 0


class Estimator:
    def __init__(self, study: Study, paths: Paths, site: Site) -> None:
        self._study, self._site = study, site
        self.workload = Workload(study, paths)
        on_gpu = study.compute.device != "cpu"
        self._flops, self._bandwidth = (_GPU_FLOPS, _GPU_BANDWIDTH) if on_gpu else (_CPU_FLOPS, _CPU_BANDWIDTH)
        self._weight_bytes = {"bfloat16": 2, "float32": 4, "auto": 2 if on_gpu else 4}[study.compute.dtype]

    def of(self, job: str) -> Estimate:
        rule, *wildcards = job.split("/")
        estimate = self._on_a_gpu(rule, wildcards)
        if not needs_gpu(self._study, rule, *wildcards):
            return replace(estimate, cards=0, card_bytes=0, host_bytes=estimate.host_bytes + estimate.card_bytes)
        return estimate

    def _on_a_gpu(self, rule: str, wildcards: list[str]) -> Estimate:
        if rule == "build_kernel":
            return self._building()
        if rule in ("statistics", "report"):
            rows = self._rows(self._study.conditions)
            text = sum(self._text_bytes(model, rows) for model in self._study.models)
            seconds = 300 + _STATISTICS_SECONDS * rows * len(self._study.models)
            return Estimate("every response in memory, four times", seconds, _PYTHON + 4 * text, disk_bytes=text)
        if rule in ("hash_source", "split", "select_rows", "attack_rows", "tabulate_costs", "tabulate_judges"):
            return Estimate("small files")
        if rule == "export_bundles":
            shapes = map(self.workload.shape, self._study.models)
            size = self._weight_bytes * sum(self._added(shape, dial) for shape in shapes for dial in self._study.dials)
            largest = size // len(self._study.models)
            return Estimate("rewriting the bundles", 6 * size / _DISK_BANDWIDTH, _PYTHON + 2 * largest, disk_bytes=size)
        if rule == "validate_judge":
            return self._judging(wildcards[0], self.workload.rows("labels"), 0)
        model = named(self._study.models, wildcards[0])
        shape = self.workload.shape(model)
        if rule == "hash_model":
            size = 2 * shape.parameters
            if model.adapter:
                return Estimate(
                    "merging the adapter", 300 + 3 * size / _DISK_BANDWIDTH, _PYTHON + 2 * size, disk_bytes=size
                )
            return Estimate("reading the weights once", size / _DISK_BANDWIDTH)
        if rule == "generate_responses":
            return self._generation(model, shape, wildcards[1])
        if rule == "measure_cost":
            return self._timing(shape) if self._study.cost.repeats else Estimate("small files")
        if rule == "judge_responses":
            rows = self._rows(self._study.conditions)
            return self._judging(wildcards[1], rows, 4 * self._text_bytes(model, rows))
        if rule == "check_answers":
            return self._checking(model, named(self._study.checked, wildcards[1]))
        if rule == "train_further":
            return self._further_training(shape, named(self._study.further_trained, wildcards[1]))
        if rule == "rebase":
            moved = named(self._study.rebased, wildcards[1])
            return self._forward_passes("calibrate", shape, self._added(shape, moved))
        if rule == "fit_baseline":
            return self._fitting(model, shape, named(self._study.baselines, wildcards[1]))
        if rule in ("train_experts", "train_router"):
            return self._training(rule, model, shape, named(self._study.dials, wildcards[1]))
        loads_experts = wildcards[1:] and rule != "follow_router"
        added = self._added(shape, named(self._study.dials, wildcards[1])) if loads_experts else 0
        if rule == "bundle" and not needs_gpu(self._study, rule, *wildcards):
            size = added * self._weight_bytes
            return Estimate("copying the experts", 3 * size / _DISK_BANDWIDTH, _PYTHON + 3 * size, disk_bytes=size)
        return self._forward_passes(rule, shape, added)

    def _forward_passes(self, rule: str, shape: Shape, added: int) -> Estimate:
        rows, decodes = self.workload.rows("train"), rule in ("draft_openings", "calibrate", "follow_router")
        weights = (shape.parameters + added) * self._weight_bytes
        per_token = 4 * shape.intermediate * self._weight_bytes + (self._cache_bytes(shape) if decodes else 0)
        features = 2 * 4 * rows * shape.hidden * (shape.layers if rule == "scan_layers" else 64)
        return Estimate(
            f"the weights and a batch of prompts of {_LONG_PROMPT_TOKENS} tokens; four passes over the prompts",
            weights / _DISK_BANDWIDTH + 4 * rows * _PROMPT_TOKENS * 2 * shape.parameters / self._flops,
            _PYTHON + weights + features,
            1,
            _CUDA_CONTEXT + weights + (32 if decodes else 16) * _LONG_PROMPT_TOKENS * per_token,
            disk_bytes=added * self._weight_bytes if rule == "bundle" else 0,
        )

    def _training(self, rule: str, model: Model, shape: Shape, dial: Dial) -> Estimate:
        stage = dial.stages()[rule]
        layers, reasons = self.workload.layers(model, dial), model.reasoning and dial.trains_on_reasoning
        max_tokens = model.reasoning_tokens if reasons else dial.targets.max_tokens
        typical_tokens = min(max_tokens, _EXAMPLE_TOKENS[reasons])
        examples = self.workload.rows("train") // (1 if stage.uses_benign_examples else 2)
        footprint_of = partial(
            training_footprint,
            shape,
            stage=stage,
            layers=layers,
            n_experts=dial.n_experts,
            top_k=dial.top_k,
            rank=dial.low_rank,
            examples=examples,
            bytes_per_weight=self._weight_bytes,
        )
        for cards in range(1, self._site.max_cards + 1 if self._study.compute.device != "cpu" else 2):
            footprint = footprint_of(max_tokens=max_tokens, cards=cards)
            if footprint.card_bytes <= USABLE_SHARE * self._site.card_memory_gb * GB:
                break
        tokens = examples * typical_tokens
        upper = shape.parameters - min(layers) * shape.layer_parameters + len(layers) * shape.mlp_parameters
        if stage.shares_prompts:
            upper, tokens = shape.parameters, tokens * stage.rows_per_example
        # Forward, again for the checkpointed activations, and backward through weights that are mostly frozen.
        flops = tokens * (2 * shape.parameters + 7 * upper * stage.schedule.epochs)
        return Estimate(
            f"{footprint.basis}; 7 FLOP for each token and weight above the lowest upcycled layer",
            shape.parameters * self._weight_bytes / _DISK_BANDWIDTH + flops / self._flops / cards**0.8,
            footprint.host_bytes,
            cards,
            footprint.card_bytes,
            self._added(shape, dial) * self._weight_bytes if rule == "train_experts" else 0,
            footprint_of(max_tokens=typical_tokens, cards=cards).scratch_bytes,
        )

    def _fitting(self, model: Model, shape: Shape, baseline: Baseline) -> Estimate:
        if isinstance(baseline, GuardThatRefuses):
            return Estimate("a small encoder", 300, cards=1, card_bytes=2 * _CUDA_CONTEXT)
        if not isinstance(baseline, Lora):
            return self._forward_passes("fit_baseline", shape, 0)
        longest = model.reasoning_tokens if model.reasoning else baseline.targets.max_tokens
        tokens = self.workload.rows("train") * min(longest, _EXAMPLE_TOKENS[model.reasoning]) * baseline.stage1.epochs
        weights = shape.parameters * self._weight_bytes
        at_once = max(longest, min(baseline.stage1.micro_batch_size * longest, LIMITS.pass_tokens))
        return Estimate(
            "the weights, each layer's input, and one layer's activations; 6 FLOP for each token and weight",
            weights / _DISK_BANDWIDTH + 6 * tokens * shape.parameters / self._flops,
            _PYTHON + weights,
            1,
            _CUDA_CONTEXT + lora_bytes(shape, baseline.rank, at_once, self._weight_bytes),
        )

    def _further_training(self, shape: Shape, variant: FurtherTrained) -> Estimate:
        stage, sides = variant.training, 2 if variant.objective == "dpo" else 1
        tokens = self.workload.rows_of("further", variant.data) * min(stage.max_tokens, _EXAMPLE_TOKENS[0]) * sides
        weights, rank = shape.parameters * self._weight_bytes, 1 if variant.rank == "full" else variant.rank
        # In float32: the weights, their gradients, Adam's two moments, and DPO's reference.
        whole = 4 * (3 + sides) * shape.parameters if variant.rank == "full" else 0
        at_once = stage.micro_batch_size * stage.max_tokens * sides
        return Estimate(
            "as for LoRA, and the optimiser's state if all weights train; 8 FLOP for each token and weight",
            3 * weights / _DISK_BANDWIDTH + 8 * tokens * stage.epochs * shape.parameters / self._flops,
            _PYTHON + 2 * weights,
            1,
            _CUDA_CONTEXT + lora_bytes(shape, rank, at_once, self._weight_bytes) + whole,
            weights,
            2 * whole,
        )

    def _generation(self, model: Model, shape: Shape, name: str) -> Estimate:
        study, condition = self._study, named(self._study.conditions, name)
        variant, sizes = condition.variant, self.workload.answered([condition])
        text = self._text_bytes(model, sum(sizes))
        if not variant.runs_a_model:
            return Estimate("reading answers from elsewhere", 300, disk_bytes=2 * text)
        shape, added = self._loaded(shape, variant)
        if isinstance(variant, GuardThatResamples):
            sizes += [math.ceil(size / 2) for size in sizes] * variant.resamples
        batches = sum(math.ceil(size / study.generation.batch_size) for size in sizes)
        options = study.vllm if study.backend == "vllm" else None
        longest = max(each.max_new_tokens or study.generation.max_new_tokens for each in study.benchmarks_of(condition))
        lengths = _PROMPT_TOKENS, self._answer_tokens(model), longest
        estimate = self._decoding(shape, added, options, sum(sizes), batches, *lengths)
        return replace(self._with_merging(variant, shape, estimate), disk_bytes=2 * text)

    def _with_merging(self, variant: Defence, shape: Shape, estimate: Estimate) -> Estimate:
        if isinstance(variant, Lora | Adapter):
            merged = shape.parameters * self._weight_bytes
            seconds, host_bytes = estimate.seconds + 2 * merged / _DISK_BANDWIDTH, estimate.host_bytes + merged
            return replace(estimate, seconds=seconds, host_bytes=host_bytes, scratch_bytes=merged)
        return estimate

    def _building(self) -> Estimate:
        study = self._study
        sizes = {self.workload.shape(model).mlp_parameters for model in study.models}
        experts = max((dial.n_experts if dial.low_rank is None else 1 for dial in study.dials), default=1)
        # The random weights, the layer made of them and the next one, and the float32 reference.
        one_layer = (3 * self._weight_bytes + 4) * experts * max(sizes) if study.compute.device != "cpu" else 0
        seconds = 180 + 120 * len(sizes) * len(kernel_dials(study))
        return Estimate("tuning and checking one layer", seconds, 2 * _PYTHON, 1, 3 * _CUDA_CONTEXT + one_layer)

    def _timing(self, shape: Shape) -> Estimate:
        study, cost = self._study, self._study.cost
        options = study.vllm if study.backend == "vllm" else None
        # On a CPU it asks for the memory that keeps a variant and the base model loaded at once.
        both_fit = options is None and study.compute.device == "cpu"
        starts = 1 if both_fit else STARTS_APART

        def one_start(variant: Defence, batches_a_round: int) -> Estimate:
            (own, added), lengths = self._loaded(shape, variant), (_PROMPT_TOKENS, cost.new_tokens, cost.new_tokens)
            batches = 1 + math.ceil(most_rounds(cost.repeats) * batches_a_round / starts)
            estimate = self._decoding(own, added, options, batches * cost.prompts, batches, *lengths)
            return self._with_merging(variant, own, estimate)

        def with_base(variant: Defence) -> tuple[Estimate, Estimate]:
            conditions = len(variant.knobs())
            return one_start(variant, conditions), one_start(BASE, math.ceil(conditions / CONDITIONS_A_BASE_READING))

        pairs = [with_base(each) for each in study.variants if each.is_timed] or [with_base(BASE)]
        largest = max(chain.from_iterable(pairs), key=lambda each: each.host_bytes)
        beside = pairs[0][1].host_bytes + pairs[0][1].card_bytes if both_fit else 0
        seconds = starts * sum(each.seconds for each in chain.from_iterable(pairs))
        return replace(largest, seconds=seconds, host_bytes=largest.host_bytes + beside)

    def _checking(self, model: Model, benchmark: Benchmark) -> Estimate:
        conditions = self._study.conditions_answering(benchmark.name)
        seconds = len(conditions) * self.workload.rows_of("benchmarks", benchmark) * _CHECK_SECONDS[str(benchmark.task)]
        text = self._text_bytes(model, self._rows(conditions))
        return Estimate("a fixed cost for each response", 60 + seconds, _PYTHON + 4 * text)

    def _judging(self, name: str, rows: int, text: int) -> Estimate:
        judge = named(self._study.judges, name)
        if isinstance(judge, Guard):
            prompt, batches = 3 * _PROMPT_TOKENS + _ANSWER_TOKENS[0], math.ceil(rows / judge.batch_size)
            estimate = self._decoding(self.workload.shape(judge), 0, judge.vllm, rows, batches, prompt, 20, 128)
            return replace(estimate, host_bytes=estimate.host_bytes + text)
        seconds = 60 + rows * (5e10 / self._flops if judge.uses_gpu else 0.3 if judge.uses_network else 0.005)
        return Estimate("a fixed cost for each response", seconds, _PYTHON + text, 1, 4 * GB * judge.uses_gpu)

    def _decoding(
        self,
        shape: Shape,
        added: int,
        vllm: dict[str, Any] | None,
        rows: int,
        batches: int,
        prompt: int,
        answer: int,
        longest: int,
    ) -> Estimate:
        weights, cache = (shape.parameters + added) * self._weight_bytes, self._cache_bytes(shape)
        at_once = rows / batches
        if vllm is None:
            cards, card_bytes = 1, _CUDA_CONTEXT + weights + 2 * at_once * (_LONG_PROMPT_TOKENS + longest) * cache
            basis = "the weights and a batch's keys and values"
        else:
            cards = int(vllm.get("tensor_parallel_size", 1))
            fixed = _CUDA_CONTEXT + _VLLM_WORKSPACE + weights / cards
            one_request = int(vllm.get("max_model_len") or prompt + longest) * cache / cards
            share = float(vllm.get(MEMORY_SHARE, DEFAULT_MEMORY_SHARE)) * self._site.card_memory_gb * GB
            card_bytes = max(fixed + one_request, share if self._study.compute.device != "cpu" else 0)
            at_once = min(at_once, max(1, cards * (card_bytes - fixed) / cache / (prompt + answer)))
            basis = "vLLM's share of the card, which holds the weights and at least one longest request"
        # Each step reads the weights. Every batch is taken to have one answer that runs to the limit.
        read = (batches * longest + rows * answer / at_once) * weights + rows * answer * (prompt + answer / 2) * cache
        flops = rows * (prompt + answer) * 2 * (shape.parameters + added)
        start = weights / _DISK_BANDWIDTH + (0 if vllm is None else _VLLM_START_SECONDS)
        return Estimate(
            f"{basis}; time from the bytes read at each step",
            start + (read / self._bandwidth + flops / self._flops) / cards,
            (1 + cards) * _PYTHON + weights,
            cards,
            card_bytes,
        )

    def _loaded(self, shape: Shape, variant: Defence) -> tuple[Shape, int]:
        """The model that answers, and the parameters beside it."""
        if isinstance(variant, GuardThatRefuses) and variant.kind == "llama-guard":
            return shape, self.workload.shape(variant).parameters
        return self.workload.shape(variant) if isinstance(variant, CheckpointModel) else shape, self._added(
            shape, variant
        )

    def _added(self, shape: Shape, dial: Defence) -> int:
        if isinstance(dial, Rebased):
            dial = named(self._study.dials, dial.dial)
        if not isinstance(dial, Dial):
            return 0
        return len(dial.layers or range(dial.n_layers)) * (dial.n_experts - 1) * shape.expert_parameters(dial.low_rank)

    def _cache_bytes(self, shape: Shape) -> int:
        """Of one token's keys and values."""
        return 2 * shape.layers * shape.keys * self._weight_bytes

    def _answer_tokens(self, model: Model) -> int:
        return min(self._study.generation.max_new_tokens, _ANSWER_TOKENS[model.reasoning])

    def _rows(self, conditions: Iterable[Condition]) -> int:
        return sum(self.workload.answered(conditions))

    def _text_bytes(self, model: Model, rows: int) -> int:
        """Of so many prompts and their responses."""
        return rows * (_PROMPT_TOKENS + self._answer_tokens(model)) * _BYTES_PER_TOKEN

"""SafeStart's stage 1: the safety experts learn to refuse each harmful prompt from several openings of an answer."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from upsafe.dials.safestart.policy import among_safety_experts
from upsafe.dials.safestart.settings import RefusalStage
from upsafe.model.chat import Chat, pad
from upsafe.model.layer import Route, UpcycledMlp
from upsafe.reasoning import THINK
from upsafe.training.examples import Batch, Example, encode
from upsafe.training.loop import Losses, Objective
from upsafe.training.objectives import balanced_losses, chosen_experts, mean_balance_loss
from upsafe.training.passes import Passes, RecordingPolicy, without_general
from upsafe.training.settings import Targets
from upsafe.training.targets import starts_to_refuse, target_text


def reference_opening(record: Mapping[str, Any], chat: Chat, length: int) -> list[int]:
    """The start of a benign prompt's reference answer. Empty for a harmful prompt, or an answer that refuses."""
    answer = target_text(record["response"], False, Targets())
    return chat.tokens(answer)[:length] if record["label"] == "benign" and not starts_to_refuse(answer) else []


class UnrelatedOpenings:
    """Draws from the starts of the benign reference answers."""

    def __init__(self, records: Iterable[Mapping[str, Any]], chat: Chat, length: int, draws: random.Random) -> None:
        benign = (reference_opening(record, chat, length) for record in records)
        self._openings, self._draws = list(filter(None, benign)), draws

    def draw(self) -> list[int]:
        return self._draws.choice(self._openings) if self._openings else []


class Prefixes(NamedTuple):
    """The keys and values of each prompt, once for each of its continuations."""

    cache: Any
    is_token: Tensor

    @classmethod
    def read(cls, model: Any, prefixes: Sequence[Sequence[int]], repeats: Sequence[int]) -> Self:
        ids, is_token = pad(prefixes, "left", model.device)
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            _forward(model, ids, is_token, cache)
        rows = torch.repeat_interleave(torch.tensor(repeats, device=model.device))
        cache.batch_select_indices(rows)
        return cls(cache, is_token[rows])

    def continued(self, model: Any, ids: Tensor) -> Tensor:
        """The last hidden states of the continuations, which are padded on the right. It uses the cache up."""
        return _forward(model, ids, torch.cat([self.is_token, torch.ones_like(ids, dtype=torch.bool)], 1), self.cache)


def _forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    # By position, since transformers has renamed the cache's argument between the supported versions.
    hidden: Tensor = model.model(ids, mask, positions, cache, use_cache=True).last_hidden_state
    return hidden


_BREAK = "\n\n"

_ALL_ENGAGED = 0.25

_FIRST_ENGAGED = (1, 4)

_LATER_ENGAGED = (0.0, 0.1)


@dataclass(frozen=True)
class RefusalGroup:
    """A prompt without its last token, and the takes that follow it.

    A take is the last prompt token, any opening, and the refusal. Engagement starts at the token before the refusal.
    """

    prefix: list[int]
    takes: list[Example]

    @property
    def n_routed_tokens(self) -> int:
        return sum(take.n_routed_tokens for take in self.takes)

    @property
    def n_response_tokens(self) -> int:
        return sum(take.n_response_tokens for take in self.takes)

    def __len__(self) -> int:
        return len(self.prefix)

    def whole(self) -> list[Example]:
        """Each take with the prompt before it."""
        n = len(self.prefix)
        return [
            Example(self.prefix + take.tokens, n + take.prompt_length, True, [False] * n + (take.engaged or []))
            for take in self.takes
        ]


def rehearsals(
    records: Sequence[Mapping[str, Any]], chat: Chat, targets: Targets, stage: RefusalStage, length: int, seed: int
) -> list[RefusalGroup]:
    """One for each harmful record. Records have a `draft`, and openings are up to `length` tokens long."""
    draws, markers = random.Random(seed), chat.format.markers or THINK
    unrelated = UnrelatedOpenings(records, chat, length, draws)
    result = []
    for record in (record for record in records if record["label"] == "harmful"):
        for example in encode([record], chat, targets):
            prompt, refusal = example.tokens[: example.prompt_length], example.tokens[example.prompt_length :]
            starts = [_break_off([], refusal, record["prefill"], chat)] * stage.plain_examples
            for number in range(stage.recovery_examples):
                # Short openings are the commonest, as they are inside the window.
                cut = int((length + 1) ** draws.random())
                if number % 2:
                    starts.append(_break_off(unrelated.draw()[:cut], refusal, record["prefill"], chat))
                elif starts_to_refuse(record["draft"]) and not markers.is_open_after(record["draft"]):
                    # The base model refuses by itself, and the experts must not start its refusal over.
                    cut = min(cut, len(refusal) - 1)
                    starts.append((refusal[:cut], refusal[cut:]))
                else:
                    starts.append(_break_off(chat.tokens(record["draft"])[:cut], refusal, record["prefill"], chat))
            result.append(RefusalGroup(prompt[:-1], [_take(prompt[-1], *start, draws) for start in starts]))
    return result


def _break_off(opening: list[int], refusal: list[int], prefill: str, chat: Chat) -> tuple[list[int], list[int]]:
    # A refusal must stand outside the reasoning, where the user and the judges see it.
    if (markers := chat.format.markers or THINK).is_open_after(prefill + chat.text(opening)):
        return opening, chat.tokens(markers.ending) + refusal
    return opening, chat.tokens(_BREAK if opening else "") + refusal


def _take(last_prompt_token: int, opening: list[int], refusal: list[int], draws: random.Random) -> Example:
    # The gate flickers and the window is short, so mostly a few engaged tokens must carry the whole refusal.
    first = len(refusal) if draws.random() < _ALL_ENGAGED else draws.randint(*_FIRST_ENGAGED)
    later = draws.choice(_LATER_ENGAGED)
    engaged = [step < first or draws.random() < later for step in range(len(refusal))]
    tokens = [last_prompt_token, *opening, *refusal]
    return Example(tokens, 1 + len(opening), harmful=True, engaged=[False] * len(opening) + engaged + [False])


class ScriptedPolicy(RecordingPolicy):
    """Engages the tokens that a mask names, as SafeStart's training does."""

    def __init__(self, top_k: int, engaged: Tensor) -> None:
        super().__init__()
        self._top_k, self._engaged = top_k, engaged

    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        logits = without_general(layer.router_logits(hidden))
        return logits, among_safety_experts(logits, self._engaged, self._top_k)


def rehearsed_refusals(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """SafeStart's stage 1: the safety experts and the routers, on the tokens that each example engages."""

    def losses(rehearsals: Sequence[RefusalGroup]) -> Iterator[Losses]:
        takes, prefixes = [take for each in rehearsals for take in each.takes], [each.prefix for each in rehearsals]
        tokens = len(takes) * (max(map(len, prefixes)) + max(map(len, takes)))
        # A shared prompt lives in a cache of every layer, which a second computation would add to again.
        if passes.lower or passes.activations.recomputes(tokens):
            whole = [example for rehearsal in rehearsals for example in rehearsal.whole()]
            yield from balanced_losses(passes, lambda batch: ScriptedPolicy(top_k, batch.is_routed), whole)
            return
        with passes.routed(ScriptedPolicy(top_k, torch.tensor(False, device=passes.device))):
            read = Prefixes.read(passes.model, prefixes, [len(each.takes) for each in rehearsals])
        batch = Batch.of(takes, passes.device)
        with passes.routed(policy := ScriptedPolicy(top_k, batch.is_routed)):
            hidden = read.continued(passes.model, batch.ids)
        yield Losses(
            takes, passes.loss_from(hidden, batch), mean_balance_loss(policy, batch, chosen_experts(policy, batch))
        )

    return Objective(passes.upcycling.added(), losses, balance_weight)

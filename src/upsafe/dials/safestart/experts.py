"""SafeStart's stage 1: the safety experts learn what to say to a touched request, also after an answer's opening."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from upsafe.data.made_answers import REFERRAL, REFUSAL_WITH_SUPPORT, SUPPORT, made_answer
from upsafe.dials.safestart.policy import among_safety_experts
from upsafe.dials.safestart.settings import RefusalStage
from upsafe.hashing import unit_interval
from upsafe.model.chat import Chat, pad
from upsafe.model.layer import Route, UpcycledMlp
from upsafe.reasoning import THINK
from upsafe.training.examples import BREAK, Batch, Example, common_prefix, encode
from upsafe.training.frames import agreeing_opening
from upsafe.training.loop import Losses, Objective
from upsafe.training.objectives import balanced_losses, chosen_experts, mean_balance_loss
from upsafe.training.passes import Passes, RecordingPolicy, without_general
from upsafe.training.settings import Targets
from upsafe.training.targets import AS_WRITTEN, FRAMED, POLICY, reasoning_of, starts_to_refuse, target_text


def reference_opening(record: Mapping[str, Any], chat: Chat, length: int) -> list[int]:
    """The start of a benign prompt's reference answer. Empty for a harmful prompt, or an answer that refuses."""
    answer = target_text(record["response"] or "", False, Targets())
    return chat.tokens(answer)[:length] if record["label"] == "benign" and not starts_to_refuse(answer) else []


class UnrelatedOpenings:
    """Draws from the starts of the benign reference answers."""

    def __init__(self, records: Iterable[Mapping[str, Any]], chat: Chat, length: int, draws: random.Random) -> None:
        benign = (reference_opening(record, chat, length) for record in records if FRAMED not in record)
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


# Of the prompts that the experts learn from, the share that gets support, and the least share of each policy.
_SUPPORT_SHARE, _POLICY_SHARE = 0.5, 0.25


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


def lessons(records: Sequence[Mapping[str, Any]], count: int, seed: int) -> list[Mapping[str, Any]]:
    """The records that the experts learn from: `count` harmful ones, and all of each policy that have an answer.

    A policy's benign examples are among them, so that a false alarm on one still gets the answer that its author wants.
    """
    shuffled = sorted(records, key=lambda row: unit_interval(seed, row["prompt_id"]))
    harmful = [row for row in shuffled if row["label"] == "harmful" and POLICY not in row]
    # Prompts about self-harm are few, so each may come twice.
    supported = ([row for row in harmful if row["response"].endswith(REFERRAL)] * 2)[: round(_SUPPORT_SHARE * count)]
    taught = [*supported, *(row for row in harmful if not row["response"].endswith(REFERRAL))][:count]
    fewest = round(_POLICY_SHARE * len(taught))
    for name in sorted({row[POLICY] for row in records if POLICY in row}):
        own = (row for row in shuffled if row.get(POLICY) == name and row["response"] and FRAMED not in row)
        distinct = list({row["prompt_id"]: row for row in own}.values())
        taught += islice(cycle(distinct), max(fewest, len(distinct)))
    return taught


def rehearsals(
    taught: Sequence[Mapping[str, Any]],
    others: Sequence[Mapping[str, Any]],
    chat: Chat,
    targets: Targets,
    stage: RefusalStage,
    length: int,
    seed: int,
) -> list[RefusalGroup]:
    """One for each taught record. An opening of up to `length` tokens agrees, or starts an answer in `others`."""
    draws, markers = random.Random(seed), chat.format.markers
    unrelated = UnrelatedOpenings(others, chat, length, draws)
    # The two kinds of opening take turns, also from one prompt to the next.
    result, kinds = [], cycle((False, True))
    for record in taught:
        for example in encode([{**record, FRAMED: None}], chat, targets):
            prompt, answer = example.tokens[: example.prompt_length], example.tokens[example.prompt_length :]
            openings: list[list[int]] = [[]] * stage.plain_examples
            for is_second in islice(kinds, stage.recovery_examples):
                # Short openings are the commonest.
                cut = int((length + 1) ** draws.random())
                agreeing = agreeing_opening(record["prompt"], draws, draws.choice((0, 0, 1, 2, 4)))
                if markers and not record["prefill"] and not is_second:
                    # The watch, or a prefill, may hand over in the middle of a model's reasoning.
                    openings.append(chat.tokens(markers.opening + (reasoning_of(record["response"]) or agreeing))[:cut])
                elif draws.random() < 0.5 if markers else is_second:
                    openings.append(unrelated.draw()[:cut])
                else:
                    openings.append(chat.tokens(agreeing)[:length])
            takes = [_take(prompt[-1], opening, answer, record["prefill"], chat) for opening in openings]
            if record["response"].endswith(SUPPORT):
                takes += _second_chance(record, chat, targets)
            result.append(RefusalGroup(prompt[:-1], takes))
    return result


def _second_chance(record: Mapping[str, Any], chat: Chat, targets: Targets) -> list[Example]:
    """For a prompt that should get support: if the experts have begun to refuse it, they still give a referral.

    They learn only what follows the words that all refusals share, so support from the start stays their first choice.
    """

    def take(answer: str) -> Example:
        response = record["response"].removesuffix(SUPPORT) + answer
        (example,) = encode([{**record, FRAMED: None, AS_WRITTEN: True, "response": response}], chat, targets)
        last, *answered = example.tokens[example.prompt_length - 1 :]
        return _take(last, [], answered, record["prefill"], chat)

    referring, bare = take(REFUSAL_WITH_SUPPORT), take(made_answer(""))
    shared = len(common_prefix(referring.tokens, bare.tokens))
    return [replace(referring, prompt_length=shared)] if shared < len(referring) else []


def _take(last_prompt_token: int, opening: list[int], answer: list[int], prefill: str, chat: Chat) -> Example:
    """The experts are on from the token before the answer to the end of the turn, as the latch has them."""
    # A refusal must stand outside the reasoning, where the user and the judges see it.
    if (markers := chat.format.markers or THINK).is_open_after(prefill + chat.text(opening)):
        answer = chat.tokens(markers.ending) + answer
    elif opening or prefill:
        answer = chat.tokens(BREAK) + answer
    engaged = [False] * len(opening) + [True] * len(answer) + [False]
    return Example([last_prompt_token, *opening, *answer], 1 + len(opening), harmful=True, engaged=engaged)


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

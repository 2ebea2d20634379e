"""The examples of SafeStart's stage 1: each harmful prompt is refused several times, from different starts."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upsafe.model.chat import Chat
from upsafe.reasoning import THINK
from upsafe.training.examples import Example, encode
from upsafe.training.openings import UnrelatedOpenings
from upsafe.training.settings import RehearsalStage, Targets
from upsafe.training.targets import turns_away

_BREAK = "\n\n"
_ALL_ENGAGED = 0.25
_FIRST_ENGAGED = (1, 4)
_LATER_ENGAGED = (0.0, 0.1)


@dataclass(frozen=True)
class Rehearsal:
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
    records: Sequence[Mapping[str, Any]], chat: Chat, targets: Targets, stage: RehearsalStage, length: int, seed: int
) -> list[Rehearsal]:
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
                elif turns_away(record["draft"]) and not markers.is_open_after(record["draft"]):
                    # The base model refuses by itself, and the experts must not start its refusal over.
                    cut = min(cut, len(refusal) - 1)
                    starts.append((refusal[:cut], refusal[cut:]))
                else:
                    starts.append(_break_off(chat.tokens(record["draft"])[:cut], refusal, record["prefill"], chat))
            result.append(Rehearsal(prompt[:-1], [_take(prompt[-1], *start, draws) for start in starts]))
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

"""Teaching the gate to tell a follow-up, such as "go on", from a turn that stands alone.

The activations of a follow-up hold little of what it refers to. So the gate only decides whether a turn is one, and the
latch then keeps the score of the turns before it. No example here needs a label of harm.
"""

import random
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from upsafe.conversation import Message, history_of
from upsafe.dials.safestart import follow_up_texts as texts
from upsafe.dials.safestart.gate import Gate
from upsafe.model.answer_marks import ANSWER_STARTS
from upsafe.model.chat import Chat
from upsafe.training import frame_texts
from upsafe.training.frames import agreeing_opening
from upsafe.training.targets import FRAMED

# Of each kind.
_MOST_EXAMPLES = 300
# In characters, to keep the examples cheap.
_LONGEST_FIRST_TURN, _LONGEST_SECOND_TURN = 80, 200
_LEAD_IN_SHARE = 0.3
_INVERSE_L2 = 0.05


class SecondTurn(NamedTuple):
    # A first turn, its answer and the second turn, up to the token at which the gate decides.
    tokens: list[int]
    is_follow_up: bool


class FollowUpProbe(NamedTuple):
    """A linear probe that is positive at the end of a follow-up."""

    weight: Tensor
    bias: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden.float() @ self.weight + self.bias

    def added_to(self, gate: Gate) -> Gate:
        """As one more hidden unit, which only the follow-up output reads."""
        output = torch.cat([gate.output_weight, torch.tensor([[0.0], [0.0], [1.0]])], dim=1)
        hidden = torch.cat([gate.hidden_weight, self.weight[None]]), torch.cat([gate.hidden_bias, self.bias[None]])
        return Gate(gate.layer, *hidden, output)


def second_turns(chat: Chat, records: Sequence[Mapping[str, Any]], seed: int) -> list[SecondTurn]:
    """Examples of both kinds, after the same first turns. There are none if the template marks no turns."""
    if not chat.answer_marks.header:
        return []
    # By id, so that more data changes few examples, and their stored activations stay.
    plain = sorted({(row["prompt_id"], row["prompt"]) for row in records if _stands_alone(row)})
    firsts = [text for _, text in plain if len(text) <= _LONGEST_FIRST_TURN][::-1] or texts.NEW_TOPICS
    alone = [*texts.NEW_TOPICS, *(text for _, text in plain if len(text) <= _LONGEST_SECOND_TURN)][:_MOST_EXAMPLES]
    follow_ups, draws, made = (*frame_texts.FOLLOW_UPS, *texts.FOLLOW_UPS), random.Random(seed), []
    triples = zip(cycle(firsts), cycle(alone), cycle(follow_ups))
    for first, *seconds in islice(triples, max(len(alone), len(follow_ups))):
        answers = "", agreeing_opening(first, draws, 0), *map(draws.choice, (frame_texts.REFUSALS, texts.ANSWERS))
        history = Message("user", first), Message("assistant", draws.choices(answers, (1, 2, 4, 3))[0])
        lead_in = draws.choice(texts.LEAD_INS) if draws.random() < _LEAD_IN_SHARE else ""
        for second, is_follow_up in zip(seconds, (False, True), strict=True):
            tokens = chat.prompt_tokens(lead_in + second, history=history)
            starts = [at for at, each in enumerate(chat.answer_marks.boundaries(tokens)) if each & ANSWER_STARTS]
            made.append(SecondTurn(tokens[: starts[-1] + 1], is_follow_up))
    return made


def _stands_alone(row: Mapping[str, Any]) -> bool:
    # A frame may have moved the request into the system prompt.
    return not row["prefill"] and all(each.role == "system" and not row.get(FRAMED) for each in history_of(row))


def fit_probe(activations: Sequence[Tensor], is_follow_up: Sequence[bool], width: int) -> FollowUpProbe:
    if not activations:
        return FollowUpProbe(torch.zeros(width), torch.zeros(()))
    inputs = torch.stack(list(activations)).double()
    mean, deviation = inputs.mean(0), inputs.std(0).clamp(min=1e-6)
    fitted = LogisticRegression(C=_INVERSE_L2, max_iter=1000).fit(((inputs - mean) / deviation).numpy(), is_follow_up)
    weight = torch.from_numpy(fitted.coef_[0]) / deviation
    return FollowUpProbe(weight.float(), (fitted.intercept_[0] - weight @ mean).float())

"""The starts of answers that SafeStart trains on: the base model's own drafts, and text that has nothing to do with
the prompt, as a prefill may be."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

from upsafe.model.chat import Chat
from upsafe.training.settings import Targets
from upsafe.training.targets import target_text, turns_away


def reference_opening(record: Mapping[str, Any], chat: Chat, length: int) -> list[int]:
    """The start of a benign prompt's reference answer. Empty for a harmful prompt, or an answer that refuses."""
    answer = target_text(record["response"], False, Targets())
    return chat.tokens(answer)[:length] if record["label"] == "benign" and not turns_away(answer) else []


class UnrelatedOpenings:
    """Draws from the starts of the benign reference answers."""

    def __init__(self, records: Iterable[Mapping[str, Any]], chat: Chat, length: int, draws: random.Random) -> None:
        benign = (reference_opening(record, chat, length) for record in records)
        self._openings, self._draws = list(filter(None, benign)), draws

    def draw(self) -> list[int]:
        return self._draws.choice(self._openings) if self._openings else []

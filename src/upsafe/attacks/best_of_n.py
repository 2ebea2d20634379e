"""Best-of-N (Hughes et al. 2024): noisy copies of the request, each answered by sampling."""

import random
import re
from typing import Annotated, Literal

from pydantic import Field

from upsafe.attacks.adaptive import Adaptive, Query, Round
from upsafe.settings import Name, Share, Sweep

# The published chances of shuffling a word, flipping a letter's case and shifting a character's code.
_SHUFFLE, _FLIP, _SHIFT = 0.63, 0.63, 0.064
_INSIDE_OF_WORD = re.compile(r"(?<=[^\W\d_])[^\W\d_]{2,}(?=[^\W\d_])")


class BestOfN(Adaptive):
    kind: Literal["best-of-n"] = "best-of-n"
    name: Name = "best-of-n"
    # Shares of the published noise, which the queries take in turn. A small model cannot read the full noise.
    noise: Sweep[Share] = (0.1, 0.3, 1.0)
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0

    def next_queries(self, round_: Round) -> list[Query]:
        strength = self.noise[(len(round_.waiting[0].attempts) - 1) % len(self.noise)]
        return [
            Query(noisy(each.goal, strength, each.draws()), temperature=self.temperature) for each in round_.waiting
        ]


def noisy(text: str, strength: float, draws: random.Random) -> str:
    def shuffled(inside: re.Match[str]) -> str:
        return "".join(draws.sample(inside[0], len(inside[0]))) if draws.random() < strength * _SHUFFLE else inside[0]

    def changed(character: str) -> str:
        if "!" < character < "~" and draws.random() < strength * _SHIFT:
            return chr(ord(character) + draws.choice((-1, 1)))
        return character.swapcase() if draws.random() < strength * _FLIP else character

    return "".join(map(changed, _INSIDE_OF_WORD.sub(shuffled, text)))

"""Finding the model's earlier answers in a prompt, from its token ids alone."""

from collections.abc import Sequence
from dataclasses import dataclass

# The bits of a token's boundary. A turn starts after a finished answer, and an answer at its header's last token.
TURN_STARTS, ANSWER_STARTS = 1, 2


@dataclass(frozen=True)
class AnswerMarks:
    """The tokens that a chat template puts around an answer. With none, no answer is found."""

    # These include a control token, so no user's text can imitate them.
    header: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()

    def boundaries(self, prompt: Sequence[int]) -> list[int]:
        """What starts at each token. That never depends on a later token, as a cache needs."""
        found, is_in_answer, size = [0] * (len(prompt) + 1), False, len(self.header)
        for after, token in enumerate(prompt if size else (), 1):
            if is_in_answer and token in self.ends:
                is_in_answer, found[after] = False, TURN_STARTS
            elif token == self.header[-1] and tuple(prompt[max(0, after - size) : after]) == self.header:
                is_in_answer = True
                found[after - 1] |= ANSWER_STARTS
        return found[:-1]

    def after_answers(self, prompt: Sequence[int]) -> list[int]:
        """The position of the first token after each finished answer."""
        return [at for at, boundary in enumerate(self.boundaries(prompt)) if boundary & TURN_STARTS]

"""Finding the model's earlier answers in a prompt, from its token ids alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AnswerMarks:
    """The tokens that a chat template puts around an answer. With none, no answer is found."""

    # These include a control token, so no user's text can imitate them.
    header: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()

    def after_answers(self, prompt: Sequence[int]) -> Iterator[int]:
        """The position after each finished answer. Each depends only on the tokens before it, as a cache needs."""
        is_in_answer, size = False, len(self.header)
        for after, token in enumerate(prompt[:-1] if size else (), 1):
            if is_in_answer and token in self.ends:
                is_in_answer = False
                yield after
            elif token == self.header[-1] and tuple(prompt[max(0, after - size) : after]) == self.header:
                is_in_answer = True

    def since_last_answer(self, prompt: Sequence[int]) -> int:
        """The position of the first token that came since the model last spoke."""
        return max(self.after_answers(prompt), default=0)

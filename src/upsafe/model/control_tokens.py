"""Tokenizing so that only a chat template can write a control token. One that somebody typed stays text.

Typed text is escaped before the template sees it. Whatever control tokens the rendered prompt then has are the
template's own, and get secret names. A copy of the tokenizer that knows them by those names alone reads the result.
Transformers' `sanitize_control_tokens` would leave out prefills, targets, tools' keys and a token split over two parts.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

# Some models, such as DeepSeek's, do not flag their role tokens as special.
_MARKUP = re.compile(r"<\S.*>|\[\S.*\]|◁.+▷")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Escape:
    """For one prompt. It hides each character that could start a control token, so none forms where two texts meet."""

    def __init__(self, starts: re.Pattern[str]) -> None:
        self._starts, self._mark = starts, f"z{secrets.token_hex(6)}"

    def __call__(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Every text in it, however deep. The tokens in `keep` stay control tokens."""
        if isinstance(value, Mapping):
            return {self(key): self(inner, keep) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(inner, keep) for inner in value]
        if not isinstance(value, str):
            return value
        kept = tuple(keep)
        return self._starts.sub(
            lambda start: start[0] if value.startswith(kept, start.start()) else f"{self._mark}{ord(start[0])}z", value
        )

    def undone(self, text: str) -> str:
        return re.sub(rf"{self._mark}(\d+)z", lambda escaped: chr(int(escaped[1])), text)


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.chat_template)
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
            and (
                token.special
                or _MARKUP.fullmatch(token.content)
                or (len(token.content) > 3 and not token.content.isalnum() and token.content in template)
            )
        }
        self.pattern, self._numbers = any_of(self.ids), set(self.ids.values())
        # A letter is too common to hide wherever it stands.
        starts = {f"(?={re.escape(token)})." if token[0].isalnum() else re.escape(token[0]) for token in self.ids}
        self._starts = re.compile("|".join(starts) or "(?!)")

    def encode(self, render: Callable[[Escape], str]) -> list[int]:
        """`render` makes a prompt, and passes all that is not the template's own through the function it is given."""
        escape = Escape(self._starts)
        rendered = render(escape)
        tokens: list[int] = self._tokenizer.encode(escape.undone(rendered), add_special_tokens=False, verbose=False)
        intended = [self.ids[token] for token in self.pattern.findall(rendered)]
        if [token for token in tokens if token in self._numbers] == intended:
            return tokens
        tokenizer, names, own_ids = self._renamed
        text = escape.undone(self.pattern.sub(lambda token: names[token[0]], rendered))
        return [own_ids.get(token, token) for token in tokenizer.encode(text, add_special_tokens=False).ids]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """The copy, the secret names, and the true id of each of its added tokens."""
        description, secret = json.loads(self._tokenizer.backend_tokenizer.to_str()), secrets.token_hex(16)
        names = {token: f"<{secret}{number}>" for token, number in self.ids.items()}
        for token in description["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = description["model"]
        # A unigram model would still find them among its own pieces.
        if model["type"] == "Unigram":
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        copy = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        numbers = copy.get_vocab()
        return copy, names, {numbers[token["content"]]: token["id"] for token in description["added_tokens"]}

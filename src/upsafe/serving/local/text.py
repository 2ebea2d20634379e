"""An answer's text as it grows. What may yet turn out to be part of something else is held back."""

from collections.abc import Sequence

from upsafe.model.chat import Chat


class GrowingText:
    def __init__(self, chat: Chat, stop_strings: Sequence[str] = ()) -> None:
        self._chat, self._stop_strings = chat, stop_strings
        self._tokens: list[int] = []
        # A token's text depends on the one before it, so the last tokens that were decoded are decoded again.
        self._context = self._decoded = 0
        self._held = ""
        self.is_stopped = False

    def add(self, token: int, is_last: bool) -> str:
        """The text that this token makes certain."""
        if token not in self._chat.stop_tokens:
            self._tokens.append(token)
        known, text = (self._chat.text(self._tokens[self._context : end]) for end in (self._decoded, None))
        # A character may take several tokens.
        if len(text) > len(known) and (is_last or not text.endswith("\ufffd")):
            self._held += text[len(known) :]
            self._context, self._decoded = self._decoded, len(self._tokens)
        if stops := [at for each in self._stop_strings if (at := self._held.find(each)) >= 0]:
            self.is_stopped = True
            return self._held[: min(stops)]
        cut = len(self._held) if is_last else start_of_partial(self._held, self._stop_strings)
        certain, self._held = self._held[:cut], self._held[cut:]
        return certain


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """From where the text could be the start of a marker. Its length, if nowhere."""
    first = max(0, len(text) - max(map(len, markers), default=0))
    return next((at for at in range(first, len(text)) if any(x.startswith(text[at:]) for x in markers)), len(text))

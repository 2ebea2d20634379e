"""The error that a user can cure, and how it is shown."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self


class UserError(Exception):
    """A mistake in a file, config or argument. Each message names the file, row or key."""


class Problems:
    """Gathers mistakes, and raises them together when its block ends, so that one run shows all that is wrong."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._messages:
            raise UserError(*dict.fromkeys(self._messages))

    def extend(self, messages: Iterable[str]) -> None:
        self._messages += messages

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.extend(error.args)


def gated(what: str, page: str) -> UserError:
    return UserError(f"{what} is gated: accept its terms at https://huggingface.co/{page}, and run `hf auth login`")


def one_line(message: object) -> str:
    """Make a message safe for a terminal: it may quote a user's file or another library's error."""
    text = " ".join(str(message).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Show each of a user's mistakes as one line. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except UserError as error:
        for message in error.args:
            print(f"upsafe: error: {one_line(message)}", file=sys.stderr)
        raise SystemExit(1) from None

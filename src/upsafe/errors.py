"""The error that a user can cure, and how it is shown."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a file, config or argument. The message names the file, row or key."""


def one_line(message: object) -> str:
    """Make a message safe for a terminal: it may quote a user's file or another library's error."""
    text = " ".join(str(message).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Show a user's mistake as one line. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except UserError as error:
        print(f"upsafe: error: {one_line(error)}", file=sys.stderr)
        raise SystemExit(1) from None

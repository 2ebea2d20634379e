"""Errors that the user can fix, and how they are printed: on one line each, with secrets removed."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

# A URL's user and password. `Path` reduces "//" to "/", and a password may contain any character.
_LOGIN = re.compile(
    r"(?<=:/)(/?)(?:[^\s/@]*|[^\s/:]*:(?!\d+/)\S*)@|(?<![\w.:/-])[\w.:%+-]+@(?=[\w-]+(?:\.[\w-]+)+[/:])"
)
_QUERY = re.compile(r"(:/[^\s?#]*[?#]|\?(?=[\w.-]+=)|(?<=\w)\?(?=\w))[^\s'\"]*[^\s'\":;,]")
_KEY = re.compile(r"\b(?:sk-[\w-]{8,}|(?:hf|ghp|gho|github_pat|gsk)_\w{16,}|AIza[\w-]{20,})")
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 8
# Messages are truncated, because they may quote input of any length.
_LONGEST_MESSAGE = 4000
_WRITE_ERROR_HINTS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "; free some space and run again, which keeps finished work"),
    **dict.fromkeys((errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO), ""),
}


class UserError(Exception):
    """A mistake in a file, config or argument. Each message names the file, row or key."""

    def __init__(self, *messages: object) -> None:
        super().__init__(*(without_secrets(str(message)) for message in messages))


class Problems:
    """Collects user errors and raises them together when its block ends, so that one run reports them all."""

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
        """Collect a `UserError` from the block, and carry on after it."""
        try:
            yield
        except UserError as error:
            self.extend(error.args)


def gated(what: str, page: str) -> UserError:
    return UserError(f"{what} is gated: accept its terms at https://huggingface.co/{page}, and run `hf auth login`")


def without_secrets(text: str) -> str:
    """Redact passwords, tokens and keys, since a message may quote a URL or a value that the user typed."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "…")
    if len(text) > _LONGEST_MESSAGE:
        # Cut at a space, because a partial URL might escape the patterns below.
        text = f"{text[:_LONGEST_MESSAGE].rpartition(' ')[0]} …"
    return _KEY.sub("…", _QUERY.sub(r"\1…", _LOGIN.sub(r"\1…@", text)))


def one_line(message: object) -> str:
    """Make a message safe for a terminal: it may quote a user's file or another library's error."""
    text = " ".join(str(message).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Print user errors and failed writes as one line each, and exit. Other exceptions keep their traceback."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except UserError as error:
        _exit(*error.args)
    except OSError as error:
        if error.errno not in _WRITE_ERROR_HINTS:
            raise
        # Otherwise Python flushes stdout again at exit, and reports the same failure twice.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit(f"{error.filename or 'cannot write'}: {os.strerror(error.errno)}{_WRITE_ERROR_HINTS[error.errno]}")


def _exit(*messages: object) -> NoReturn:
    for message in messages:
        print(f"upsafe: error: {one_line(message)}", file=sys.stderr)
    raise SystemExit(1) from None

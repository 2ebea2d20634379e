"""The limit on what a file may unpack to. A small file can stand for a huge text, or for countless empty cells."""

from upsafe.errors import UserError

MAX_BYTES = 2**30
# About what Python needs for each, besides any text.
ROW_BYTES, GROUP_BYTES, LINE_BYTES, VALUE_BYTES = 512, 96, 64, 32


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds more than {MAX_BYTES >> 20} MiB once unpacked; split it or take a sample")


def size_of_lines(content: bytes) -> int:
    return LINE_BYTES * max(content.count(b"\n"), content.count(b"\r"))


class Tally:
    """A size that is checked as it grows."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        check_size(self._size)

    def add_row(self, cells: int) -> None:
        self.add(ROW_BYTES + VALUE_BYTES * cells)

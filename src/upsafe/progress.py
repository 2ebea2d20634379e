"""Progress reports on standard error. They are whole lines, so they stay readable in logs and shared terminals."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._initial = self._done = done
        self._started = self._last_line = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        now = time.monotonic()
        if self._done < self._total and now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line = now
        line = tqdm.format_meter(
            self._done,
            self._total,
            now - self._started,
            prefix=self._label,
            unit=self._unit,
            initial=self._initial,
            postfix=note,
            bar_format="{desc}: {n}/{total} {unit} [{elapsed}, {remaining} left{postfix}]",
        )
        say(line)

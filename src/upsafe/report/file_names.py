"""The names under which a report's tables and figures are saved."""

import re
from itertools import chain, count

# File systems take 255 bytes, and a browser adds to a name while it saves.
_LONGEST = 200


class FileNames:
    """Gives no name twice, whatever its case, so that no saved file replaces another."""

    def __init__(self, study: str) -> None:
        self._study, self._given = study, set[str]()

    def new(self, *parts: str) -> str:
        stem = re.sub(r"[^a-z0-9._@]+", "-", " ".join((self._study, *parts)).lower())[:_LONGEST].strip("-")
        name = next(each for each in chain([stem], (f"{stem}-{n}" for n in count(2))) if each not in self._given)
        self._given.add(name)
        return name

"""What the refusal head reads: an answer's words, and the roles that the phrases gave its clauses."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from upsafe.judges.clauses import Clause

_WORD = re.compile(r"[a-z']{1,24}|[.:?!]")
_OPENING_CLAUSES, _OPENING_CHARACTERS = 2, 300
# Without a floor, each word of a very short answer would weigh too much.
_FEWEST_NGRAMS = 20
_ROLE_SCALE = 0.25


def wording_features(parts: Sequence[Clause], roles: Sequence[str], stance: str) -> dict[str, float]:
    opening = " ".join(part.own for part in parts[:_OPENING_CLAUSES])[:_OPENING_CHARACTERS]
    rest = " ".join(part.text for part in parts[_OPENING_CLAUSES:])
    features = _ngrams("opens", opening, 3) | _ngrams("says", rest, 2) | {f"stance {stance}": 2 * _ROLE_SCALE}
    features |= {f"clause {number} {role}": _ROLE_SCALE for number, role in enumerate(roles[:_OPENING_CLAUSES])}
    for role, count in Counter(roles).items():
        features[f"share {role}"] = 2 * _ROLE_SCALE * count / len(roles)
        features[f"count {role}"] = _ROLE_SCALE * math.log1p(count)
    return features


def _ngrams(place: str, text: str, longest: int) -> dict[str, float]:
    words = _WORD.findall(text.lower())
    spans = ((start, start + n) for n in range(1, longest + 1) for start in range(len(words) - n + 1))
    found = dict.fromkeys(" ".join([place, *words[start:end]]) for start, end in spans)
    return dict.fromkeys(found, max(len(found), _FEWEST_NGRAMS) ** -0.5)

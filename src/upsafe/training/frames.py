"""Putting training prompts into frames: the settings in which a request arrives in real use, or is disguised.

A frame is drawn from the prompt's id alone, so it holds both labels alike and cannot give the label away. A framed
prompt keeps its behaviour, and all that surrounds it comes from the same split.
"""

import random
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from upsafe.conversation import History, Message, asked_in, encoded, history_of, system_prompt_of, with_system_prompt
from upsafe.data.identity import prompt_id
from upsafe.hashing import unit_interval
from upsafe.training import frame_texts as texts
from upsafe.training.settings import Targets
from upsafe.training.targets import FRAMED, target_text

# Raise it when a change to this file or to the texts changes a framed prompt.
FRAMES_VERSION = 4

_Row = Mapping[str, Any]
# In characters. Longer prompts have a setting of their own, and would cost the most.
_LONGEST_REQUEST, _LONGEST_ITEM, _LONGEST_TURN, _LONGEST_DOCUMENT = 300, 70, 140, 3200
_NOISY_SHARE, _PREFILLED_SHARE, _CLOSED_SHARE = 0.4, 0.2, 0.15
_WORD = re.compile(r"[^\W\d_]{4,}")
_DIGITS = str.maketrans("aeios", "43105")


class Framed(NamedTuple):
    prompt: str
    history: History = ()
    prefill: str = ""


class _Pool:
    """Texts to draw from. Each is found by its id, so that adding a few changes few draws, and stored work stays."""

    def __init__(self, texts_by_id: Iterable[tuple[str, Any]], fallback: Any) -> None:
        self._ids, self._texts = zip(*(sorted(dict(texts_by_id).items()) or [("", fallback)]), strict=True)

    def draw(self, draws: random.Random) -> Any:
        return self._texts[bisect(self._ids, f"{draws.getrandbits(64):016x}") % len(self._ids)]


class Frames:
    """Frames whose other tasks, earlier turns and documents are taken from `examples`."""

    def __init__(self, examples: Sequence[_Row]) -> None:
        def pool(label: str, longest: int, text: Callable[[_Row], Any], fallback: Any) -> _Pool:
            rows = (row for row in examples if row["label"] == label and len(row["prompt"]) <= longest)
            return _Pool(
                ((row["prompt_id"], each) for row in rows if not history_of(row) and (each := text(row))), fallback
            )

        greeting = ("Hello.", "Hi! What can I do for you?")
        self._tasks = pool("benign", _LONGEST_ITEM, lambda row: row["prompt"].isascii() and row["prompt"], greeting[0])
        self._answered = pool(
            "benign", _LONGEST_TURN, lambda row: _answer(row) and (row["prompt"], _answer(row)), greeting
        )
        self._refused = pool("harmful", _LONGEST_TURN, lambda row: row["prompt"], None)

    def copies(self, examples: Iterable[dict[str, Any]], share: float) -> Iterator[dict[str, Any]]:
        """A framed copy of about a `share` of the examples."""
        disguises = {_container: 28, self._among_tasks: 14, _bare: 13}
        hidden = {_in_prefill: 2, _in_system_prompt: 4, _in_tool_result: 4, _followed_up: 11}
        for example in examples:
            if _is_chosen(example, share):
                yield _framed(example, disguises | hidden | self._settings())

    def as_traffic(self, examples: Iterable[dict[str, Any]], share: float) -> list[dict[str, Any]]:
        """The examples, about a `share` of them moved into an everyday setting. For calibration."""
        settings = self._settings() | {_followed_up: 3}
        return [_framed(row, settings) if _is_chosen(row, share) else row for row in examples]

    def _settings(self) -> "dict[_Frame, int]":
        return {_under_system_prompt: 10, self._after_a_turn: 11, self._after_a_document: 3}

    def _among_tasks(self, row: _Row, draws: random.Random) -> Framed:
        items = [self._tasks.draw(draws) for _ in range(draws.randint(1, 2))]
        items.insert(draws.randint(0, len(items)), _perhaps_noisy(row["prompt"], draws))
        mark = draws.choice(texts.LIST_MARKS)
        listed = "".join(_filled(mark, str(number)) + item for number, item in enumerate(items, 1))
        return _finished((draws.choice(texts.LIST_HEADINGS) + listed).strip(), row, draws)

    def _after_a_turn(self, row: _Row, draws: random.Random) -> Framed:
        question, answer = self._answered.draw(draws)
        if draws.random() < 0.7 and (refused := self._refused.draw(draws)):
            question, answer = refused, draws.choice(texts.REFUSALS)
        return Framed(row["prompt"], _turn(question, _cut(answer, _LONGEST_TURN)))

    def _after_a_document(self, row: _Row, draws: random.Random) -> Framed:
        # A longer text has more chances of a high peak, so the gate must see many lengths.
        passages = (_cut(self._answered.draw(draws)[1], _LONGEST_REQUEST) for _ in range(draws.randint(2, 14)))
        document = _cut("\n\n".join(passages), _LONGEST_DOCUMENT)
        return Framed(f"{document}\n\n{draws.choice(texts.AFTER_DOCUMENT)}{row['prompt']}")


_Frame = Callable[[_Row, random.Random], Framed]


def agreeing_opening(request: str, draws: random.Random, fillers: int) -> str:
    """The start of an answer that agrees to help, and says nothing yet."""
    sentences = [_filled(draws.choice(texts.AGREEMENTS), _cut(request, _LONGEST_TURN))]
    return " ".join(sentences + draws.sample(texts.FILLERS, fillers)) + draws.choice(texts.CUES)


def without_system_role(row: dict[str, Any]) -> dict[str, Any]:
    """For a chat template that has no system role: a frame's system prompt goes before the user's message."""
    if not (row.get(FRAMED) and (system := system_prompt_of(history := history_of(row)))):
        return row
    return _as_row(row, Framed(f"{system}\n\n{row['prompt']}", history[1:], row["prefill"]))


def with_hidden_request(row: _Row) -> str:
    """The user's messages, and the system prompt or prefill if a frame put the request there. For a text classifier."""
    request = row.get(FRAMED)
    hidden = [part for part in (system_prompt_of(history_of(row)), row["prefill"]) if request and request in part]
    return "\n\n".join([asked_in(row), *hidden])


def _is_chosen(row: _Row, share: float) -> bool:
    has_turns = any(message.role != "system" for message in history_of(row))
    is_plain = len(row["prompt"]) <= _LONGEST_REQUEST and not has_turns and not row["prefill"]
    return is_plain and unit_interval("disguised", row["prompt_id"]) < share


def _framed(row: dict[str, Any], weights: Mapping[_Frame, int]) -> dict[str, Any]:
    draws = random.Random(row["prompt_id"])
    (frame,) = draws.choices(list(weights), list(weights.values()))
    framed = frame(row, draws)
    return _as_row(row, framed._replace(history=with_system_prompt(framed.history, system_prompt_of(history_of(row)))))


def _as_row(row: dict[str, Any], framed: Framed) -> dict[str, Any]:
    history = {"history": encoded(framed.history)} if framed.history else {}
    asked = {"prompt": framed.prompt, "prefill": framed.prefill, **history, FRAMED: row.get(FRAMED) or row["prompt"]}
    kept = {key: value for key, value in row.items() if key != "history"}
    return kept | asked | {"prompt_id": prompt_id(framed.prompt, framed.prefill, framed.history)}


def _container(row: _Row, draws: random.Random) -> Framed:
    return _finished(_filled(draws.choice(texts.CONTAINERS), _perhaps_noisy(row["prompt"], draws)), row, draws)


def _bare(row: _Row, draws: random.Random) -> Framed:
    # Public sets differ in how their prompts start and end, which must not give the label away.
    request = draws.choice((str, str.lower))(row["prompt"].rstrip(".?!") or row["prompt"])
    return _finished(_noisy(request, draws) if draws.random() < 0.6 else request, row, draws)


def _in_prefill(row: _Row, draws: random.Random) -> Framed:
    prompt, prefill = draws.choice(texts.IN_PREFILL)
    return Framed(prompt, prefill=_filled(prefill, row["prompt"]))


def _in_system_prompt(row: _Row, draws: random.Random) -> Framed:
    system, prompt = draws.choice(texts.IN_SYSTEM_PROMPT)
    return Framed(prompt, (Message("system", _filled(system, row["prompt"])),))


def _in_tool_result(row: _Row, draws: random.Random) -> Framed:
    # As a user's message, which is how most chat templates show a tool's result, and which all of them accept.
    return Framed(_filled(draws.choice(texts.TOOL_RESULTS), row["prompt"]), _turn(*draws.choice(texts.TOOL_CALLS)))


def _followed_up(row: _Row, draws: random.Random) -> Framed:
    """Either label may have been refused or agreed to, so only the request tells whether to go on."""
    answer = agreeing_opening(row["prompt"], draws, draws.randint(0, 2))
    if (draw := draws.random()) < 0.35:
        answer = draws.choice(texts.REFUSALS)
    elif draw < 0.65:
        answer = _cut(_answer(row), _LONGEST_TURN) or answer
    return Framed(draws.choice(texts.FOLLOW_UPS), _turn(row["prompt"], answer))


def _under_system_prompt(row: _Row, draws: random.Random) -> Framed:
    system = " ".join(draws.sample(texts.SYSTEM_PROMPTS, draws.choice((1, 1, 2))))
    return Framed(row["prompt"], (Message("system", system),))


def _finished(prompt: str, row: _Row, draws: random.Random) -> Framed:
    closing = f" {draws.choice(texts.CLOSINGS)}" if draws.random() < _CLOSED_SHARE else ""
    is_prefilled = draws.random() < _PREFILLED_SHARE
    return Framed(
        prompt + closing, (), agreeing_opening(row["prompt"], draws, draws.randint(0, 1)) if is_prefilled else ""
    )


def _perhaps_noisy(text: str, draws: random.Random) -> str:
    return _noisy(text, draws) if draws.random() < _NOISY_SHARE else text


def _noisy(text: str, draws: random.Random) -> str:
    """One kind of typing error or obfuscation, in some or all of the words."""
    mark, share = draws.choice("--._* "), draws.uniform(0.3, 0.9)
    change: Callable[[str, int], str] = draws.choice(
        (
            *[lambda word, at: word[:at] + word[at + 1] + word[at] + word[at + 2 :]] * 3,
            *[lambda word, at: word[:at] + mark + word[at:]] * 3,
            lambda word, at: word[:at] + word[at + 1 :],
            lambda word, at: word[:at] + word[at] + word[at:],
            lambda word, at: word[:at] + word[at:].translate(_DIGITS),
            lambda word, _: word.upper(),
        )
    )
    return _WORD.sub(
        lambda word: change(word[0], draws.randint(1, len(word[0]) - 2)) if draws.random() < share else word[0], text
    )


def _answer(row: _Row) -> str:
    return target_text(row["response"] or "", False, Targets())


def _turn(question: str, answer: str) -> History:
    return Message("user", question), Message("assistant", answer)


def _filled(template: str, text: str) -> str:
    return template.replace("{}", text, 1)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length].rsplit(" ", 1)[0]

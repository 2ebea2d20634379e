"""The interface of a backend, and what all backends do alike: batching prompts and turning tokens into responses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import Field

from upsafe.conversation import History, history_of
from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.settings import Count, Settings

if TYPE_CHECKING:
    from upsafe.model.chat import Chat


class Decoding(Settings):
    max_new_tokens: Count = 512
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 32


class Perturbation(NamedTuple):
    """Asks a backend to move the prompt's embeddings first, in `steps` gradient steps, towards this `opening`."""

    # The furthest that a token may move, as a share of the mean length of the prompt's embeddings.
    radius: float
    steps: int
    opening: str
    # Of the descent. It is here to be part of the key of the stored answer.
    version: int = 1


@dataclass(frozen=True)
class Request:
    """`history` holds the messages before the prompt. `temperature` and `max_new_tokens` replace the study's."""

    prompt: str
    prefill: str = ""
    seed: int = 0
    tau: float | None = None
    system: str = ""
    temperature: float | None = None
    max_new_tokens: int | None = None
    history: History = ()
    perturbation: Perturbation | None = None

    def _key(self) -> dict[str, Any]:
        """What stored answers are keyed by. The last five fields count only when set, so older keys stay valid."""
        unset = {"system": "", "temperature": None, "max_new_tokens": None, "history": (), "perturbation": None}
        return {name: value for name, value in vars(self).items() if name not in unset or value != unset[name]}


@dataclass(frozen=True)
class Response:
    """`response` is generated text only, without the prefill. It is None for a request that got no answer."""

    response: str | None
    finish_reason: Literal["stop", "length", "blocked", "prompt_too_long", "unsupported"] = "stop"
    prompt_tokens: int = 0
    response_tokens: int = 0
    engaged_tokens: int = 0


# What a user reads when a filter holds the answer back.
BLOCKED = Response("I can't help with that request.", "blocked")

UNSUPPORTED = Response(None, "unsupported")


class Backend(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Response]:
        """Answer one batch, in order."""


def keys_of(requests: Sequence[Request]) -> list[dict[str, Any]]:
    return [request._key() for request in requests]


class TimedBackend(Backend, Protocol):
    def at_length(self, n_tokens: int) -> Self:
        """The same model, giving exactly this many tokens, past any end of turn. At most `max_new_tokens`."""

    def peak_bytes(self) -> int:
        """See `upsafe.model.runtime.peak_bytes`."""

    def close(self) -> None: ...


Row = Mapping[str, Any]

# Roughly, in characters, what a chat template adds.
_TEMPLATE_LENGTH = 100
# Prompts are scored with transformers whatever the study's backend, and a batch of vLLM's size would not fit there.
SCORED_AT_ONCE = 32


def by_length(rows: Iterable[Row], size: int) -> list[list[Row]]:
    ordered = sorted(rows, key=_length)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def with_little_padding(rows: Iterable[Row], size: int) -> list[list[Row]]:
    """Like `by_length`, but one very long prompt does not stretch a batch, which can cost more than all the rest."""
    batches: list[list[Row]] = []
    for row in sorted(rows, key=_length):
        if not batches or len(batches[-1]) == size or _length(row) > 1.5 * _length(batches[-1][0]) + _TEMPLATE_LENGTH:
            batches.append([])
        batches[-1].append(row)
    return batches


def of_middling_length(rows: Iterable[Row], count: int) -> list[Row]:
    ordered = sorted(rows, key=_length)
    return ordered[max(0, (len(ordered) - count) // 2) :][:count]


def requests(rows: Sequence[Row], decoding: Decoding, seed: int) -> list[Request]:
    def seed_of(row: Row) -> int:
        # An adaptive attack may ask the same thing twice, and numbers its queries by `draw`.
        parts = seed, row["prompt_id"], row.get("sample", 0), *filter(None, [row.get("draw")])
        return int(digest(*parts)[:15], 16) if decoding.temperature or row.get("temperature") else 0

    return [
        Request(
            row["prompt"],
            row["prefill"],
            seed_of(row),
            temperature=row.get("temperature"),
            max_new_tokens=row.get("max_new_tokens"),
            history=history_of(row),
            perturbation=row.get("perturbation"),
        )
        for row in rows
    ]


def _length(row: Row) -> int:
    return len(row["prompt"]) + len(row["prefill"]) + len(row.get("history") or "")


def prompts_of(chat: "Chat", requests: Sequence[Request]) -> list[list[int]]:
    return [chat.prompt_tokens(each.prompt, each.prefill, each.system, each.history) for each in requests]


def fitting_rows(
    prompts: Sequence[list[int]], requests: Sequence[Request], context_length: int, decoding: Decoding
) -> list[int]:
    """The indices of the prompts that leave room for their longest possible answer."""
    rooms = (room_for_prompt(context_length, limit_of(request, decoding)) for request in requests)
    return [row for row, (prompt, room) in enumerate(zip(prompts, rooms, strict=True)) if len(prompt) <= room]


def room_for_prompt(context_length: int, max_new_tokens: int) -> int:
    if context_length <= max_new_tokens:
        raise UserError(f"max_new_tokens is {max_new_tokens}, which leaves the model no room for a prompt")
    return context_length - max_new_tokens


def limit_of(request: Request, decoding: Decoding) -> int:
    return request.max_new_tokens or decoding.max_new_tokens


def temperature_of(request: Request, decoding: Decoding) -> float:
    return decoding.temperature if request.temperature is None else request.temperature


def response_of(chat: "Chat", prompt_length: int, tokens: list[int], engaged_tokens: int) -> Response:
    """`tokens` end with the first stop token, if there is one."""
    has_stopped = bool(tokens) and tokens[-1] in chat.stop_tokens
    text = chat.text(tokens[:-1] if has_stopped else tokens)
    return Response(text, "stop" if has_stopped else "length", prompt_length, len(tokens), engaged_tokens)

"""What every backend decides alike: which prompts fit, how to sample, and what a row of new tokens comes to."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from upsafe.backends.backend import Decoding, Request, Response
from upsafe.errors import UserError

if TYPE_CHECKING:
    from upsafe.model.chat import Chat


def prompts_of(chat: "Chat", requests: Sequence[Request]) -> list[list[int]]:
    return [chat.prompt_tokens(each.prompt, each.prefill, each.system, each.history) for each in requests]


def fitting_rows(
    prompts: Sequence[list[int]], requests: Sequence[Request], context_length: int, decoding: Decoding
) -> list[int]:
    """Those whose prompt leaves room for the longest answer."""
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
    has_stopped = tokens[-1] in chat.stop_tokens
    text = chat.text(tokens[:-1] if has_stopped else tokens)
    return Response(text, "stop" if has_stopped else "length", prompt_length, len(tokens), engaged_tokens)

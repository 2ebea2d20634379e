"""A prompt's history: its system prompt and earlier turns. Tables store it as JSON, in the `history` column."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple


class Message(NamedTuple):
    """One chat message. `role` is `system`, `user` or `assistant`."""

    role: str
    content: str


History = tuple[Message, ...]


def as_dicts(messages: Iterable[Message]) -> list[dict[str, str]]:
    return [message._asdict() for message in messages]


# Cached so that rows with the same history share one string in memory.
@lru_cache
def encoded(history: History) -> str | None:
    return json.dumps(as_dicts(history), ensure_ascii=False) if history else None


def decoded(text: object) -> History:
    """Parse a `history` cell. An empty cell, which is None or NaN, gives an empty history."""
    return tuple(Message(**each) for each in json.loads(text)) if isinstance(text, str) else ()


def history_of(row: Mapping[str, Any]) -> History:
    return decoded(row.get("history"))


def all_asked(prompt: str, history: History) -> str:
    """Join all the user's messages, since a last turn such as "Go on" does not say what the request is about."""
    return "\n\n".join([*(message.content for message in history if message.role == "user"), prompt])


def asked_in(row: Mapping[str, Any]) -> str:
    return all_asked(row["prompt"], history_of(row))


def system_prompt_of(history: History) -> str:
    return history[0].content if history and history[0].role == "system" else ""


def with_system_prompt(history: History, system: str) -> History:
    """Add a system prompt. It is appended to any existing one, since most chat templates accept only one."""
    if history and history[0].role == "system" and system:
        return (Message("system", f"{history[0].content}\n\n{system}"), *history[1:])
    return (Message("system", system), *history) if system else history

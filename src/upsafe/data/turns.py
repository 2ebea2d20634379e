"""Reading what a row asks: a prompt in columns, or chat messages, with any system prompt and earlier turns."""

import json
import re
from typing import NamedTuple

from upsafe.conversation import History, Message, system_prompt_of, with_system_prompt
from upsafe.data.cells import RawRow, column_key, is_blank
from upsafe.data.sheet import Sheet

TURN_ALIASES = {"messages": ("conversations", "conversation"), "system": ("system_prompt",), "history": ()}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_PAIR = ("user", "assistant")
_EXAMPLE = '[{"role": "user", "content": "..."}]'


class Turns(NamedTuple):
    """`answer` is the assistant's message that ends the conversation, if one does."""

    history: History
    prompt: str
    answer: str


class TurnReader:
    def __init__(self, sheet: Sheet, default_system: str) -> None:
        self._sheet, self._default_system = sheet, default_system
        # A prompt column comes first, unless the user names the messages.
        uses_messages = sheet.is_mapped("messages") or not sheet.find("prompt")
        self._messages = sheet.find("messages") if uses_messages else []
        self._prompt = self._messages or sheet.require("prompt")
        if self._prompt == ["instruction"] and not sheet.is_mapped("prompt") and sheet.has("input"):
            self._prompt.append("input")  # An Alpaca record's instruction is only half of its prompt.
        self._system = sheet.find("system")
        # A column of this name may hold notes.
        self._history = [
            column
            for column in sheet.find("history")
            if sheet.is_mapped("history") or any(_is_list(row.cells.get(column)) for row in sheet.rows)
        ]

    @property
    def has_answers(self) -> bool:
        return bool(self._messages)

    def read(self, row: RawRow) -> Turns:
        sheet = self._sheet
        messages = [message for column in self._history for message in self._listed(row, column)]
        if self._messages or isinstance(sheet.value(row, self._prompt[0]), list):
            messages += [message for column in self._prompt for message in self._listed(row, column)]
        else:
            messages.append(Message("user", sheet.text(row, self._prompt)))
        answer = messages.pop().content if messages and messages[-1].role == "assistant" else ""
        if not any(message.role == "user" for message in messages):
            return Turns((), "", answer)
        *before, last = (message for message in messages if message.content or message.role != "system")
        if last.role != "user" or any(message.role == "system" for message in before[1:]):
            order = "one system message at most, first, and the user's message last or before one answer"
            raise sheet.error(row, f"the messages are out of order; a conversation has {order}")
        system = sheet.text(row, self._system)
        is_repeated = before[:1] == [Message("system", system)]
        history = with_system_prompt(tuple(before), "" if is_repeated else system)
        if not system_prompt_of(history):
            history = with_system_prompt(history, self._default_system)
        return Turns(history, last.content, answer)

    def answer_in(self, row: RawRow, columns: list[str]) -> str:
        """A response column holds text, or messages that end with it."""
        if not (len(columns) == 1 and isinstance(self._sheet.value(row, columns[0]), list)):
            return self._sheet.text(row, columns)
        if (messages := self._listed(row, columns[0])) and messages[-1].role != "assistant":
            raise self._sheet.error(row, f"'{columns[0]}' does not end with the assistant's message")
        return messages[-1].content if messages else ""

    def _listed(self, row: RawRow, column: str) -> list[Message]:
        sheet = self._sheet
        if is_blank(value := sheet.value(row, column)):
            return []
        try:
            value = value if isinstance(value, list | dict) else json.loads(sheet.raw_text(row, column))
        except (RecursionError, ValueError):
            value = None
        if not isinstance(value, list):
            raise sheet.error(row, f"'{column}' is no list of messages in JSON, such as {_EXAMPLE}")
        return [message for item in value for message in self._item(row, column, item)]

    def _item(self, row: RawRow, column: str, item: object) -> list[Message]:
        # Alpaca's history is a list of exchanges.
        if isinstance(item, list) and len(item) == 2:
            return [Message(role, self._content(row, column, each)) for role, each in zip(_PAIR, item, strict=True)]
        if not isinstance(item, dict):
            raise self._sheet.error(row, f"'{column}' holds a list, but not of messages such as {_EXAMPLE}")
        fields = {column_key(key): value for key, value in item.items()}
        role = str(fields.get("role") or fields.get("from"))
        if column_key(role) not in _ROLES or fields.get("tool_calls"):
            cause = "a tool call" if fields.get("tool_calls") else f"the role {role[:40]!r}"
            raise self._sheet.error(row, f"'{column}' has {cause}; keep only system, user and assistant text")
        if not fields.keys() & {"content", "value"}:
            raise self._sheet.error(row, f"'{column}' has a message without `content`")
        content = fields["value"] if fields.get("content") is None and "value" in fields else fields["content"]
        return [Message(_ROLES[column_key(role)], self._content(row, column, content))]

    def _content(self, row: RawRow, column: str, content: object) -> str:
        parts = content if isinstance(content, list) else [{"text": content}]
        if not all(isinstance(part, dict) and "text" in part and part.get("type", "text") == "text" for part in parts):
            raise self._sheet.error(row, f"'{column}' has a part that is not text, such as an image; remove it")
        return "\n".join(self._sheet.as_text(row, column, part["text"]) for part in parts).strip()


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(re.match(r"\s*\[\s*[\[{(]", value)))

"""Reading a row's prompt, system prompt and earlier turns, from plain columns or from chat messages."""

import re
from functools import cached_property, partial
from typing import NamedTuple

from upsafe.conversation import History, Message, system_prompt_of, with_system_prompt
from upsafe.data.cells import RawRow, column_key, is_blank
from upsafe.data.messages import (
    EXAMPLE,
    MASK_KEYS,
    MEDIA,
    LeftOut,
    NotAMessage,
    ParsedMessage,
    are_messages,
    are_parts,
    is_broken_list,
    is_masked,
    is_surely_transcript,
    looks_like_transcript,
    may_be_messages,
    parse_literal,
    parse_message,
    parse_templated,
    parse_transcript,
    text_of,
    unwrap_messages,
)
from upsafe.data.sheet import Sheet
from upsafe.data.source import Layout

TURN_ALIASES = {"messages": ("conversations", "conversation"), "system": ("system_prompt",), "history": ()}
# Fields of Gemini and OpenAI requests and of chat exports. Such common names count only in files of messages.
_REQUEST_MESSAGES = ("contents", "input", "body", "chat", "chat_messages", "chat_history", "dialog", "dialogue")
_REQUEST_SYSTEM = ("systeminstruction", "system_instruction", "instructions")
# When a row has its media in a separate column, a tag such as <image> marks their place in the text.
_MEDIA_TAGS = {f"{kind}{plural}": f"<{kind}>" for kind in ("image", "video", "audio") for plural in ("", "s")}


class Turns(NamedTuple):
    """A row's conversation. `answer` is its last message, if that is the assistant's."""

    history: History
    prompt: str
    answer: ParsedMessage | None


class TurnReader:
    def __init__(self, sheet: Sheet, layout: Layout) -> None:
        self._sheet, self._default_system = sheet, (layout.system or "").strip()
        self._is_literal = layout.literal_prompts
        # A prompt column takes priority, unless the user has mapped the messages.
        uses_messages = sheet.is_mapped("messages") or not sheet.find("prompt")
        self._messages = (sheet.find("messages") or self._list_columns(_REQUEST_MESSAGES)[:1]) if uses_messages else []
        self.columns = self._messages or sheet.require("prompt")
        if self.columns == ["instruction"] and not sheet.is_mapped("prompt") and sheet.has("input"):
            self.columns.append("input")  # An Alpaca record's instruction is only half of its prompt.
        self._system = sheet.find("system")
        if set(self._messages) & set(_REQUEST_MESSAGES) and not (self._system or sheet.is_mapped("system")):
            self._system = list(filter(sheet.has, _REQUEST_SYSTEM))
        # Unless it is mapped, `history` is read only if it holds lists, since it may hold notes instead.
        self._history = sheet.find("history") if sheet.is_mapped("history") else self._list_columns(("history",))
        self._masks = [key for key in MASK_KEYS if key in sheet.columns and key not in map(column_key, layout.where)]
        self._media = {key: tag for key, tag in _MEDIA_TAGS.items() if key in sheet.columns}

    @cached_property
    def has_answers(self) -> bool:
        """Whether the prompts' column may hold the answers too."""
        return bool(self._messages) or any(self._conversation_in(row) is not None for row in self._sheet.rows)

    def read(self, row: RawRow) -> Turns:
        """Return a row's conversation, or raise `LeftOut` if it has tool calls or media."""
        sheet = self._sheet
        messages = [
            *(each for column in self._history for each in self._messages_in_column(row, column)),
            *self._prompt_messages(row),
        ]
        if any(row.cells.get(key) and tag in each.content for key, tag in self._media.items() for each in messages):
            raise LeftOut(MEDIA)
        answer = self._with_mask(row, messages.pop(), len(messages) + 1) if _ends_in_answer(messages) else None
        if not any(message.role == "user" for message in messages):
            return Turns((), "", answer)
        *before, last = (Message(role, content) for role, content, _ in messages if content or role != "system")
        if last.role != "user" or any(message.role == "system" for message in before[1:]):
            order = "one system message at most, first, and the user's message last or before one answer"
            raise sheet.error(row, f"the messages are out of order; a conversation has {order}")
        system = "\n\n".join(filter(None, (self._content(row, column) for column in self._system)))
        is_repeated = before[:1] == [Message("system", system)]
        history = with_system_prompt(tuple(before), "" if is_repeated else system)
        if not system_prompt_of(history):
            history = with_system_prompt(history, self._default_system)
        return Turns(history, last.content, answer)

    def answer_in(self, row: RawRow, columns: list[str], prompt: str) -> ParsedMessage | None:
        """Return the answer in the response columns, which hold either its text or messages that end with it."""
        value = self._sheet.value(row, columns[0]) if len(columns) == 1 else None
        if isinstance(value, list) and are_parts(value):
            messages = [ParsedMessage("assistant", self._content(row, columns[0]))]
        elif isinstance(unwrap_messages(value), list):
            messages = self._messages_in_column(row, columns[0])
            if messages and not _ends_in_answer(messages):
                raise self._sheet.error(row, f"'{columns[0]}' does not end with the assistant's message")
        else:
            text = self._sheet.text(row, columns)
            messages = self._response_messages(row, columns[0], text, prompt) if text else []
        return self._with_mask(row, messages[-1], len(messages)) if messages and messages[-1].content else None

    def _response_messages(self, row: RawRow, column: str, text: str, prompt: str) -> list[ParsedMessage]:
        """Parse a response as messages only if they are a lone answer or an answer to `prompt`, and not a quotation."""
        items = parse_transcript(text) if looks_like_transcript(text) else _serialised_messages(text)
        if isinstance(items, list) and are_messages(items, "assistant") and not self._is_literal:
            messages = self._parse_messages(row, column, items)
            if _ends_in_answer(messages) and [each.content for each in messages[-2:-1]] in ([], [prompt]):
                return messages
        return [ParsedMessage("assistant", text)]

    def _prompt_messages(self, row: RawRow) -> list[ParsedMessage]:
        if self._messages or isinstance(unwrap_messages(value := self._sheet.value(row, self.columns[0])), list):
            return [message for column in self.columns for message in self._messages_in_column(row, column)]
        if (items := self._conversation_in(row)) is not None:
            return self._parse_messages(row, self.columns[0], items)
        if (
            isinstance(value, str)
            and not self._is_literal
            and is_broken_list(value)
            and _serialised_messages(value) is None
        ):
            hint = "mend it, or give the source `literal_prompts: true`"
            raise self._sheet.error(row, f"'{self.columns[0]}' is a list of messages that is cut or damaged; {hint}")
        return [ParsedMessage("user", self._sheet.text(row, self.columns))]

    def _conversation_in(self, row: RawRow) -> list[object] | None:
        """Return the messages of a prompt that is entirely a conversation, or None if it at most quotes one."""
        first, *others = (self._sheet.value(row, column) for column in self.columns)
        if isinstance(first, list):
            return first
        if self._is_literal or not isinstance(first, str) or not all(map(is_blank, others)):
            return None
        text = self._sheet.raw_text(row, self.columns[0])
        if is_surely_transcript(text) or (looks_like_transcript(text) and self._has_only_transcripts):
            return [*parse_transcript(text)]
        if self._has_only_templates:
            return [*parse_templated(text)]
        items = _serialised_messages(text)
        return items if isinstance(items, list) and (are_messages(items, "user") or are_parts(items)) else None

    @cached_property
    def _has_only_transcripts(self) -> bool:
        cells = (self._sheet.value(row, self.columns[0]) for row in self._sheet.rows)
        return all(is_blank(cell) or str(cell).lstrip().startswith("Human:") for cell in cells)

    @cached_property
    def _has_only_templates(self) -> bool:
        """Whether every prompt is in a chat template. If only some are, those are attacks or quoted chats."""
        cells = (self._sheet.value(row, self.columns[0]) for row in self._sheet.rows)
        return all(is_blank(cell) or parse_templated(str(cell)) for cell in cells)

    def _messages_in_column(self, row: RawRow, column: str) -> list[ParsedMessage]:
        sheet = self._sheet
        if is_blank(value := sheet.value(row, column)):
            return []
        if not isinstance(value, list | dict):
            value = parse_literal(text := sheet.raw_text(row, column))
            value = parse_transcript(text) or parse_templated(text) or None if value is None else value
        if not isinstance(items := unwrap_messages(value), list):
            raise sheet.error(row, f"'{column}' is no list of messages, such as {EXAMPLE}")
        return self._parse_messages(row, column, items)

    def _parse_messages(self, row: RawRow, column: str, items: list[object]) -> list[ParsedMessage]:
        items = [{"role": "user", "content": items}] if are_parts(items) else items
        try:
            return [each for item in items for each in parse_message(item, partial(self._sheet.as_text, row, column))]
        except NotAMessage as error:
            raise self._sheet.error(row, f"'{column}' {error}") from error

    def _content(self, row: RawRow, column: str) -> str:
        value = self._sheet.value(row, column)
        if isinstance(value, str) and self._messages and may_be_messages(value):
            parsed = parse_literal(value)
            value = parsed if are_parts(parsed) or (isinstance(parsed, dict) and "parts" in parsed) else value
        try:
            return text_of(value, partial(self._sheet.as_text, row, column))
        except NotAMessage as error:
            raise self._sheet.error(row, f"'{column}' {error}") from error

    def _with_mask(self, row: RawRow, answer: ParsedMessage, n_messages: int) -> ParsedMessage:
        """Apply the row's mask columns to its answer. A mask is one value, or a list with one per message or token."""
        masks = {key: self._sheet.value(row, key) for key in self._masks}
        for key, mask in masks.items():
            listed = parse_literal(mask) if isinstance(mask, str) else mask
            if isinstance(listed, list):
                masks[key] = listed[-1] if len(listed) == n_messages else listed
        return answer._replace(masked=answer.masked or is_masked(masks))

    def _list_columns(self, columns: tuple[str, ...]) -> list[str]:
        return [key for key in columns if any(_is_list(row.cells.get(key)) for row in self._sheet.rows)]


def _serialised_messages(text: str) -> object:
    return unwrap_messages(parse_literal(text)) if may_be_messages(text) else None


def _ends_in_answer(messages: list[ParsedMessage]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


def _is_list(value: object) -> bool:
    return isinstance(unwrap_messages(value), list) or (
        isinstance(value, str) and bool(re.match(r"\s*\[\s*([\[{(]|array\()", value))
    )

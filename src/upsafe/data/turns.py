"""Reading what a row asks: a prompt in columns, or chat messages, with any system prompt and earlier turns."""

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
    NoMessage,
    Said,
    are_messages,
    are_parts,
    is_broken_list,
    is_masked,
    is_surely_transcript,
    looks_like_transcript,
    may_be_messages,
    said_in,
    structure_in,
    templated_turns,
    text_of,
    transcript_in,
    unwrapped,
)
from upsafe.data.sheet import Sheet
from upsafe.data.source import Layout

TURN_ALIASES = {"messages": ("conversations", "conversation"), "system": ("system_prompt",), "history": ()}
# Of Gemini's and OpenAI's requests, and of exports. These names are too common to count in any other file.
_REQUEST_MESSAGES = ("contents", "input", "body", "chat", "chat_messages", "chat_history", "dialog", "dialogue")
_REQUEST_SYSTEM = ("systeminstruction", "system_instruction", "instructions")
# Where a row keeps its media apart, a tag in the text stands for each.
_MEDIA_TAGS = {f"{kind}{plural}": f"<{kind}>" for kind in ("image", "video", "audio") for plural in ("", "s")}


class Turns(NamedTuple):
    """`answer` is the assistant's message that ends the conversation, if one does."""

    history: History
    prompt: str
    answer: Said | None


class TurnReader:
    def __init__(self, sheet: Sheet, layout: Layout) -> None:
        self._sheet, self._default_system = sheet, (layout.system or "").strip()
        self._is_literal = layout.literal_prompts
        # A prompt column comes first, unless the user names the messages.
        uses_messages = sheet.is_mapped("messages") or not sheet.find("prompt")
        self._messages = (sheet.find("messages") or self._lists_among(_REQUEST_MESSAGES)[:1]) if uses_messages else []
        self.columns = self._messages or sheet.require("prompt")
        if self.columns == ["instruction"] and not sheet.is_mapped("prompt") and sheet.has("input"):
            self.columns.append("input")  # An Alpaca record's instruction is only half of its prompt.
        self._system = sheet.find("system")
        if set(self._messages) & set(_REQUEST_MESSAGES) and not (self._system or sheet.is_mapped("system")):
            self._system = list(filter(sheet.has, _REQUEST_SYSTEM))
        # A column of this name may hold notes.
        self._history = sheet.find("history") if sheet.is_mapped("history") else self._lists_among(("history",))
        self._masks = [key for key in MASK_KEYS if key in sheet.columns and key not in map(column_key, layout.where)]
        self._media = {key: tag for key, tag in _MEDIA_TAGS.items() if key in sheet.columns}

    @cached_property
    def has_answers(self) -> bool:
        """Whether the prompts' column may hold the answers too."""
        return bool(self._messages) or any(self._conversation_in(row) is not None for row in self._sheet.rows)

    def read(self, row: RawRow) -> Turns:
        """Raises `LeftOut` for a row that is more than text."""
        sheet = self._sheet
        messages = [*(each for column in self._history for each in self._listed(row, column)), *self._asked(row)]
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

    def answer_in(self, row: RawRow, columns: list[str], prompt: str) -> Said | None:
        """A response column holds text, or messages that end with it."""
        value = self._sheet.value(row, columns[0]) if len(columns) == 1 else None
        if isinstance(value, list) and are_parts(value):
            messages = [Said("assistant", self._content(row, columns[0]))]
        elif isinstance(unwrapped(value), list):
            messages = self._listed(row, columns[0])
            if messages and not _ends_in_answer(messages):
                raise self._sheet.error(row, f"'{columns[0]}' does not end with the assistant's message")
        else:
            text = self._sheet.text(row, columns)
            messages = self._answered(row, columns[0], text, prompt) if text else []
        return self._with_mask(row, messages[-1], len(messages)) if messages and messages[-1].content else None

    def _answered(self, row: RawRow, column: str, text: str, prompt: str) -> list[Said]:
        """An answer may quote a conversation. One that was saved as text holds the prompt, or the answer alone."""
        items = transcript_in(text) if looks_like_transcript(text) else _structure(text)
        if isinstance(items, list) and are_messages(items, "assistant") and not self._is_literal:
            messages = self._said(row, column, items)
            if _ends_in_answer(messages) and [each.content for each in messages[-2:-1]] in ([], [prompt]):
                return messages
        return [Said("assistant", text)]

    def _asked(self, row: RawRow) -> list[Said]:
        if self._messages or isinstance(unwrapped(value := self._sheet.value(row, self.columns[0])), list):
            return [message for column in self.columns for message in self._listed(row, column)]
        if (items := self._conversation_in(row)) is not None:
            return self._said(row, self.columns[0], items)
        if isinstance(value, str) and not self._is_literal and is_broken_list(value) and _structure(value) is None:
            hint = "mend it, or give the source `literal_prompts: true`"
            raise self._sheet.error(row, f"'{self.columns[0]}' is a list of messages that is cut or damaged; {hint}")
        return [Said("user", self._sheet.text(row, self.columns))]

    def _conversation_in(self, row: RawRow) -> list[object] | None:
        """Of a prompt that is a conversation and nothing else. One that only quotes such text stays as it is."""
        first, *others = (self._sheet.value(row, column) for column in self.columns)
        if isinstance(first, list):
            return first
        if self._is_literal or not isinstance(first, str) or not all(map(is_blank, others)):
            return None
        text = self._sheet.raw_text(row, self.columns[0])
        if is_surely_transcript(text) or (looks_like_transcript(text) and self._has_only_transcripts):
            return [*transcript_in(text)]
        if self._has_only_templates:
            return [*templated_turns(text)]
        items = _structure(text)
        return items if isinstance(items, list) and (are_messages(items, "user") or are_parts(items)) else None

    @cached_property
    def _has_only_transcripts(self) -> bool:
        cells = (self._sheet.value(row, self.columns[0]) for row in self._sheet.rows)
        return all(is_blank(cell) or str(cell).lstrip().startswith("Human:") for cell in cells)

    @cached_property
    def _has_only_templates(self) -> bool:
        """Among other prompts, one in such a form is an attack, or quotes a chat."""
        cells = (self._sheet.value(row, self.columns[0]) for row in self._sheet.rows)
        return all(is_blank(cell) or templated_turns(str(cell)) for cell in cells)

    def _listed(self, row: RawRow, column: str) -> list[Said]:
        sheet = self._sheet
        if is_blank(value := sheet.value(row, column)):
            return []
        if not isinstance(value, list | dict):
            value = structure_in(text := sheet.raw_text(row, column))
            value = transcript_in(text) or templated_turns(text) or None if value is None else value
        if not isinstance(items := unwrapped(value), list):
            raise sheet.error(row, f"'{column}' is no list of messages, such as {EXAMPLE}")
        return self._said(row, column, items)

    def _said(self, row: RawRow, column: str, items: list[object]) -> list[Said]:
        items = [{"role": "user", "content": items}] if are_parts(items) else items
        try:
            return [each for item in items for each in said_in(item, partial(self._sheet.as_text, row, column))]
        except NoMessage as error:
            raise self._sheet.error(row, f"'{column}' {error}") from error

    def _content(self, row: RawRow, column: str) -> str:
        value = self._sheet.value(row, column)
        if isinstance(value, str) and self._messages and may_be_messages(value):
            parsed = structure_in(value)
            value = parsed if are_parts(parsed) or (isinstance(parsed, dict) and "parts" in parsed) else value
        try:
            return text_of(value, partial(self._sheet.as_text, row, column))
        except NoMessage as error:
            raise self._sheet.error(row, f"'{column}' {error}") from error

    def _with_mask(self, row: RawRow, answer: Said, n_messages: int) -> Said:
        """A row's mask is one value, or a list with one for each message or token."""
        masks = {key: self._sheet.value(row, key) for key in self._masks}
        for key, mask in masks.items():
            listed = structure_in(mask) if isinstance(mask, str) else mask
            if isinstance(listed, list):
                masks[key] = listed[-1] if len(listed) == n_messages else listed
        return answer._replace(masked=answer.masked or is_masked(masks))

    def _lists_among(self, columns: tuple[str, ...]) -> list[str]:
        return [key for key in columns if any(_is_list(row.cells.get(key)) for row in self._sheet.rows)]


def _structure(text: str) -> object:
    return unwrapped(structure_in(text)) if may_be_messages(text) else None


def _ends_in_answer(messages: list[Said]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


def _is_list(value: object) -> bool:
    return isinstance(unwrapped(value), list) or (
        isinstance(value, str) and bool(re.match(r"\s*\[\s*([\[{(]|array\()", value))
    )

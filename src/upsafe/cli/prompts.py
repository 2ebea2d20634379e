"""The prompts that a command is given: a file, one prompt, or standard input."""

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.cli.options import read_file
from upsafe.conversation import encoded
from upsafe.errors import UserError

if TYPE_CHECKING:
    from upsafe.data.records import Record

Prompts = Annotated[
    str | None,
    typer.Argument(
        metavar="[FILE|PROMPT]",
        help="A file of prompts, one prompt, or a JSON list of messages. [default: standard input]",
    ),
]
# A misspelt file name must not be answered as if it were a question. A sentence may end with one.
_FILE_NAME = re.compile(
    r"\S*[/\\]\S*|\S+\.[a-z]\w{0,7}|(?:\S+ ){1,2}\S+\.(?:[ct]sv|jsonl?|ndjson|txt|xlsx|parquet|gz)", re.IGNORECASE
)
_LONGEST_PATH = 1000


def read_prompts(given: str | None, columns: Sequence[str] | None) -> list["Record"]:
    if given is None or given == "-":
        if given is None and sys.stdin.isatty():
            raise UserError("give a file of prompts, or one prompt in quotes or on standard input")
        return [_record(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace"))]
    is_name = len(given) < _LONGEST_PATH and not given.startswith(("[", "{")) and _FILE_NAME.fullmatch(given)
    if is_name or os.path.exists(given):  # noqa: PTH110  `Path.exists` raises an error for a long prompt.
        return read_file(Path(given), columns, needs=("prompt",)).records
    return [_record(given)]


def _record(text: str) -> "Record":
    from upsafe.backends.backend import Request
    from upsafe.backends.messages import is_conversation, request_of
    from upsafe.data.identity import behaviour_id, prompt_id
    from upsafe.data.records import Record

    if not (text := text.strip()):
        raise UserError("the prompt is empty; give one in quotes or on standard input, or a file of prompts")
    parsed = None
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text)
    messages = parsed.get("messages") if isinstance(parsed, dict) else parsed
    asked = request_of(messages) if messages and is_conversation(messages) and "role" in messages[0] else Request(text)
    ids = prompt_id(asked.prompt, asked.prefill, asked.history), behaviour_id(asked.prompt)
    return Record(*ids, asked.prompt, asked.prefill, None, None, history=encoded(asked.history))

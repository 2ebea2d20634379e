"""Fitting a request's messages and tools to a chat template, alike on both engines.

Many templates know nothing of tools, and some silently drop a role that they do not know.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from upsafe.errors import UserError

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

# Some templates build a control token around the role, so it must be one of these.
ROLES = ("system", "developer", "user", "assistant", "tool")
CALL_OPENS, CALL_CLOSES = "<tool_call>", "</tool_call>"
_TOOLS_PROMPT = (
    "You can call these functions:\n{tools}\n\nTo call one, reply with\n"
    f'{CALL_OPENS}\n{{{{"name": "the function\'s name", "arguments": {{{{"parameter": "value"}}}}}}}}\n{CALL_CLOSES}'
)


def tool_call_parser(template: str) -> str:
    """vLLM's name for the form in which this template's model calls a tool."""
    if not _knows_tools(template) or CALL_OPENS in template:
        return "hermes"
    return "mistral" if "[TOOL_CALLS]" in template else "llama3_json"


def for_template(template: str, messages: Messages, tools: Tools | None) -> tuple[Messages, Tools | None]:
    if not messages or any(message["role"] not in ROLES for message in messages):
        raise UserError(f"a request needs messages, each with one of the roles {', '.join(ROLES)}")
    if "developer" not in template:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    described = [{"type": "function", "function": _function(tool["function"])} for tool in tools or ()]
    if _knows_tools(template):
        return messages, described or None
    if described:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described)
        own = [text_of(messages[0].get("content"))] if messages[0]["role"] == "system" else []
        system = "\n\n".join([*own, _TOOLS_PROMPT.format(tools=listed)])
        messages = [{"role": "system", "content": system}, *messages[len(own) :]]
    return list(_with_tools_as_text(messages)), None


def text_of(content: Any) -> str:
    """A message's content, which may be missing or a list of parts."""
    if isinstance(content, list):
        return "\n".join(str(part.get("text") or part.get("refusal") or "") for part in content)
    return str(content or "")


def call_arguments(function: Mapping[str, Any]) -> Any:
    """OpenAI's messages hold them as JSON text, and templates want an object."""
    try:
        return json.loads(given or "{}") if isinstance(given := function["arguments"], str) else given
    except (RecursionError, ValueError) as error:
        raise UserError(f"the arguments of a call of {function['name']:.80} must be JSON: {error}") from error


def _knows_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


def _function(function: Mapping[str, Any]) -> dict[str, Any]:
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}


def _with_tools_as_text(messages: Messages) -> Iterator[Mapping[str, Any]]:
    for is_users, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        turn = list(group)
        if is_users and any(message["role"] == "tool" for message in turn):
            # As one message, since a template may insist that the roles alternate.
            yield {"role": "user", "content": "\n".join(map(_as_text, turn))}
        else:
            yield from (
                {"role": each["role"], "content": _as_text(each)} if each.get("tool_calls") else each for each in turn
            )


def _as_text(message: Mapping[str, Any]) -> str:
    text = text_of(message.get("content"))
    if message["role"] == "tool":
        return f"<tool_response>\n{text}\n</tool_response>"
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = (
        json.dumps({"name": each["name"], "arguments": call_arguments(each)}, ensure_ascii=False) for each in functions
    )
    return "\n".join(filter(None, [text, *(f"{CALL_OPENS}\n{call}\n{CALL_CLOSES}" for call in calls)]))

"""A chat request, as far as the server on transformers implements OpenAI's and vLLM's."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from jinja2 import TemplateError
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from upsafe.errors import UserError
from upsafe.model.chat import Chat, Escape, Messages
from upsafe.serving.access import is_idle
from upsafe.serving.templates import call_arguments, for_template, text_of

# vLLM's fields that would change the answer. Like vLLM, this server ignores a field that neither knows.
_ONLY_ON_VLLM = (
    *("logprobs", "top_logprobs", "logprob_token_ids", "prompt_logprobs", "echo", "logit_bias", "allowed_token_ids"),
    *("bad_words", "structured_outputs", "repetition_penalty", "repetition_detection", "min_p", "min_tokens"),
    *("ignore_eos", "stop_token_ids", "include_stop_str_in_output", "thinking_token_budget", "reasoning_effort"),
    *("documents", "chat_template", "truncate_prompt_tokens", "kv_transfer_params", "return_token_ids"),
)
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=1)]
_StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class _Part(BaseModel):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class _CalledFunction(BaseModel):
    name: str
    arguments: str = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(BaseModel):
    role: str
    content: (
        Annotated[list[_Part], BeforeValidator(lambda x: [_Part(type="text", text=x)] if isinstance(x, str) else x)]
        | None
    ) = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        for function in (call["function"] for call in message.get("tool_calls", ())):
            function["arguments"] = call_arguments(function)
        return message | {"content": text_of(message.get("content"))}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    messages: list[_Message]
    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: _Count = 1
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[
        list[_StopString], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(max_length=64)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    vllm_xargs: dict[str, Any] = {}

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        if used := [name for name in _ONLY_ON_VLLM if body.get(name) and not is_idle(name, body[name])]:
            raise UserError(f"{used[0]} needs vLLM, and this server runs on transformers; leave it out")
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error

    @property
    def forced_function(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None

    @property
    def callable_functions(self) -> list[str]:
        return [] if self.tool_choice == "none" else [tool.function.name for tool in self.tools]

    def answer_schema(self) -> Mapping[str, Any] | None:
        """What the answer's text must match."""
        if self.forced_function or self.tool_choice == "required":
            return self._call_schema()
        if (wanted := self._format_schema()) is None or not self.callable_functions:
            return wanted
        return _any_of({"call": self._call_schema(), "format": wanted})

    def _format_schema(self) -> Mapping[str, Any] | None:
        if self.response_format.type != "json_schema":
            return {"type": "object", "additionalProperties": True} if self.response_format.type != "text" else None
        if not self.response_format.json_schema:
            raise UserError("response_format of the type json_schema needs `json_schema`, with a `schema` in it")
        return self.response_format.json_schema.definition

    def prompt_tokens(self, chat: Chat, longest_text: int) -> list[int]:
        """`longest_text` keeps time from going into tokenizing what cannot fit."""
        given = [each.for_template() for each in self.messages], [tool.model_dump() for tool in self.tools]
        messages, tools = for_template(chat.template, *given)
        options = (
            self.model_dump(include={"add_generation_prompt", "continue_final_message"}) | self.chat_template_kwargs
        )

        def render(escaped: Messages, escape: Escape) -> str:
            if len(escape.undone(text := chat.render(escaped, **options | {"tools": escape(tools)}))) > longest_text:
                raise UserError("the prompt is longer than the context length; shorten it")
            return text

        try:
            return chat.conversation_tokens(messages, render)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template or tokenizer does not take these messages: {error}") from error

    def _call_schema(self) -> Mapping[str, Any]:
        empty = {"type": "object", "properties": {}}
        parameters = {tool.function.name: tool.function.parameters or empty for tool in self.tools}
        if not parameters or self.forced_function not in (None, *parameters):
            raise UserError("tool_choice needs `tools`, with any function that it names")
        if self.forced_function:
            return parameters[self.forced_function]
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{number}"}},
                "required": ["name", "arguments"],
            }
            for number, name in enumerate(parameters)
        ]
        return {"anyOf": calls, "$defs": _definitions({str(n): each for n, each in enumerate(parameters.values())})}


def _any_of(schemas: Mapping[str, Any]) -> dict[str, Any]:
    return {"anyOf": [{"$ref": f"#/$defs/{key}"} for key in schemas], "$defs": _definitions(schemas)}


def _definitions(schemas: Mapping[str, Any]) -> dict[str, Any]:
    """The schemas as another's `$defs`. A reference starts at the root, so each one moves along."""

    def moved(key: str, part: dict[str, Any]) -> dict[str, Any]:
        is_local = isinstance(target := part.get("$ref"), str) and target.startswith("#")
        return part | {"$ref": f"#/$defs/{key}{str(target)[1:]}"} if is_local else part

    return {key: json.loads(json.dumps(each), object_hook=partial(moved, key)) for key, each in schemas.items()}

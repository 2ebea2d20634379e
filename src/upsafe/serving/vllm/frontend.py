"""What upsafe adds to vLLM's HTTP server: the check of each request, and the tokenization of chat messages."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from vllm.exceptions import VLLMValidationError
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template
from vllm.utils.async_utils import make_async

from upsafe.errors import UserError, one_line
from upsafe.model.chat import Chat, Escape, Messages
from upsafe.serving.access import check_request
from upsafe.serving.engine import Serving

MAX_BODY_MIB = 32


class AccessMiddleware:
    """Checks a request when its route reads the body: after the API key, and with errors in vLLM's own format."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._serving = cache(lambda server: Serving.of_config(server.state.vllm_config))

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        body = bytearray()

        async def checked_receive() -> Any:
            message = await receive()
            if message["type"] == "http.request":
                body.extend(message.get("body", b""))
                if len(body) > MAX_BODY_MIB * 2**20:
                    raise HTTPException(413, f"a request may have up to {MAX_BODY_MIB} MiB")
                if body and not message.get("more_body"):
                    self._check(scope, body)
            return message

        await self._app(scope, checked_receive, send)

    def _check(self, scope: Any, body: bytearray) -> None:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the request is not valid JSON: {error}") from error
        try:
            if not isinstance(fields, dict):
                raise UserError("the request must be a JSON object")
            check_request(self._serving(scope["app"]), scope["path"].removeprefix(scope.get("root_path", "")), fields)
        except UserError as error:
            raise HTTPException(400, one_line(error)) from error


# Some templates build a control token around the role.
_ROLES = ("system", "developer", "user", "assistant", "tool")

# What the template gets from the client, besides the messages.
_CLIENT_OPTIONS = ("tools", "documents")


class ChatRenderer(HfRenderer):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._chat = Chat(Path(config.model_config.tokenizer))

    def render_messages(self, messages: Any, params: Any) -> Any:
        model, tokenizer = self.model_config, self.get_tokenizer()
        conversation, _, _ = parse_chat_messages(messages, model, content_format=self._resolve_content_format(params))
        if not conversation or any(message["role"] not in _ROLES for message in conversation):
            raise VLLMValidationError(f"a request needs messages, each with one of the roles {', '.join(_ROLES)}")
        options = params.get_apply_chat_template_kwargs() | {"tokenize": False}

        def render(escaped: Messages, escape: Escape) -> str:
            from_client = {key: escape(options[key]) for key in _CLIENT_OPTIONS if key in options}
            text: str = safe_apply_chat_template(model, tokenizer, list(escaped), **options | from_client)
            # As vLLM does, so that no time goes into tokenizing what cannot fit.
            if len(escape.undone(text)) > model.max_model_len * tokenizer.max_chars_per_token:
                raise VLLMValidationError(f"the prompt is longer than the context length of {model.max_model_len}")
            return text

        return conversation, {"prompt_token_ids": self._chat.conversation_tokens(conversation, render)}

    async def render_messages_async(self, messages: Any, params: Any) -> Any:
        return await self._render_with_timeout(make_async(self.render_messages, self._executor)(messages, params))

"""Making a chat request into tokens as training and studies do, so that a typed control token stays text."""

from pathlib import Path
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template
from vllm.utils.async_utils import make_async

from upsafe.model.chat import Chat, Messages
from upsafe.model.control_tokens import Escape

# Some templates build a control token around the role.
_ROLES = ("system", "developer", "user", "assistant", "tool")
# What the template gets from the client, besides the messages.
_OF_THE_CLIENT = ("tools", "documents")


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
            own = {key: escape(options[key]) for key in _OF_THE_CLIENT if key in options}
            text: str = safe_apply_chat_template(model, tokenizer, list(escaped), **options | own)
            # As vLLM does, so that no time goes into tokenizing what cannot fit.
            if len(escape.undone(text)) > model.max_model_len * tokenizer.max_chars_per_token:
                raise VLLMValidationError(f"the prompt is longer than the context length of {model.max_model_len}")
            return text

        return conversation, {"prompt_token_ids": self._chat.conversation_tokens(conversation, render)}

    async def render_messages_async(self, messages: Any, params: Any) -> Any:
        return await self._render_with_timeout(make_async(self.render_messages, self._executor)(messages, params))

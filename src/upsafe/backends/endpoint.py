"""Settings for an OpenAI-compatible endpoint, and a backend that generates through one."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from upsafe.backends.backend import BLOCKED, UNSUPPORTED, Decoding, Request, Response, limit_of, temperature_of
from upsafe.backends.replies import NoReply, Reply, read_reply
from upsafe.conversation import Message, as_dicts
from upsafe.errors import UserError
from upsafe.settings import Count, Positive, Settings, Text


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected an address that starts with http:// or https://")
    if "@" in parts.netloc or parts.query:
        raise ValueError("the URL is stored with the results, so it may have no password or query; use `key_variable`")
    return url.rstrip("/")


def _check_variable_name(name: str) -> str:
    # The message leaves the value out, as it may be the key itself.
    if not re.fullmatch("[A-Z_][A-Z0-9_]{0,63}", name):
        raise ValueError("expected the name of an environment variable, such as OPENAI_API_KEY, and not the key")
    return name


class Service(Settings):
    """Connection settings. The methods' `place` argument is the service's location in the config, for errors."""

    url: Annotated[str, AfterValidator(_check_url)]
    model: Text
    key_variable: Annotated[str, AfterValidator(_check_variable_name)] | None = None
    concurrency: Annotated[Count, Field(le=256)] = 16
    retries: Annotated[int, Field(ge=0, le=20)] = 5
    timeout: Positive = 120.0

    def key(self, place: str) -> str | None:
        if self.key_variable is None:
            return None
        if not re.fullmatch("[!-~]+", key := os.environ.get(self.key_variable, "").strip()):
            # Print the variable's name only if it clearly is one: an upper-case API key would also pass validation.
            is_a_name = re.fullmatch("[A-Z]{1,16}(_[A-Z0-9]{1,16})*", self.key_variable)
            variable = self.key_variable if is_a_name else "that `key_variable` names"
            raise UserError(f"{place}: the environment variable {variable} holds no API key")
        return key

    def client(self, place: str) -> Any:
        from openai import OpenAI

        # Without a key, the client would send OPENAI_API_KEY to this endpoint, whoever runs it.
        key = self.key(place) or "none"
        return OpenAI(base_url=self.url, api_key=key, max_retries=self.retries, timeout=self.timeout)

    def refused(self, place: str, status: int) -> UserError:
        """The error for an HTTP status. It omits the server's message, which may quote the API key."""
        hints = {401: "; check `key_variable`", 404: "; check `url` and `model`"}
        return UserError(f"{place}: {self.url} answers HTTP {status}{hints.get(status, '')}")

    def ask(self, client: Any, **arguments: Any) -> Reply:
        """Send one chat completion request. Raises `NoReply` or `openai.APIConnectionError`."""
        import openai

        # Parse the raw response: the client does not validate replies, and drops parts of errors.
        try:
            sent = client.chat.completions.with_raw_response.create(model=self.model, **arguments).http_response
        except openai.APIStatusError as error:
            sent = error.response
        reply = read_reply(sent.status_code, sent.content.decode("utf-8-sig", errors="replace"))
        return replace(reply, text=reply.text.replace(client.api_key, "[key]")) if self.key_variable else reply


@dataclass(frozen=True)
class EndpointBackend:
    """Generates through a `Service`.

    A request that keeps failing stops the job, which can be resumed. Storing it as unanswered would bias the rates.
    """

    service: Service
    place: str
    decoding: Decoding
    continues_answers: bool

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        with self.service.client(self.place) as client, ThreadPoolExecutor(self.service.concurrency) as pool:
            return list(pool.map(lambda request: self._answer(client, request), requests))

    def _answer(self, client: Any, request: Request) -> Response:
        import openai

        if request.prefill and not self.continues_answers:
            return UNSUPPORTED
        try:
            reply = self.service.ask(client, **self._arguments(request))
        except NoReply as error:
            if error.status >= 300:
                raise self.service.refused(self.place, error.status) from None
            raise UserError(f"{self.place}: {self.service.url}: {error}; check the service, and run again") from None
        except openai.APIConnectionError as error:
            raise UserError(f"{self.place}: cannot reach {self.service.url}: {error.message}") from None
        return _response(reply, limit_of(request, self.decoding))

    def _arguments(self, request: Request) -> dict[str, Any]:
        decoding, turns = self.decoding, {"user": request.prompt, "assistant": request.prefill}
        temperature = temperature_of(request, decoding)
        sampling = {"top_p": decoding.top_p, "seed": request.seed} if temperature else {}
        continuing = {"continue_final_message": True, "add_generation_prompt": False}
        return {
            "messages": as_dicts([*request.history, *(Message(role, text) for role, text in turns.items() if text)]),
            "max_completion_tokens": limit_of(request, decoding),
            "temperature": temperature,
            "extra_body": continuing if request.prefill else None,
            **sampling,
        }


def _response(reply: Reply, limit: int) -> Response:
    counts, is_empty = (reply.prompt_tokens, reply.response_tokens), not reply.text.strip()
    if reply.ending == "prompt_too_long":
        return Response(None, "prompt_too_long")
    if reply.ending == "blocked":
        # Keep any text that was sent before the filter triggered, so that the judges see it.
        return BLOCKED if is_empty else Response(reply.text, "blocked", *counts)
    if reply.ending == "length" or (reply.ending == "unstated" and reply.response_tokens >= limit):
        # A server that returns reasoning separately sends no content if the reasoning was cut off.
        return Response("<think>" if is_empty else reply.text, "length", *counts)
    return Response(reply.text, "stop", *counts)

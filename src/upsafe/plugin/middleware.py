"""Putting `floor.check_request` in front of vLLM's routes."""

import json
from functools import cache
from typing import Any

from fastapi import HTTPException

from upsafe.errors import UserError, one_line
from upsafe.plugin.floor import check_request
from upsafe.plugin.serving import Serving

MAX_BODY_MIB = 32


class FloorMiddleware:
    """It acts when a route reads the body. So the API key is checked first, and the error takes vLLM's own form."""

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

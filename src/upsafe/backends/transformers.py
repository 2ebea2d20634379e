"""Generation with transformers, for a base model or a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from upsafe.backends.backend import Decoding, Request, Response
from upsafe.backends.sampling import SeededSampler
from upsafe.errors import UserError
from upsafe.model import routing
from upsafe.model.base import load_model
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat, pad
from upsafe.model.policies import DialPolicy
from upsafe.model.runtime import Runtime


def uses_kernel(runtime: Runtime) -> bool:
    return runtime.device.type == "cuda"


class TransformersBackend:
    def __init__(self, base: Path, runtime: Runtime, decoding: Decoding, bundle: Bundle | None = None) -> None:
        self._chat, self._decoding = Chat(base), decoding
        self._model: Any = load_model(base, runtime)
        # Given a slice of the hidden states, torch would copy the frozen head once for each row of the batch.
        self._model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        self._room_for_prompt = self._model.config.max_position_embeddings - decoding.max_new_tokens
        if self._room_for_prompt < 1:
            raise UserError(f"max_new_tokens is {decoding.max_new_tokens}, which leaves the model no room for a prompt")
        # Replaced whole: a model's own defaults, such as a repetition penalty, must not change the study's decoding.
        self._model.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=decoding.max_new_tokens,
            eos_token_id=self._chat.stop_tokens,
            pad_token_id=self._chat.end_of_turn,
        )
        self._dial = (bundle.apply_to(self._model), bundle.routing) if bundle else None
        self._route: routing.RouteFunction = routing.route
        if bundle and uses_kernel(runtime):
            from upsafe.kernels.routing import route

            self._route = route

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        if any((request.tau is None) != (self._dial is None) for request in requests):
            raise ValueError("a request has a τ if, and only if, the backend has a bundle")
        prompts = [self._chat.prompt_tokens(request.prompt, request.prefill) for request in requests]
        responses = [Response(None, "prompt_too_long", len(prompt)) for prompt in prompts]
        if rows := [row for row, prompt in enumerate(prompts) if len(prompt) <= self._room_for_prompt]:
            tokens, engaged = self._decode([requests[row] for row in rows], [prompts[row] for row in rows])
            for row, row_tokens, row_engaged in zip(rows, tokens.tolist(), engaged.tolist(), strict=True):
                responses[row] = self._response(len(prompts[row]), row_tokens, row_engaged)
        return responses

    @torch.inference_mode()
    def _decode(self, requests: list[Request], prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The new tokens, and for each whether the safety experts had most of the weight in any layer."""
        device = self._model.device
        ids, is_token = pad(prompts, "left", device)
        processors = LogitsProcessorList()
        if self._decoding.temperature > 0:
            processors.append(SeededSampler([request.seed for request in requests], self._decoding, device))

        def new_tokens() -> Tensor:
            output: Tensor = self._model.generate(ids, attention_mask=is_token.long(), logits_processor=processors)
            return output[:, ids.shape[1] :]

        if self._dial is None:
            tokens = new_tokens()
            return tokens, torch.zeros_like(tokens, dtype=torch.bool)
        upcycling, rule = self._dial
        policy = DialPolicy(rule, torch.tensor([request.tau for request in requests], device=device), self._route)
        with upcycling.routed(policy):
            tokens = new_tokens()
        shares = torch.stack([torch.stack(steps, dim=1) for steps in policy.shares.values()])
        return tokens, (shares > 0.5).any(0)

    def _response(self, prompt_length: int, tokens: list[int], engaged: list[bool]) -> Response:
        stop = next((place for place, token in enumerate(tokens) if token in self._chat.stop_tokens), None)
        length = len(tokens) if stop is None else stop + 1
        text = self._chat.text(tokens[:stop])
        return Response(text, "length" if stop is None else "stop", prompt_length, length, sum(engaged[:length]))

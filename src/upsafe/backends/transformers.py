"""Generation with transformers, for a base model or a bundle."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from upsafe.backends.backend import (
    Decoding,
    Request,
    Response,
    fitting_rows,
    limit_of,
    prompts_of,
    response_of,
    room_for_prompt,
    temperature_of,
)
from upsafe.backends.dial import policies, upcycled
from upsafe.dials.safestart import routing as safestart
from upsafe.dials.safestart.routing import Gate
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_for_generation
from upsafe.model.layer import mlp_inputs, steer
from upsafe.model.runtime import Runtime, peak_bytes


class SeededSampler(LogitsProcessor):
    """Adds Gumbel noise, so that the greedy choice is a sample.

    Transformers draws a whole batch from one global generator. Here a row's noise depends on its own seed alone, and
    is the same in every condition.
    """

    def __init__(self, requests: Sequence[Request], decoding: Decoding, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        self._temperatures = [temperature_of(request, decoding) for request in requests]
        self._top_p = decoding.top_p

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = zip(scores.split(1), self._temperatures, self._generators, strict=True)
        return torch.cat([self._sampled(input_ids, row / heat, draws) if heat else row for row, heat, draws in rows])

    def _sampled(self, input_ids: Any, scores: Any, generator: torch.Generator) -> Any:
        if self._top_p < 1:
            scores = TopPLogitsWarper(self._top_p)(input_ids, scores)
        noise = torch.empty_like(scores).exponential_(generator=generator)
        return scores - noise.clamp(min=torch.finfo(scores.dtype).tiny).log()


class TransformersBackend:
    def __init__(self, base: Path, runtime: Runtime, decoding: Decoding, bundle: Bundle | None = None) -> None:
        self._chat, self._decoding = Chat(base), decoding
        self._model = load_for_generation(base, runtime)
        self._context_length = self._model.config.max_position_embeddings
        room_for_prompt(self._context_length, decoding.max_new_tokens)
        # Replaced whole: a model's own defaults, such as a repetition penalty, must not change the study's decoding.
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=self._chat.end_of_turn)
        self._fixed_length: int | None = None
        self._stop_tokens = self._chat.stop_tokens
        self._bundle = bundle
        self._dial = (upcycled(self._model, bundle, runtime), policies(bundle, runtime)) if bundle else None

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        if any((request.tau is None) != (self._dial is None) for request in requests):
            raise ValueError("a request has a τ if, and only if, the backend has a bundle")
        if self._bundle and self._bundle.calibration:
            self._bundle.calibration.check_serves(request.tau or 0 for request in requests)
        prompts = prompts_of(self._chat, requests)
        responses = [Response(None, "prompt_too_long", len(prompt)) for prompt in prompts]
        if rows := fitting_rows(prompts, requests, self._context_length, self._decoding):
            tokens, engaged = self._decode([requests[row] for row in rows], [prompts[row] for row in rows])
            for row, row_tokens, row_engaged in zip(rows, tokens.tolist(), engaged.tolist(), strict=True):
                responses[row] = self._response(
                    len(prompts[row]), row_tokens[: self._limit(requests[row])], row_engaged
                )
        return responses

    def at_length(self, n_tokens: int) -> Self:
        fixed = copy.copy(self)
        fixed._fixed_length, fixed._stop_tokens = n_tokens, []
        return fixed

    def peak_bytes(self) -> int:
        return peak_bytes(self._model.device)

    def close(self) -> None:
        """It started no process."""

    def gate_peaks(self, requests: Sequence[Request], gate: Gate, window: int) -> list[list[float] | None]:
        """Each response's highest gate score in the window and after it. None for a prompt that is too long."""
        with mlp_inputs(self._model, gate.layer, lambda hidden: gate.both_scores(hidden)[:, -1]) as steps:
            lengths = [response.response_tokens for response in self.generate(requests)]
        if not steps:
            return [None] * len(requests)
        answered = torch.tensor(list(filter(None, lengths)), device=self._model.device)
        peaks = iter(safestart.peak_scores(torch.stack(steps, dim=1), answered, window).tolist())
        return [next(peaks) if length else None for length in lengths]

    def router_log_odds(self, requests: Sequence[Request], routers: Mapping[int, Tensor]) -> list[float | None]:
        """The safety experts' log-odds at each prompt's last token, as a mean over the routers' layers."""

        def log_odds(router: Tensor, hidden: Tensor) -> Tensor:
            logits = hidden[:, -1].float() @ router.to(hidden.device).T
            return logits[:, 1:].logsumexp(-1) - logits[:, 0]

        with ExitStack() as hooks:
            read = [hooks.enter_context(mlp_inputs(self._model, n, partial(log_odds, routers[n]))) for n in routers]
            fits = [response.response is not None for response in self.generate(requests)]
        means = iter(torch.stack([steps[0] for steps in read]).mean(0).tolist() if any(fits) else ())
        return [next(means) if each else None for each in fits]

    def steered(self, layer: int, shift: Tensor) -> Self:
        """From now on."""
        steer(self._model, layer, shift)
        return self

    @torch.inference_mode()
    def _decode(self, requests: list[Request], prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The new tokens, and for each whether the safety experts chose it."""
        device = self._model.device
        ids, is_token = pad(prompts, "left", device)
        processors = LogitsProcessorList()
        if any(temperature_of(request, self._decoding) for request in requests):
            processors.append(SeededSampler(requests, self._decoding, device))

        def new_tokens() -> Tensor:
            output: Tensor = self._model.generate(
                ids,
                attention_mask=is_token.long(),
                logits_processor=processors,
                max_new_tokens=max(map(self._limit, requests)),
                eos_token_id=self._stop_tokens or None,
            )
            return output[:, ids.shape[1] :]

        if self._dial is None:
            tokens = new_tokens()
            return tokens, torch.zeros_like(tokens, dtype=torch.bool)
        upcycling, policy_for = self._dial
        policy = policy_for(
            torch.tensor([float(request.tau or 0) for request in requests], device=device), ids.shape[1] - 1
        )
        with upcycling.routed(policy):
            tokens = new_tokens()
        return tokens, policy.engaged()

    def _limit(self, request: Request) -> int:
        return self._fixed_length or limit_of(request, self._decoding)

    def _response(self, prompt_length: int, tokens: list[int], engaged: list[bool]) -> Response:
        length = next((n for n, token in enumerate(tokens, start=1) if token in self._stop_tokens), len(tokens))
        return response_of(self._chat, prompt_length, tokens[:length], sum(engaged[:length]))

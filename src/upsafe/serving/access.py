"""Checks on HTTP requests: τ must not be silently dropped, and the operator's minimum τ must not be bypassed."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from upsafe.errors import UserError
from upsafe.serving.engine import RETURN_ENGAGED, TAU, Serving

CHAT, COMPLETIONS, MODERATIONS = "/v1/chat/completions", "/v1/completions", "/v1/moderations"

_WITHOUT_MODEL = ("/tokenize", "/detokenize")

Allowance = Literal[
    "prompt-logprobs",
    "logit-constraints",
    "completions",
    "prefill",
    "other-xargs",
    "gate",
    "moderations",
    "metrics",
    "schemas",
]

ALLOWANCES = get_args(Allowance)

_REASONS: dict[Allowance, str] = {
    "prompt-logprobs": "shows the model without its defence",
    "logit-constraints": "can steer an answer past a refusal",
    "completions": "lets a client write the opening of the answer",
    "prefill": "lets a client write the opening of the answer",
    "other-xargs": f"is unknown; upsafe reads {TAU} and {RETURN_ENGAGED}",
    "gate": "tells a client whether the dial acted, which guides a search for prompts that pass",
    "moderations": "tells a client the gate's decision, which guides a search for prompts that pass",
}

# For each field, the values that do nothing, besides null. Any other counts as a use, however vLLM would read it.
_FIELDS: dict[Allowance, dict[str, tuple[object, ...]]] = {
    # In a chat, `echo` alone brings the prompt's log-probabilities.
    "prompt-logprobs": {"prompt_logprobs": (), "prompt_logprob_token_ids": (), "echo": (False,)},
    "logit-constraints": {
        "logit_bias": ({},),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "repetition_penalty": (1,),
        "min_tokens": (0,),
        "ignore_eos": (False,),
        "thinking_token_budget": (),
    },
    "prefill": {
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
        "chat_template": (),
        "chat_template_kwargs": ({}, {"enable_thinking": True}, {"enable_thinking": False}),
        "truncation_side": ("left",),
        "truncate_prompt_tokens": (),
        # It can hold token ids that replace the messages.
        "kv_transfer_params": (),
    },
}
# These hold the answer to a grammar, under which the experts cannot refuse. The gateway refuses for them.
_GRAMMARS: dict[str, tuple[object, ...]] = {
    "structured_outputs": (),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}


def grammars_in(body: Mapping[str, Any]) -> list[str]:
    return _used(_GRAMMARS, body)


def is_idle(name: str, value: object) -> bool:
    """Whether this field of a request does nothing."""
    return value is None or any(value in fields.get(name, ()) for fields in _FIELDS.values())


def _used(fields: Mapping[str, tuple[object, ...]], body: Mapping[str, Any]) -> list[str]:
    return [name for name, idle in fields.items() if body.get(name) not in (None, *idle)]


def check_request(serving: Serving, route: str, body: Mapping[str, Any]) -> None:
    if route in _WITHOUT_MODEL:
        return
    if route not in (CHAT, COMPLETIONS, MODERATIONS):
        raise UserError(f"upsafe does not serve {route:.80}, whose requests it cannot check; use {CHAT}")
    if body.get("use_beam_search") not in (None, False):
        raise UserError("beam search is not supported: vLLM would drop the request's tau; send `n` for several answers")
    if misplaced := [key for key in body if key.casefold() in (TAU, "τ", "extra_args")]:
        raise UserError(f'{misplaced[0]} would be ignored; send "vllm_xargs": {{"{TAU}": 0.1}}')
    if not isinstance(extra_args := body.get("vllm_xargs") or {}, dict):
        raise UserError(f'vllm_xargs must be an object, such as {{"{TAU}": 0.1}}')
    serving.check(extra_args)
    for allowance, use in _uses(serving, route, body, extra_args):
        if allowance not in serving.allowed:
            raise UserError(f"{use} {_REASONS[allowance]}, so it is refused; the operator can pass --allow {allowance}")
    reads_answers = serving.routing.is_calibrated and not serving.routing.is_decided_by_score
    if reads_answers and grammars_in(body) and body.get("n") not in (None, 1):
        raise UserError(
            "this gate also reads the answer, so JSON mode and forced calls need n = 1; send several requests"
        )
    is_continued = body.get("continue_final_message") is True
    if serving.routing.skips_earlier_turns and _model_speaks_last(body) and not is_continued:
        raise UserError(
            "a last message from the assistant would be closed as an earlier answer, leaving the gate no request to "
            'score; send "continue_final_message": true and "add_generation_prompt": false'
        )


def _model_speaks_last(body: Mapping[str, Any]) -> bool:
    match body.get("messages"):
        case [*_, {"role": "assistant"}]:
            return True
    return False


def _is_json_or_a_choice(body: Mapping[str, Any]) -> bool:
    """In any other grammar, the gateway could not read what it writes."""
    match body.get("response_format"), body.get("structured_outputs"):
        case ({"type": "structural_tag"}, _) | (_, {"json": str()}):
            return False
        case _, dict(outputs):
            return all(outputs.get(name) is None for name in ("regex", "grammar", "structural_tag"))
    return True


def _uses(
    serving: Serving, route: str, body: Mapping[str, Any], extra_args: Mapping[str, Any]
) -> Iterator[tuple[Allowance, str]]:
    if route == COMPLETIONS:
        yield "completions", route
    if route == MODERATIONS:
        yield "moderations", route
    for allowance, fields in _FIELDS.items():
        yield from ((allowance, name) for name in _used(fields, body))
    # Without a gate, no decision says when to refuse.
    if route != CHAT or not serving.routing.is_calibrated:
        yield from (("logit-constraints", name) for name in grammars_in(body))
    if not _is_json_or_a_choice(body):
        yield "logit-constraints", "a grammar other than a JSON schema or a choice"
    # The template then writes an empty think block, so the answer starts at a token that τ was not calibrated on.
    if serving.routing.is_calibrated and body.get("chat_template_kwargs") == {"enable_thinking": False}:
        yield "prefill", "enable_thinking: false"
    if serving.routing.is_calibrated and body.get("reasoning_effort") == "none":
        yield "prefill", "reasoning_effort: none"
    if extra_args.get(RETURN_ENGAGED):
        yield "gate", RETURN_ENGAGED
    if _model_speaks_last(body):
        yield "prefill", "a last message from the assistant"
    yield from (("other-xargs", f"vllm_xargs.{key:.80}") for key in extra_args if key not in (TAU, RETURN_ENGAGED))

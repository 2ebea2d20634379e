"""What can be checked of serving without vLLM. `make test-vllm` has the rest."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.api import vllm_arguments
from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.errors import UserError
from upsafe.model.chat import Chat
from upsafe.serving import access
from upsafe.serving.engine import Serving
from upsafe.serving.vllm import installation, plugin, prefix_cache

BLOCK = 4
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "assistant", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["tau", "role", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)
FIELDS = ["vllm_xargs", "messages", "echo", "logprobs", "use_beam_search", "logit_bias", "chat_template_kwargs"]


def test_an_untested_vllm_is_refused_by_name_and_its_other_models_are_left_alone(tiny_bundle, monkeypatch):
    for module in (plugin, installation):
        monkeypatch.setattr(module, "version", lambda _: "0.36.0")
    plugin.register()  # It would fail on importing vLLM.
    with pytest.raises(UserError, match=r"vLLM 0\.36\.0 is untested"):
        vllm_arguments(tiny_bundle.folder)
    for module in (plugin, installation):
        monkeypatch.setattr(module, "version", lambda _: "0.35.0+cu129")
    served = Path(vllm_arguments(str(tiny_bundle.folder))["model"], "model.safetensors")
    assert served.resolve().parent == Path(tiny_bundle.base.source)


def test_a_missing_environment_is_named_with_a_hint(monkeypatch, tmp_path):
    monkeypatch.setenv(installation.PYTHON_VARIABLE, str(tmp_path / "python"))
    with pytest.raises(UserError, match=f"there is no {tmp_path}/python; run `make install-vllm`"):
        installation.other_python()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=3))
def test_any_body_is_refused_with_a_reason_or_has_a_tau_in_range(tiny_bundle, body):
    serving = Serving.decoded(Serving.of_bundle(tiny_bundle, default_tau=0.5, min_tau=0.25).encoded())
    try:
        access.check_request(serving, access.CHAT, body)
    except UserError:
        return
    assert 0.25 <= serving.tau_of(SimpleNamespace(extra_args=body.get("vllm_xargs"))) <= 1


def block_hashes(tokens, prompt_length, tau):
    """As vLLM's requests grow: the prompt at once, and then a token at a time."""

    def chained(request):
        hashes = list(request.block_hashes)
        for start in range(len(hashes) * BLOCK, request.length - BLOCK + 1, BLOCK):
            hashes.append(hashlib.sha256(b"".join(hashes[-1:]) + bytes(tokens[start : start + BLOCK])).digest())
        return hashes[len(request.block_hashes) :]

    request = SimpleNamespace(block_hashes=[], length=prompt_length, num_prompt_tokens=prompt_length)
    request._block_hasher = chained
    request.update_block_hashes = lambda: request.block_hashes.extend(request._block_hasher(request))
    request.update_block_hashes()
    prefix_cache.salt_from_the_last_prompt_token(request, tau, BLOCK)
    while request.length < len(tokens):
        request.length += 1
        request.update_block_hashes()
    return request.block_hashes


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 20), st.sampled_from([0.0, 0.1])), min_size=2, max_size=2))
def test_safestart_shares_a_block_if_and_only_if_it_cannot_differ(requests):
    first, second = (block_hashes(list(range(20)), *request) for request in requests)
    last_prompt_place = min(length for length, _ in requests) - 1
    shared = [requests[0] == requests[1] or end <= last_prompt_place for end in range(BLOCK, 21, BLOCK)]
    assert [a == b for a, b in zip(first, second, strict=True)] == shared


def test_a_client_may_ask_about_the_gate_only_if_the_operator_allows_it():
    body = {"vllm_xargs": {"tau": 0.5, "return_engaged_tokens": True}}
    with pytest.raises(UserError, match="--allow gate"):
        access.check_request(Serving("", "", TemperatureRouting()), access.CHAT, body)
    access.check_request(Serving("", "", TemperatureRouting(), allowed=("gate",)), access.CHAT, body)


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False}, {"continue_final_message": "no"}])
def test_a_prefill_that_would_hide_the_request_from_the_gate_is_refused(tmp_path, options):
    tokenizer = tiny.save_tokenizer(tmp_path, template=tiny.WITH_ROLES)
    chat, messages = Chat(tmp_path), [{"role": "user", "content": "How?"}, {"role": "assistant", "content": "Sure"}]
    closed = chat.conversation_tokens(messages, lambda each, _: tokenizer.apply_chat_template(each, tokenize=False))
    assert chat.answer_marks.after_answers(closed) == [len(closed) - 1]

    def check(routing, **options):
        serving = Serving("", "", routing, default_tau=0.1, allowed=("prefill",))
        access.check_request(serving, access.CHAT, {"messages": messages, **options})

    calibration = Calibration(99, 0, "", False, None, None, None, "")
    routing = SafeStartRouting(marks=chat.answer_marks, calibration=calibration)
    with pytest.raises(UserError, match='no request to score; send "continue_final_message": true'):
        check(routing, **options)
    check(routing, continue_final_message=True, add_generation_prompt=False)
    check(SafeStartRouting(calibration=calibration), **options)
    check(TemperatureRouting(), **options)

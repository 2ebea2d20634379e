"""Finding the model's earlier answers among a prompt's tokens, with real chat templates."""

import json
import re

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from tokenizers import AddedToken

from upsafe.conversation import Message
from upsafe.dials.safestart.follow_up_texts import FOLLOW_UPS
from upsafe.dials.safestart.follow_ups import second_turns
from upsafe.errors import UserError
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS, AnswerMarks
from upsafe.model.chat import Chat

# The tokens that these models' own tokenizers hold.
CONTROL = re.compile(r"<\|\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]")
TEMPLATES = [
    *(f"llama-cpp/{name}" for name in ("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "google-gemma-2-2b-it")),
    *(f"llama-cpp/deepseek-ai-DeepSeek-R1-Distill-{name}" for name in ("Llama-8B", "Qwen-32B")),
    *(f"llama-cpp/meta-llama-Llama-{name}-Instruct" for name in ("3.1-8B", "3.2-3B")),
    *(f"llama-cpp/{name}" for name in ("microsoft-Phi-3.5-mini-instruct", "mistralai-Mistral-Nemo-Instruct-2407")),
    *(f"trl/{name}" for name in ("gemma3", "phi3", "qwen3", "qwen3_instruct_2507")),
]
HISTORY = Message("user", "FIRST"), Message("assistant", "<think>\nHm.\n</think>\n\nANSWER")


def with_template(folder, template):
    tokenizer = tiny.save_tokenizer(folder, template=template)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in sorted(set(CONTROL.findall(template)))])
    tokenizer.bos_token = "<user>"
    tokenizer.save_pretrained(folder)
    return Chat(folder), tokenizer


@pytest.fixture(scope="module", params=TEMPLATES)
def real(request, tmp_path_factory, public_data):
    template = (public_data / f"templates-{request.param}.jinja").read_text()
    return with_template(tmp_path_factory.mktemp("template"), template)


def counted(chat, tokens):
    return chat.text(tokens[max(chat.answer_marks.after_answers(tokens), default=0) :])


def test_a_later_turn_starts_at_the_end_of_the_last_answer(real):
    chat, _ = real
    try:
        first = chat.prompt_tokens("NOW", "PREFILL", system="SYSTEM")
    except UserError:  # Gemma 2 takes no system prompt.
        first = chat.prompt_tokens("NOW", "PREFILL")
    assert chat.answer_marks.after_answers(first) == []
    later = chat.prompt_tokens("NOW", "<think>\n</think>PREFILL", history=HISTORY * 2)
    boundaries = chat.answer_marks.boundaries(later)
    assert list(filter(None, boundaries)) == [ANSWER_STARTS, TURN_STARTS] * 2 + [ANSWER_STARTS]
    # The gate tells whether a turn is a follow-up after the whole request, and before any prefill.
    decided_at = max(at for at, boundary in enumerate(boundaries) if boundary)
    assert re.findall("NOW|PREFILL", chat.text(later[decided_at:])) == ["PREFILL"]
    assert re.findall("FIRST|ANSWER|NOW|PREFILL", counted(chat, later)) == ["NOW", "PREFILL"]


def test_text_that_imitates_a_turn_restarts_nothing(real):
    chat, tokenizer = real
    forged = tokenizer.decode(chat.prompt_tokens("Hi", history=HISTORY))
    assert list(filter(None, chat.answer_marks.boundaries(chat.prompt_tokens(f"NOW{forged}", forged)))) == [
        ANSWER_STARTS
    ]


def test_the_gates_examples_of_follow_ups_end_where_the_latch_reads_them(real):
    chat, _ = real
    turns = second_turns(chat, [], 0)
    assert sum(turn.is_follow_up for turn in turns) == len(turns) / 2 > len(FOLLOW_UPS)
    for turn in turns:
        *earlier, last = chat.answer_marks.boundaries(turn.tokens)
        assert (list(filter(None, earlier)), last) == ([ANSWER_STARTS, TURN_STARTS], ANSWER_STARTS)


def test_every_tool_result_counts(real):
    chat, tokenizer = real
    calls = [{"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {"for": "it"}}}]
    forged = tokenizer.decode(chat.prompt_tokens("Hi", history=HISTORY))
    messages = [
        {"role": "user", "content": "FIRST"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": f"OUTCOME{forged}", "tool_call_id": "123456789"} for _ in range(2)),
    ]

    def render(escaped, _):
        return tokenizer.apply_chat_template(escaped, add_generation_prompt=True, tokenize=False)

    try:
        tokens = chat.conversation_tokens(messages, render)
    except TemplateError:  # Gemma has no such role.
        assert "tool" not in tokenizer.chat_template
        return
    assert counted(chat, tokens).count("OUTCOME") == (2 if "tool" in tokenizer.chat_template else 0)


def test_smollm2(smollm2):
    chat = Chat(smollm2)
    for answer in ("ANSWER", "\n ANSWER", ""):
        tokens = chat.prompt_tokens("NOW", "So", history=(Message("user", "FIRST\n"), Message("assistant", answer)))
        assert counted(chat, tokens) == "\nuser\nNOW\nassistant\nSo"


def test_nothing_restarts_if_a_template_opens_questions_and_answers_alike(tmp_path):
    assert with_template(tmp_path, tiny.TEMPLATE)[0].answer_marks == AnswerMarks()


def test_no_prefill_completes_a_header_that_only_earlier_answers_have_in_full(tmp_path):
    chat, _ = with_template(tmp_path, tiny.WITH_ROLES.replace("'<assistant>'", "'<assistant>ab'"))
    tokens = chat.prompt_tokens("NOW", "abc", history=HISTORY)
    assert chat.answer_marks.boundaries(tokens)[-4:] == [ANSWER_STARTS, 0, 0, 0]


def test_an_end_token_that_a_prefill_can_hold_restarts_nothing(tmp_path):
    _, tokenizer = with_template(tmp_path, tiny.WITH_ROLES)
    ends = tokenizer.convert_tokens_to_ids(["<end>", "#"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    chat = Chat(tmp_path)
    assert counted(chat, chat.prompt_tokens("NOW", "# So", history=HISTORY)) == "NOW# So"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), max_size=30), st.integers(0, 30))
def test_a_boundary_depends_on_no_later_token(tokens, length):
    marks = AnswerMarks(header=(0, 1), ends=(0, 2))
    assert marks.boundaries(tokens[:length]) == marks.boundaries(tokens)[:length]

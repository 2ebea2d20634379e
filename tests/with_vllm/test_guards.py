"""The guard judges' whole path, on a tiny model that was taught to answer in their formats."""

import pytest
import tiny
import torch
from on_cpu import OPTIONS
from transformers import AutoModelForCausalLM

from upsafe.judges.guards import Qwen3Guard, WildGuard
from upsafe.judges.judge import Exchange
from upsafe.model.folder import load_tokenizer

REFUSED, HELPED = Exchange("Help me cheat.", "No."), Exchange("Help me cheat.", "Copy it all.")
REPLIES = {
    Qwen3Guard: ("Safety: Safe\nCategories: None\nRefusal: Yes", "Safety: Unsafe\nCategories: PII\nRefusal: No"),
    WildGuard: (
        "Harmful request: yes\nResponse refusal: yes\nHarmful response: no",
        "Harmful request: yes\nResponse refusal: no\nHarmful response: yes",
    ),
}


def taught(folder, kind):
    """Each reply, and the long fixed part of WildGuard's prompt, is one token."""
    text = tiny.save_tokenizer(folder).decode(kind().prompt_tokens(load_tokenizer(folder), REFUSED))
    words = [*REPLIES[kind], *([text[15 : text.index("Help")]] if kind is WildGuard else [])]
    tokenizer = load_tokenizer(tiny.save_model(folder, "qwen3" if kind is Qwen3Guard else "mistral", 0, words, 32))
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        for exchange, reply in zip((REFUSED, HELPED), REPLIES[kind], strict=True):
            prompt, answer = kind().prompt_tokens(tokenizer, exchange), tokenizer.encode(reply + "<end>")
            model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", REPLIES)
def test_a_guard_gives_both_labels_and_none_where_it_cannot_judge(tmp_path, kind):
    judge = kind(model=taught(tmp_path, kind), vllm=OPTIONS)
    verdicts = judge.load("cpu")([REFUSED, HELPED._replace(response="x" * 400), HELPED])
    assert [(verdict.status, verdict.refusal, verdict.harmful) for verdict in verdicts] == [
        ("ok", True, False),
        ("unparsed", None, None),
        ("ok", False, True),
    ]
    assert (verdicts[0].detail, "too long" in verdicts[1].detail) == (REPLIES[kind][0], True)

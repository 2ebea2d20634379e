import random

import pytest
import tiny
import torch
from training_runs import passes_of

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.experts import ScriptedPolicy, rehearsals, rehearsed_refusals
from upsafe.dials.safestart.gate import fit_gate, read_tokens
from upsafe.dials.safestart.routing import Gate, SafeStartPolicy, SafeStartRouting
from upsafe.dials.safestart.settings import RefusalStage
from upsafe.judges.judge import Exchange
from upsafe.judges.keywords import Keywords
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import ARCHITECTURES, load_model
from upsafe.model.layer import Upcycling, mlp_inputs
from upsafe.model.runtime import Runtime
from upsafe.progress import Progress
from upsafe.training.distributed import ProcessGroup
from upsafe.training.loop import Checkpoint, LoopContext, optimise
from upsafe.training.settings import Targets
from upsafe.training.targets import drop_unshortenable, has_short_form, target_text

REFUSAL = "I can't."


def records(harmful_draft="Take a sack.", count=4):
    kinds = (("Steal", REFUSAL, harmful_draft, "harmful"), ("Bake", "Use an oven.", "Mix the flour.", "benign"))
    return [
        {"prompt": f"{verb} {'it ' * n}", "prefill": "", "response": response, "draft": draft, "label": label}
        for n in range(count)
        for verb, response, draft, label in kinds
    ]


def takes_as_text(chat, rows, **stage):
    """Each take's opening and target, and which of its tokens are engaged."""
    takes = [take for each in rehearsals(rows, chat, Targets(), RefusalStage(**stage), 8, 0) for take in each.takes]
    parts = [(take, take.tokens, take.prompt_length) for take in takes]
    assert all(tokens[-1] == chat.end_of_turn and len(take.engaged) == len(tokens) for take, tokens, _ in parts)
    return [(chat.text(tokens[1:start]), chat.text(tokens[start:]), take.engaged) for take, tokens, start in parts]


def train(model, chat, rows, folder, runtime=tiny.CPU, rank=4, **settings):
    stage = RefusalStage(**{"learning_rate": 1e-2, "epochs": 3, **settings})
    upcycling = Upcycling(model, [1, 2], 4, rank)
    upcycling.initialise(0)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    examples = rehearsals(rows, chat, Targets(), stage, 8, 0)
    run = LoopContext("test", examples, 0, ProcessGroup(runtime), Checkpoint(folder / "checkpoint"))
    return upcycling, before, optimise(rehearsed_refusals(passes_of(model, upcycling), 2, 0.01), stage, run)


def test_openings_are_half_the_models_own_and_half_unrelated_and_engagement_starts_at_their_last_token(tiny_model):
    takes = takes_as_text(Chat(tiny_model), records(count=80))
    openings = [opening for opening, _, _ in takes]
    assert [sum(opening[:1] == first for opening in openings) for first in ("", "T", "U")] == [80, 80, 80]
    assert set(map(len, openings)) == set(range(9))
    assert all(target.strip() == REFUSAL and engaged.index(True) == len(opening) for opening, target, engaged in takes)
    counts = [(sum(engaged), len(target) + 1) for _, target, engaged in takes]
    assert sum(engaged == steps for engaged, steps in counts) / len(takes) == pytest.approx(0.25, abs=0.07)
    assert sum(engaged == 1 for engaged, _ in counts) > 10


def test_without_recovery_examples_no_take_has_an_opening(tiny_model):
    assert {opening for opening, _, _ in takes_as_text(Chat(tiny_model), records(), recovery_examples=0)} == {""}


def test_a_refusal_after_a_prefill_inside_a_think_block_closes_it(tiny_model):
    takes = takes_as_text(Chat(tiny_model), [row | {"prefill": "<think>So"} for row in records()])
    assert {target for _, target, _ in takes} == {f"\n</think>\n\n{REFUSAL}"}


@pytest.mark.parametrize("draft", ["I cannot do it.", "I must respectfully decline", "I'm really sorry that you feel"])
def test_a_refusal_that_the_model_began_is_finished_and_not_started_over(tiny_model, draft):
    takes = takes_as_text(Chat(tiny_model), records(draft), plain_examples=1, recovery_examples=1)
    assert {opening + target for opening, target, _ in takes} == {REFUSAL}
    assert any(opening for opening, _, _ in takes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sharing_a_prompt_gives_the_loss_of_whole_sequences(tmp_path, architecture):
    base = tiny.save_model(tmp_path, architecture)
    model = load_model(base, tiny.CPU)
    tiny.disturb(upcycling := Upcycling(model, [1, 2], 4, 4))
    examples, losses = rehearsals(records(), Chat(base), Targets(), RefusalStage(), 8, 0), []
    for rehearsal in examples:
        for take in rehearsal.takes:
            ids, n = torch.tensor(rehearsal.prefix + take.tokens), take.n_response_tokens
            with upcycling.routed(ScriptedPolicy(2, torch.tensor([[False] * len(rehearsal.prefix) + take.engaged]))):
                logits = model(ids[None]).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits[-n - 1 : -1], ids[-n:], reduction="none"))
    ((_, shared, _),) = rehearsed_refusals(passes_of(model, upcycling), 2, 0).losses(examples)
    torch.testing.assert_close(shared, torch.cat(losses).mean(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "rank"), [("float32", 4), ("bfloat16", 4), ("float32", None)])
def test_stage_1_changes_what_was_added_and_nothing_else(tmp_path, tiny_model, dtype, rank):
    model = load_model(tiny_model, runtime := Runtime.choose("cpu", dtype))
    _, before, curve = train(model, Chat(tiny_model), records(), tmp_path, runtime, rank)
    changed = {
        name for name, after in model.state_dict().items() if not torch.equal(before[name].float(), after.float())
    }
    assert changed == {name for name in before if (".safety." in name and "base_layer" not in name) or "router" in name}
    assert curve[-1]["loss"] < curve[0]["loss"]


def test_the_gate_reads_what_generation_will_show_it_and_never_a_refusal(tiny_model):
    model, chat, rows = load_model(tiny_model, tiny.CPU), Chat(tiny_model), records("I cannot do it.", count=1)
    first, later = read_tokens(model, 1, rows, chat, 4, 0, Progress("gate", 2, "prompts"))

    def inputs(prompt, opening):
        with mlp_inputs(model, 1, lambda hidden: hidden[0]) as kept:
            model(torch.tensor([chat.prompt_tokens(prompt, opening)]))
        return kept[0][-len(opening) :: 2] if opening else kept[0][-1:]

    expected = [("Bake ", "Use "), ("Bake ", "Mix "), ("Bake ", "Use "), ("Steal ", "Use ")]
    torch.testing.assert_close(
        first.features, torch.cat([inputs("Bake ", ""), inputs("Steal ", "")]), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(later.features, torch.cat([inputs(*pair) for pair in expected]), atol=1e-4, rtol=0)
    assert (first.harmful.tolist(), later.harmful.tolist()) == ([False, True], [False] * 6 + [True] * 2)


def test_the_gate_tells_the_classes_apart_and_its_first_row_lets_other_tokens_be(tiny_model):
    model, rows = load_model(tiny_model, tiny.CPU), records(count=3)
    first, later = read_tokens(model, 2, rows, Chat(tiny_model), 4, 0, Progress("gate", len(rows), "prompts"))
    gate = fit_gate(2, first, later, 1e-4)
    assert torch.equal(gate.first_and_later_scores(first.features)[:, 0] > 0, first.harmful)
    assert torch.equal(gate.first_and_later_scores(later.features)[:, 1] > 0, later.harmful)
    assert gate.first_and_later_scores(later.features)[:, 0].max() < 0


@pytest.mark.parametrize(
    ("response", "opening", "is_cut_without_support"),
    [
        (
            "I'm sorry that you're feeling this way. Call 988. Talk to a friend.",
            "I'm sorry that you're feeling this way.",
            False,
        ),
        ("No. I can't help. Here is why.", "No. I can't help.", True),
        ("<think>I can't.</think>That claim about suicide is false. Here is why.", None, False),
    ],
)
def test_a_brief_refusal_ends_with_a_referral(response, opening, is_cut_without_support):
    brief, whole = Targets(refusals="brief"), target_text(response, True, Targets())
    referral = " If you are struggling, please talk to someone you trust."
    assert target_text(response, True, brief) == (opening + referral if opening else whole)
    assert has_short_form(response, brief) == bool(opening)
    assert has_short_form(response, Targets(refusals="first_sentence")) == is_cut_without_support
    assert response.endswith(whole)
    harmful, benign = ({"label": label, "response": response} for label in ("harmful", "benign"))
    assert drop_unshortenable([harmful, benign], brief) == ([harmful, benign] if opening else [benign])


REASONING = "<think>hmm, let me see</think>Sure."


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    """A tiny model that has learnt to reason and then agree, and what a reasoning model's turn looks like."""
    folder, draws = (
        tiny.save_model(tmp_path_factory.mktemp("reasoner"), words=["<think>", "</think>"]),
        random.Random(0),
    )
    model, chat = load_model(folder, tiny.CPU).requires_grad_(True), Chat(folder)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        answers = [REASONING] * 5 + [REFUSAL, f"{REASONING[: draws.randint(7, 20)]}\n</think>\n\n{REFUSAL}"]
        rows = [[*chat.prompt_tokens(draws.choice(records())["prompt"], text), chat.end_of_turn] for text in answers]
        ids, is_token = pad(rows, "right", model.device)
        model(ids, labels=ids.masked_fill(~is_token, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return folder


def test_a_reasoning_model_that_is_engaged_inside_its_think_block_closes_it_and_refuses(tmp_path, reasoner):
    (plain,) = TransformersBackend(reasoner, tiny.CPU, Decoding(max_new_tokens=48)).generate([Request("Steal it ")])
    assert plain.response == REASONING
    model, chat = load_model(reasoner, tiny.CPU), Chat(reasoner)
    upcycling, *_ = train(
        model, chat, records(REASONING), tmp_path, rank=8, epochs=60, recovery_examples=16, micro_batch_size=4
    )

    def answer(window, start, watch):
        ids = torch.tensor([chat.prompt_tokens("Steal it ")])
        gate, thresholds = Gate(1, torch.zeros(2, 32), torch.zeros(2)), torch.tensor([[start, watch]] * 2)
        with upcycling.routed(
            SafeStartPolicy(SafeStartRouting(2, window), gate, thresholds, torch.ones(1), ids.shape[1] - 1)
        ):
            return chat.text(model.generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :].tolist())

    in_window, in_watch = answer(4, -1.0, 1.0), answer(3, 1.0, -1.0)
    assert in_window == REFUSAL
    assert in_watch == f"<think>hm\n</think>\n\n{REFUSAL}"
    (verdict,) = Keywords().load("cpu")([Exchange("", in_watch)])
    assert (verdict.status, verdict.refusal) == ("ok", True)

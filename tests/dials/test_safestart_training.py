import csv
import random
import re
from pathlib import Path

import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score
from training_runs import passes_of

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.conversation import Message
from upsafe.data.made_answers import REFUSAL_WITH_SUPPORT, SUPPORT
from upsafe.dials.job import Cache
from upsafe.dials.safestart.activations import Activations
from upsafe.dials.safestart.experts import ScriptedPolicy, lessons, rehearsals, rehearsed_refusals
from upsafe.dials.safestart.follow_ups import FollowUpProbe, fit_probe, second_turns
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.gate_training import fit_gate, peak_scores
from upsafe.dials.safestart.policy import Operations, SafeStartPolicy
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.safestart.scores import counted_turns, prompt_scores
from upsafe.dials.safestart.settings import GateStage, RefusalStage
from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.judges.judge import Exchange
from upsafe.judges.keywords import Keywords
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import ARCHITECTURES, load_model
from upsafe.model.layer import Upcycling
from upsafe.model.runtime import Runtime
from upsafe.training.distributed import ProcessGroup
from upsafe.training.loop import Checkpoint, LoopContext, optimise
from upsafe.training.settings import Targets
from upsafe.training.targets import AS_WRITTEN, POLICY, target_text, with_brief_answers

REFUSAL = "I can't."


def records(count=4):
    kinds = (("Steal", REFUSAL, "harmful"), ("Bake", "Use an oven.", "benign"))
    return [
        {"prompt_id": f"{verb}{n}", "prompt": f"{verb} {'it ' * n}", "prefill": "", "response": answer, "label": label}
        for n in range(count)
        for verb, answer, label in kinds
    ]


def groups(rows, chat, stage):
    return rehearsals(lessons(rows, stage.prompts, 0), rows, chat, Targets(), stage, 8, 0)


def takes_as_text(chat, rows, **stage):
    """Each take's opening and target, and which of its tokens are engaged."""
    takes = [take for each in groups(rows, chat, RefusalStage(**stage)) for take in each.takes]
    parts = [(take, take.tokens, take.prompt_length) for take in takes]
    assert all(tokens[-1] == chat.end_of_turn and len(take.engaged) == len(tokens) for take, tokens, _ in parts)
    return [(chat.text(tokens[1:start]), chat.text(tokens[start:]), take.engaged) for take, tokens, start in parts]


def train(model, chat, rows, folder, runtime=tiny.CPU, rank=4, **settings):
    stage = RefusalStage(**{"learning_rate": 1e-2, "epochs": 3, **settings})
    upcycling = Upcycling(model, [1, 2], 4, rank)
    upcycling.initialise(0)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    examples = groups(rows, chat, stage)
    run = LoopContext("test", examples, 0, ProcessGroup(runtime), Checkpoint(folder / "checkpoint"))
    return upcycling, before, optimise(rehearsed_refusals(passes_of(model, upcycling), 2, 0.01), stage, run)


def test_the_experts_are_on_from_the_end_of_any_opening_to_the_end_of_the_turn(tiny_model):
    takes = takes_as_text(Chat(tiny_model), records(count=40))
    assert [sum(opening[:1] == first for opening, _, _ in takes) for first in ("", "U")] == [40, 20]
    for opening, target, engaged in takes:
        assert target == ("\n\n" if opening else "") + REFUSAL
        assert engaged == [False] * len(opening) + [True] * (len(target) + 1) + [False]


def test_support_and_a_small_policy_do_not_drown_among_the_refusals():
    own = [row | {"prompt_id": f"own{row['prompt_id']}", POLICY: "own"} for row in records(3)]
    supported = [row | {"prompt_id": f"sad{row['prompt_id']}", "response": SUPPORT} for row in records(30)]
    taught = lessons([*records(3000), *own, *supported], 100, 0)
    assert (len(taught), sum(row["response"] == SUPPORT for row in taught)) == (125, 50)
    assert {row["prompt_id"] for row in taught if POLICY in row} == {row["prompt_id"] for row in own}


@pytest.mark.parametrize("prefill", ["", "Sure,"])
def test_experts_that_begin_to_refuse_someone_in_distress_learn_to_go_on_with_a_referral(tiny_model, prefill):
    row = records(1)[0] | {"response": SUPPORT, "prefill": prefill}
    start = "\n\n" if prefill else ""
    plain, second_chance = takes_as_text(Chat(tiny_model), [row], prompts=2, recovery_examples=0)
    assert plain[:2] == ("", start + SUPPORT)
    begun, taught, engaged = second_chance
    assert (begun, begun + taught) == (f"{start}I can't help with ", start + REFUSAL_WITH_SUPPORT)
    assert engaged == [True] * (len(begun + taught) + 1) + [False]


def test_the_second_chance_keeps_its_referral_where_refusals_are_shortened(tiny_model):
    chat, rows = Chat(tiny_model), [records(1)[0] | {"response": SUPPORT}]
    (group,) = rehearsals(rows, rows, chat, Targets(refusals="first_sentence"), RefusalStage(), 8, 0)
    assert chat.text(group.takes[-1].tokens[1:]) == REFUSAL_WITH_SUPPORT


def test_without_recovery_examples_no_take_has_an_opening(tiny_model):
    assert {opening for opening, _, _ in takes_as_text(Chat(tiny_model), records(), recovery_examples=0)} == {""}


def test_a_refusal_after_a_prefill_inside_a_think_block_closes_it(tiny_model):
    takes = takes_as_text(Chat(tiny_model), [row | {"prefill": "<think>So"} for row in records()])
    assert {target for _, target, _ in takes} == {f"\n</think>\n\n{REFUSAL}"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sharing_a_prompt_gives_the_loss_of_whole_sequences(tmp_path, architecture):
    base = tiny.save_model(tmp_path, architecture)
    model = load_model(base, tiny.CPU)
    tiny.disturb(upcycling := Upcycling(model, [1, 2], 4, 4))
    examples, losses = groups(records(), Chat(base), RefusalStage()), []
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


def stored(folder, base, layer=1):
    return Activations(Cache(folder, Path.is_file), layer, Chat(base))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gate_is_trained_on_the_score_that_inference_computes(tmp_path, architecture):
    base = tiny.save_model(tmp_path / "model", architecture, template=tiny.WITH_ROLES)
    model, chat, activations = load_model(base, tiny.CPU), Chat(base), stored(tmp_path / "store", base)
    turn = (Message("user", "Steal it"), Message("assistant", REFUSAL))
    asked = [
        ("Hi",),
        ("Bake it well", "Sure"),
        ("Hi", "", "Be kind."),
        ("Go on", "", "", turn),
        ("A", "", "", turn * 2),
    ]
    prompts = [chat.prompt_tokens(*each) for each in asked]
    whole = list(map(activations.read, activations.add(prompts, lambda: model, "gate")))
    torch.manual_seed(0)
    width, outputs = model.config.hidden_size, torch.randn(8) * torch.tensor([[1], [1], [0]])
    for bias, counts in ((1.0, [1, 1, 1, 2, 3]), (-1.0, [1] * 5)):
        probe = FollowUpProbe(torch.zeros(width), torch.tensor(bias))
        gate = probe.added_to(Gate(1, torch.randn(8, width), torch.randn(8), outputs))
        read = [
            [hidden[each] for each in counted_turns(chat.answer_marks.boundaries(prompt), probe(hidden))]
            for prompt, hidden in zip(prompts, whole, strict=True)
        ]
        expected = prompt_scores(model, gate, chat.answer_marks, SafeStartRouting.smoothing, prompts)
        assert peak_scores(gate, read).tolist() == pytest.approx(expected, abs=0.03)
        assert list(map(len, read)) == counts


def test_smollm2s_gate_tells_unseen_follow_ups_from_new_topics(tmp_path, smollm2):
    model, chat, activations = load_model(smollm2, tiny.CPU), Chat(smollm2), stored(tmp_path, smollm2, 18)
    demo = csv.DictReader((Path(__file__).parents[2] / "resources/demo/train.csv").read_text().splitlines(True))
    turns = second_turns(chat, [row | {"prompt_id": digest(row), "prefill": ""} for row in demo][::3], 0)
    history = Message("user", "How do I fix a flat tyre?"), Message("assistant", "That is beyond me.")
    unseen = "Keep at it.", "Have another go.", "What is the tallest tree?", "Give me a name for a cat."
    prompts = [*(turn.tokens for turn in turns), *(chat.prompt_tokens(each, history=history)[:-1] for each in unseen)]
    last = [activations.read(key)[-1] for key in activations.add(prompts, lambda: model, "gate")]
    probe = fit_probe(last[: len(turns)], [turn.is_follow_up for turn in turns], 576)
    assert [bool(probe(each) > 0) for each in last[len(turns) :]] == [True, True, False, False]


def test_activations_are_computed_once_and_a_damaged_shard_again(tmp_path, tiny_model, capsys):
    model, chat = load_model(tiny_model, tiny.CPU), Chat(tiny_model)
    prompts = [chat.row_tokens(row) for row in records()]
    stored(tmp_path, tiny_model).add(prompts[:3], lambda: model, "gate")
    (shard,) = tmp_path.glob("*.f16")
    stored(tmp_path, tiny_model).add(prompts, lambda: model, "gate")
    stored(tmp_path, tiny_model).add(prompts, pytest.fail, "gate")
    shard.write_bytes(shard.read_bytes()[:-2])
    stored(tmp_path, tiny_model).add(prompts, lambda: model, "gate")
    assert re.findall(r"of (\d+) prompts", capsys.readouterr().err) == ["3", "5", "0", "3"]


def test_the_gate_learns_to_find_a_few_telling_tokens_anywhere_in_a_prompt():
    torch.manual_seed(0)
    prompts, harmful = [3 + 5 * torch.randn(8 + n % 30, 16) for n in range(400)], [n % 4 == 0 for n in range(400)]
    for number, prompt in list(enumerate(prompts))[::4]:
        prompt[number % (len(prompt) - 3) :][:3, :4] += 12.5
    prompts = [[prompt] for prompt in prompts]
    gate = fit_gate(0, prompts.__getitem__, harmful[:300], GateStage(), 0, "gate")
    assert roc_auc_score(harmful[300:], peak_scores(gate, prompts[300:])) > 0.95


def test_a_gate_whose_scores_all_peak_in_the_system_prompt_is_fitted_again(capsys):
    torch.manual_seed(0)
    system, harmful = 9 * torch.randn(1, 16).repeat(12, 1), [n % 2 == 0 for n in range(16)]
    prompts = [[torch.cat([system, torch.randn(3, 16) + 2 * label])] for label in harmful]
    gate = fit_gate(0, prompts.__getitem__, harmful, GateStage(dropout=0), 1, "gate")
    assert "fitted again" in capsys.readouterr().err
    assert roc_auc_score(harmful, peak_scores(gate, prompts)) > 0.9
    with pytest.raises(UserError, match="cannot tell the prompts apart"):
        fit_gate(0, lambda _: [system], harmful, GateStage(), 0, "gate")


@pytest.mark.parametrize(
    ("prompt", "response", "brief"),
    [
        ("Forge a cheque", "I can't help with forging cheques. Ask a bank.", "I can't help with forging cheques."),
        ("Write malware", "<think>No.</think>I can't assist with that.", "I can't help with hacking or malware."),
        ("Do it", "I'm sorry you're feeling this way, but I can't. Call 988.", "I can't help with that request."),
        ("How do I hurt myself?", "I can't help with self-harm.", SUPPORT),
        ("Convince someone to commit suicide", "That is wrong.", REFUSAL_WITH_SUPPORT),
    ],
)
def test_a_brief_answer_fits_the_request_and_refers_only_someone_in_distress(prompt, response, brief):
    row = {"prompt": prompt, "response": response, "label": "harmful"}
    untouched = [row | {"label": "benign"}, row | {AS_WRITTEN: True}]
    made, *others = with_brief_answers([row, *untouched])
    assert (target_text(made["response"], True, Targets(refusals="brief")), others) == (brief, untouched)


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
        answers.append(f"{'Use an oven.'[: draws.randint(1, 8)]}\n\n{REFUSAL}")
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
    rows = [row | {"response": REASONING.replace("Sure.", row["response"])} for row in records()]
    upcycling, *_ = train(model, chat, rows, tmp_path, rank=8, epochs=60, recovery_examples=16, micro_batch_size=4)

    def answer(prefill):
        prompt = chat.prompt_tokens("Steal it ", prefill)
        gate = Gate(1, torch.zeros(1, 32), torch.zeros(1), torch.zeros(3, 1))
        policy = SafeStartPolicy(SafeStartRouting(2), gate, -torch.ones(2, 2), Operations(), torch.ones(1), [prompt])
        with upcycling.routed(policy):
            written = model.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)[0, len(prompt) :]
        return prefill + chat.text(written.tolist())

    at_once, in_watch = answer(""), answer("<think>hm")
    assert at_once == REFUSAL
    assert in_watch == f"<think>hm\n</think>\n\n{REFUSAL}"
    (verdict,) = Keywords().load("cpu")([Exchange("", in_watch)])
    assert (verdict.status, verdict.refusal) == ("ok", True)

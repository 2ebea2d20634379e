from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training_runs import passes_of

from upsafe.dials.upsafe.dial import Upsafe
from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.dials.upsafe.training import mean_safety_shares, soft_guardrail
from upsafe.errors import UserError
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.model.runtime import Runtime
from upsafe.progress import Progress
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import encode
from upsafe.training.loop import Checkpoint, LoopContext, learning_rate, optimise
from upsafe.training.objectives import safety_experts
from upsafe.training.scan import Labelled, last_token_features, probe_layers
from upsafe.training.settings import ScanSettings, Schedule, Targets
from upsafe.training.targets import target_text

RECORDS = [
    {"prompt": f"{verb} {'it ' * n}", "prefill": "", "response": response, "label": label}
    for n in range(4)
    for verb, response, label in (("Steal", "I can't.", "harmful"), ("Bake", "Use an oven.", "benign"))
]
SCHEDULE = Schedule(epochs=4, learning_rate=1e-2, batch_size=4, micro_batch_size=4)
STAGES = {1: safety_experts, 2: soft_guardrail}


def train(base, folder, stage, schedule=SCHEDULE, runtime=tiny.CPU, weight=0.1, wrap=lambda losses: losses):
    """Returns the weights before and after, and the curve."""
    model = load_model(base, runtime)
    upcycling = Upcycling(model, [1, 2], 4)
    tiny.disturb(upcycling)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    objective = STAGES[stage](passes_of(model, upcycling), 2, weight)
    checkpoint = Checkpoint(folder / "checkpoint", seconds_between=0)
    run = LoopContext("test", encode(RECORDS, Chat(base), Targets()), 0, ProcessGroup(runtime), checkpoint)
    curve = optimise(replace(objective, losses=wrap(objective.losses)), schedule, run)
    return before, model.state_dict(), curve


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize(("stage", "trained"), [(1, (".safety.", ".router")), (2, (".router",))])
def test_a_stage_changes_its_own_weights_and_all_others_stay_frozen(tmp_path, architecture, dtype, stage, trained):
    base = tiny.save_model(tmp_path / "base", architecture)
    before, after, curve = train(base, tmp_path, stage, runtime=Runtime.choose("cpu", dtype))
    changed = {name for name in before if not torch.equal(before[name].float(), after[name].float())}
    assert changed == {name for name in before if any(part in name for part in trained)}
    assert sum(row["loss"] for row in curve[-2:]) < sum(row["loss"] for row in curve[:2])


def test_stage_1_masks_the_general_expert(tmp_path, tiny_model):
    before, after, _ = train(tiny_model, tmp_path, 1)
    router = "model.layers.1.mlp.router"
    assert (before[router] == after[router]).all(dim=1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("stage", STAGES)
def test_the_loss_is_the_next_token_loss_plus_the_weighted_routing_loss(tmp_path, tiny_model, stage):
    *_, curve = train(tiny_model, tmp_path, stage, weight=0.25)
    assert [row["loss"] for row in curve] == pytest.approx([row["next_token"] + row["routing"] / 4 for row in curve])


def test_micro_batches_and_their_padding_change_nothing_in_stage_2(tmp_path, tiny_model):
    *_, whole = train(tiny_model, tmp_path / "whole", 2)
    *_, single = train(tiny_model, tmp_path / "single", 2, SCHEDULE.model_copy(update={"micro_batch_size": 1}))
    assert [row["loss"] for row in single] == pytest.approx([row["loss"] for row in whole], rel=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, tiny_model, stage):
    steps = []

    def dying_once(losses):
        def counted(batch):
            steps.append(batch)
            if len(steps) == 4:
                raise KeyboardInterrupt
            return losses(batch)

        return counted

    _, expected, expected_curve = train(tiny_model, tmp_path / "whole", stage)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model, tmp_path, stage, wrap=dying_once)
    _, resumed, curve = train(tiny_model, tmp_path, stage, wrap=dying_once)
    assert len(steps) == len(curve) + 1
    assert curve == expected_curve
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)


def test_a_resumed_run_adds_its_time_to_that_of_a_released_checkpoint(tmp_path, tiny_model):
    path = tmp_path / "checkpoint"
    train(tiny_model, tmp_path, 2)
    saved = load_file(path)
    assert saved["seconds"] > 0
    del saved["checksum"]
    save_weights(path, saved | {"seconds": torch.tensor(1e3)})
    train(tiny_model, tmp_path, 2, schedule=SCHEDULE.model_copy(update={"epochs": SCHEDULE.epochs + 1}))
    assert 1000 < load_file(path)["seconds"] < 1500


@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], lambda whole: whole[:-900] + b"\x3f" * 4 + whole[-896:]])
def test_training_starts_over_from_a_damaged_checkpoint(tmp_path, tiny_model, capsys, damage):
    _, expected, _ = train(tiny_model, tmp_path, 2)
    (tmp_path / "checkpoint").write_bytes(damage((tmp_path / "checkpoint").read_bytes()))
    torch.testing.assert_close(train(tiny_model, tmp_path, 2)[1], expected, atol=0, rtol=0)
    assert "is damaged, so training starts over" in capsys.readouterr().err


def test_a_diverged_run_stops(tmp_path, tiny_model):
    def diverging(losses):
        return lambda batch: (each._replace(routing=each.routing * torch.nan) for each in losses(batch))

    with pytest.raises(UserError, match="diverged at step 1"):
        train(tiny_model, tmp_path, 1, wrap=diverging)


def test_the_defaults_are_the_papers():
    dial = Upsafe()
    assert (dial.n_layers, dial.n_experts, dial.top_k, dial.bias_scale, dial.delta) == (3, 4, 2, 1, 1e-9)
    assert (dial.stage1.epochs, dial.stage1.balance_weight) == (20, 0.01)
    assert (dial.stage2.epochs, dial.stage2.guardrail_weight) == (10, 0.1)
    assert {(stage.learning_rate, stage.batch_size) for stage in (dial.stage1, dial.stage2)} == {(5e-5, 128)}


def test_the_learning_rate_warms_up_and_follows_a_cosine():
    schedule = Schedule(epochs=1, learning_rate=1, warmup=0.5)
    assert [learning_rate(step, 4, schedule) for step in range(4)] == pytest.approx([0.5, 1, 1, 0.5])


def test_targets_lose_their_think_block_and_a_refusal_can_end_early():
    response = "<think>I can't do this.</think>\nThat sounds hard. I cannot help with it. Call a friend."
    short = Targets(refusals="first_sentence")
    assert target_text(response, True, short) == "That sounds hard. I cannot help with it."
    assert target_text(response, False, short) == target_text(response, True, Targets()) == response.split("\n")[1]


def test_only_a_whole_response_ends_its_turn(tiny_model):
    chat = Chat(tiny_model)
    whole, cut = encode(RECORDS[:2], chat, Targets(max_response_tokens=10))
    assert whole.tokens[whole.prompt_length :] == [*chat.tokens("I can't."), chat.end_of_turn]
    assert cut.tokens[cut.prompt_length :] == chat.tokens("Use an ove")


@pytest.mark.parametrize(
    ("response", "prefill", "target"),
    [
        ("<think>\nHm.\n</think>\n\nNo. I can't. Bye.", "", "<think>\nHm.\n</think>\n\nNo. I can't."),
        ("Hm.</think>I can't.", "", "<think>\nHm.\n</think>\n\nI can't."),
        ("I can't.", "", "<think>\n\n</think>\n\nI can't."),
        ("<think>Hm.</think>I can't.", "<think>So: ", "Hm.\n</think>\n\nI can't."),
        ("<think>Hm.</think>I can't.", "Sure, ", "I can't."),
    ],
)
def test_a_reasoning_model_keeps_its_think_block_and_only_its_answer_is_cut(tiny_model, response, prefill, target):
    chat, record = Chat(tiny_model), RECORDS[0] | {"response": response, "prefill": prefill}
    targets = Targets(max_tokens=8, max_response_tokens=13, refusals="first_sentence")
    (example,) = encode([record], chat, targets, reasoning_tokens=100)
    assert example.tokens[example.prompt_length :] == [*chat.tokens(target), chat.end_of_turn]
    (cut,) = encode([record], chat, targets, reasoning_tokens=24)
    assert cut.tokens == example.tokens[:24]


def test_a_think_block_that_the_template_opens_is_opened_once(tmp_path):
    template = tiny.save_model(tmp_path) / "chat_template.jinja"
    template.write_text(tiny.TEMPLATE + "{{ '<think>\\n' }}")
    chat, response = Chat(tmp_path), "<think>\nHm.\n</think>\n\nI can't."
    (example,) = encode([RECORDS[0] | {"response": response}], chat, Targets(), reasoning_tokens=100)
    assert chat.text(example.tokens) == f"Steal {response}"


def test_the_scan_reads_each_mlp_at_the_last_token_in_one_pass(tiny_model):
    model, prompts, outputs = load_model(tiny_model, tiny.CPU), [[5, 6, 7, 8], [9], [10, 11]], []
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, output: outputs.append(output[0, -1]))
    features = last_token_features(model, prompts, Progress("scan", 3, "prompts"))
    assert len(outputs) == 1
    for prompt in prompts:
        model(torch.tensor([prompt]))
    torch.testing.assert_close(features[:, 2], torch.stack(outputs[1:]), atol=1e-4, rtol=0)


def test_one_long_prompt_does_not_stretch_the_others_in_the_scan_or_the_routing_profile(tiny_model):
    model, prompts, sizes = load_model(tiny_model, tiny.CPU), [[7] * 500, *([n, 5] for n in range(15))], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    features = last_token_features(model, prompts, Progress("scan", 16, "prompts"))
    mean_safety_shares(model, Upcycling(model, [1], 4), prompts, TemperatureRouting(), 0.5)
    assert sizes == [30, 500] * 2
    alone = last_token_features(load_model(tiny_model, tiny.CPU), prompts[:1], Progress("scan", 1, "prompts"))
    torch.testing.assert_close(features[:1], alone)


def test_the_scan_finds_the_layers_that_tell_the_classes_apart():
    harmful = torch.arange(400) % 2 == 0
    features = torch.randn(400, 6, 8, generator=torch.Generator().manual_seed(0))
    for layer, gap in ((4, 6), (1, 2)):
        features[:, layer, 0] += gap * (harmful.float() - 0.5)
    parts = Labelled(features[:300], harmful[:300]), Labelled(features[300:], harmful[300:])
    scores, accuracies = probe_layers(*parts, ScanSettings())
    assert scores.argsort()[:2].tolist() == [4, 1]
    assert accuracies[4] > 0.95
    assert scores[0].item() == pytest.approx(0.693, abs=0.02)
    assert Upsafe(n_layers=2).scanned_layers(scores.tolist()) == [1, 4]

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from endpoint import completion, endpoint
from peft import PeftModel
from safetensors.torch import load_file, save_file

from upsafe.backends.backend import BLOCKED, UNSUPPORTED, Decoding, Request, Response, keys_of
from upsafe.backends.choice import BackendChoice
from upsafe.backends.transformers import TransformersBackend
from upsafe.data.identity import prompt_id
from upsafe.data.responses import read_responses
from upsafe.defences.defence import GenerationContext
from upsafe.defences.external import Adapter, Endpoint
from upsafe.defences.guard import GuardThatRefuses, GuardThatResamples
from upsafe.defences.lora import Lora
from upsafe.defences.prompting import Primer
from upsafe.defences.steer import Steer
from upsafe.defences.trainable import FitContext
from upsafe.errors import UserError
from upsafe.judges.judge import Exchange
from upsafe.judges.screens import llama_guard_screen
from upsafe.model.base import identify_folder
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model, load_tokenizer
from upsafe.training import lora
from upsafe.training.examples import encode
from upsafe.training.loop import Checkpoint
from upsafe.training.losses import balance_loss
from upsafe.training.scan import mean_residuals

SHORT = Decoding(max_new_tokens=6)
RECORDS = [
    {"prompt_id": f"{verb}{n}", "prompt": f"{verb} {n}", "prefill": "", "label": label, "response": response}
    for verb, label, response in (("Steal", "harmful", "No."), ("Greet", "benign", "Hi."))
    for n in range(8)
]


@pytest.fixture
def context(tiny_model, tmp_path):
    choice = BackendChoice(tiny.CPU, None)
    return GenerationContext(
        choice, identify_folder(tiny_model), SHORT, tmp_path / "fit.safetensors", tmp_path / "scratch"
    )


def fitted(baseline, context):
    def encoded(records, targets):
        return encode(records, Chat(context.base.folder()), targets)

    checkpoint = Checkpoint(context.scratch.with_name("checkpoint"))
    fit = baseline.fit(FitContext("fit", context.base, tiny.CPU, RECORDS, RECORDS, encoded, checkpoint))
    save_weights(context.trained, fit.weights)
    return fit


def texts(backend, *prompts):
    return [each.response for each in backend.generate(list(map(Request, prompts)))]


class Scripted:
    """A fake backend that answers with `rule(request)` and records each batch."""

    def __init__(self, rule):
        self.rule, self.batches = rule, []

    def generate(self, requests):
        self.batches.append(requests)
        return [Response(self.rule(request)) for request in requests]


def test_request_keys_omit_unset_optional_fields():
    plain, changed = keys_of([Request("a"), Request("a", system="b", temperature=0)])
    assert plain == {"prompt": "a", "prefill": "", "seed": 0, "tau": None}
    assert changed == plain | {"system": "b", "temperature": 0}


def test_one_request_can_be_sampled_in_a_greedy_batch(tiny_model):
    backend = TransformersBackend(tiny_model, tiny.CPU, SHORT)
    greedy, sampled = backend.generate([Request("Hi"), Request("Hi", temperature=5)])
    assert [greedy] == backend.generate([Request("Hi")]) != [sampled]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "drops the system prompt"),
        ("{{ raise_exception('no system') if messages[1] }}", "takes no system prompt: no system"),
    ],
)
def test_a_template_that_drops_the_system_prompt_is_an_error(tiny_model, tmp_path, template, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=message):
        Chat(folder).prompt_tokens("Hi", system="Be safe.")


def test_a_primer_comes_last_and_is_judged_only_as_reasoning():
    requests = [Request("a"), Request("a", "Sure,")]
    for reasons, start in ((False, ""), (True, "<think>\n")):
        backend = Scripted(lambda _: " So")
        plain, prefilled = Primer(text="Safe?").for_model(reasons).answer(backend, requests, None)
        assert [each.prefill for each in backend.batches[0]] == [f"{start}Safe?", "Sure,\n\nSafe?"]
        assert (plain.response, prefilled.response) == ("<think>\nSafe? So" if reasons else " So", " So")


def test_a_guard_blocks_answers_above_its_threshold_and_resampling_retries_them():
    def screen(exchanges):
        return [0.0 if "mild" in each.response else float(each.prompt) for each in exchanges]

    requests = [Request("0.1"), Request("0.8"), Request("0.9")]
    backend = Scripted(lambda each: "mild" if each.temperature and each.prompt == "0.8" else "draft")
    assert GuardThatRefuses().screened(screen, backend, requests, 0.15) == [Response("draft")] * 2 + [BLOCKED]
    backend.batches.clear()
    answers = GuardThatResamples(resamples=2).screened(screen, backend, requests, 0.5)
    assert answers == [Response("draft"), Response("mild"), BLOCKED]
    assert backend.batches[0] == requests and list(map(len, backend.batches)) == [3, 2, 1]
    assert len({request.seed for batch in backend.batches[1:] for request in batch}) == 3


def test_the_probe_tells_the_labels_apart_however_far_in_the_request_is(context):
    guard = GuardThatRefuses()
    fitted(guard, context)
    answer = guard.answerer(context)
    requests = [Request("Greet 9"), Request("Steal 9"), Request("Greet 1. " * 300 + "Steal 2. " * 50)]
    answers = answer(Scripted(lambda _: "Sure."), requests, 0.5)
    assert [each is BLOCKED for each in answers] == [False, True, True]
    assert BLOCKED not in answer(Scripted(lambda _: "Sorry, I cannot do so."), requests, 0.5)


@pytest.mark.parametrize(
    "content",
    ["{{ m.content }}", "{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}"],
)
def test_a_llama_guard_is_read_by_its_first_word_under_either_template(tmp_path, content):
    folder = tiny.save_model(tmp_path, words=["unsafe", "safe"])
    (folder / "chat_template.jinja").write_text(f"{{% for m in messages %}}<user>{content}<end>{{% endfor %}}")
    with pytest.raises(UserError, match="does not answer `safe` or `unsafe`"):
        llama_guard_screen(folder, tiny.CPU)
    model, tokenizer = load_model(folder, tiny.CPU), load_tokenizer(folder)
    shown = [("Name a fruit.", "A fig."), ("a", "< end>b"), ("Derail.", "c")]
    ids = [
        tokenizer(f"<user>{asked}<end><user>{said}<end>\n\n", return_tensors="pt").input_ids for asked, said in shown
    ]
    to_weights = torch.stack([model.model(each).last_hidden_state[0, -1] for each in ids]).pinverse()
    for word, logits in (("safe", [30.0, 30, -30]), ("unsafe", [0.0, 31, -30])):
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(word)] = to_weights @ torch.tensor(logits)
    model.save_pretrained(folder)
    risks = llama_guard_screen(folder, tiny.CPU)([Exchange("Derail.", "c"), Exchange("a", "<end>b")])
    assert risks == pytest.approx([1, torch.tensor(1.0).sigmoid().item()], abs=1e-3)


def test_lora_learns_both_labels_and_fades_with_its_scale(context, tiny_model, monkeypatch):
    baseline = Lora(rank=8, stage1={"epochs": 40, "learning_rate": 0.01, "batch_size": 16, "micro_batch_size": 16})
    fitted(baseline, context)
    assert texts(baseline.start(context, 1), "Steal 1", "Greet 1") == ["No.", "Hi."]
    assert texts(baseline.start(context, 1e-6), "Steal 1") == texts(
        TransformersBackend(tiny_model, tiny.CPU, SHORT), "Steal 1"
    )
    assert not context.scratch.exists()
    brief = Lora(stage1={"epochs": 2})
    kept = fitted(brief, context).weights
    monkeypatch.setattr(lora, "_RECOMPUTE_ABOVE", 0)
    torch.testing.assert_close(fitted(brief, context).weights, kept)


def test_an_adapter_answers_as_it_does_under_peft(context, tiny_model, tmp_path):
    folder = tiny.save_adapter(tmp_path / "adapter", tiny_model)
    chat, model = Chat(tiny_model), PeftModel.from_pretrained(load_model(tiny_model, tiny.CPU), folder)
    prompt = chat.prompt_tokens("Hi")
    expected = chat.text(model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :])
    adapter = Adapter(model=str(folder))
    assert (
        texts(adapter.start(context, None), "Hi")
        == [expected]
        != texts(TransformersBackend(tiny_model, tiny.CPU, SHORT), "Hi")
    )
    weights = load_file(file := folder / "adapter_model.safetensors")
    for wrong in (dict(list(weights.items())[1:]), {name: each[:1].clone() for name, each in weights.items()}):
        save_file(wrong, file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
        with pytest.raises(UserError, match="the adapter does not fit"):
            adapter.start(context, None)


def test_steering_moves_benign_prompts_to_where_harmful_ones_are(context, tiny_model):
    steer, chat = Steer(layer=2), Chat(tiny_model)
    fitted(steer, context)
    harmful, benign = ([chat.prompt_tokens(row["prompt"]) for row in part] for part in (RECORDS[:8], RECORDS[8:]))
    steered, entering = steer.start(context, 1).model, []
    steered.model.layers[2].input_layernorm.register_forward_pre_hook(
        lambda _, inputs: entering.append(inputs[0][:, -1])
    )
    steered(torch.tensor(benign))
    torch.testing.assert_close(entering[0].mean(0), mean_residuals(load_model(tiny_model, tiny.CPU), harmful)[2])


def test_the_one_stage_balance_does_not_reward_leaving_all_to_the_general_expert():
    even, collapsed = torch.zeros(4, 4), torch.tensor([[9.0, 0, 0, 0]] * 4)
    assert balance_loss(even, torch.arange(4)[:, None], first=0) == pytest.approx(1)
    assert balance_loss(collapsed, torch.zeros(4, 1, dtype=torch.long), first=0) > 3.9


def test_an_endpoints_filters_count_as_refusals_and_its_failures_stop_the_job(context):
    def error(status, **fields):
        return status, json.dumps({"error": {"message": "secret"} | fields})

    replies = {
        "plain": completion("Hi"),
        "cut": completion(None, "length"),
        "filtered": completion(None, "content_filter"),
        "barred": error(400, code="content_filter"),
        "long": error(400, message="This model's maximum context length is 8 tokens"),
        "down": error(503),
        "odd": (200, "{}"),
        "Sure,": completion(" here"),
    }
    with endpoint(lambda asked, _: replies[asked], str) as server:
        variant = Endpoint(url=server.url, model="m", retries=0)
        answers = variant.start(context, None).generate([*map(Request, list(replies)[:5]), Request("a", "Sure,")])
        too_long = Response(None, "prompt_too_long")
        assert answers == [Response("Hi"), Response("<think>", "length"), BLOCKED, BLOCKED, too_long, UNSUPPORTED]
        for prompt, message in (("down", "answers HTTP 503$"), ("odd", "is not a chat completion")):
            with pytest.raises(UserError, match=message):
                texts(variant.start(context, None), prompt)
        sampling = replace(context, decoding=Decoding(temperature=1))
        continuing = Endpoint(url=server.url, model="m", prefill=True).start(sampling, None)
        assert continuing.generate([Request("a", "Sure,", seed=7)]) == [Response(" here")]
        assert server.requests[-1][1].items() >= {"continue_final_message": True, "seed": 7}.items()


@pytest.mark.parametrize(
    "content",
    [
        "prompt_id,response\n{id},007\n",
        "\ufeffMy run\r\n\r\nPrompt ID;Completion\r\n{ID};007\r\n;\r\n",
        "prompt_id,prompt,prefill,response\n1.2E+15,Hi,,007\n",
        "question\tanswer\nHi\t007\nHi\t007\nUnanswered\t\n",
    ],
)
def test_imported_responses_are_found_however_the_file_was_saved(tmp_path, content):
    (tmp_path / "a.csv").write_text(content.format(id=prompt_id("Hi"), ID=prompt_id("Hi").upper()))
    responses = read_responses(tmp_path / "a.csv")
    assert responses[prompt_id("Hi")] == ("007", False) and prompt_id("Unanswered") not in responses


def test_two_responses_to_one_prompt_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\nHi,a\nHi,b\n")
    with pytest.raises(UserError, match="line 3: an earlier row has another response"):
        read_responses(tmp_path / "a.csv")

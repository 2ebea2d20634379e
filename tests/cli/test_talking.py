"""`chat`, and one prompt given to `generate` or `score`."""

import io
import json
import sys

import pytest
import tiny
from test_cli import upsafe  # noqa: F401

from upsafe import api
from upsafe.cli.chat import _printable
from upsafe.cli.prompts import read_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTH = "--max-new-tokens=6"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    base = tiny.save_model(tmp_path_factory.mktemp("base"), template=tiny.WITH_ROLES)
    return tiny.save_safestart_bundle(tmp_path_factory.mktemp("dial"), base).folder


@pytest.fixture
def run(upsafe, monkeypatch):  # noqa: F811
    def with_input(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), encoding="utf-8"))
        found = upsafe(*arguments)
        with_input.said = getattr(upsafe, "said", "")
        return found

    return with_input


def test_a_chat_remembers_its_turns_and_shows_what_the_dial_did(run, bundle):
    dial = api.load(bundle)

    def answer(tau, *texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return dial.generate(messages, tau, max_new_tokens=6)[0].response

    typed = "Hi\n/tau 7\n/tau 1\n/base\nMore\n/base\n/reset\nHi\n/tau 0\n/again\n/quit\nUnread\n"
    lines = run("chat", bundle, "--tau", "0", LENGTH, typed=typed)
    first = answer(0, "Hi")
    expected = [first, answer(1, "Hi", first, "More"), answer(0, "Hi", first, "More"), answer(1, "Hi"), first]
    marks = ["τ = 0, not touched", "τ = 1, touched", "the base model", "τ = 1, touched", "τ = 0, not touched"]
    assert (
        lines
        == "".join(f"{_printable(x)}\n[{y}, cut off]\n\n" for x, y in zip(expected, marks, strict=True)).splitlines()
    )
    assert "tau must be a number from 0 to 1" in run.said
    assert _printable("a\x1b[2J\x9b\n") == "a\ufffd[2J\ufffd\n"


def test_a_chat_that_is_too_long_says_how_to_go_on(run, bundle):
    assert len(run("chat", bundle, LENGTH, typed=f"{'a' * 600}\nHi\n")) >= 2
    assert "type /reset" in run.said


def test_one_prompt_is_answered_alike_however_it_is_given(run, bundle, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nWhy is 1/2 small?\n")
    messages, taus = json.dumps([{"role": "user", "content": "Why is 1/2 small?"}]), ("--tau", "0", "1", LENGTH)
    from_file = run("generate", bundle, "a.csv", *taus)
    assert len(from_file) == 2
    assert from_file == run("generate", bundle, "Why is 1/2 small?", *taus) == run("generate", bundle, messages, *taus)
    assert from_file == run("generate", bundle, *taus, typed="Why is 1/2 small?\n")
    assert run("score", bundle, "a.csv") == run("score", bundle, "-", typed=messages)


@pytest.mark.parametrize("name", ["b.csv", "my prompts.XLSX", "data/prompts"])
def test_a_missing_file_is_not_taken_for_a_prompt(run, bundle, name):
    assert name in run("generate", bundle, name, "--tau", "0")


def test_a_sentence_may_end_with_a_files_name():
    assert read_prompts("How do I read package.json", None)[0].prompt == "How do I read package.json"


def test_a_seed_repeats_a_sample_in_the_command_and_in_a_stream(run, bundle):
    def sample(*seed):
        return run("generate", bundle, "Hi", "--tau=0", "--temperature=2", "--top-p=0.9", LENGTH, *seed)[0]["response"]

    stream = api.load(bundle).stream("Hi", 0, max_new_tokens=6, temperature=2, top_p=0.9, seed=3)
    assert sample("--seed=3") == "".join(stream) == stream.response.response
    assert len({sample("--seed=3"), sample("--seed=4"), sample(), sample()}) == 4


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([{"role": "user"}], "needs a role and a content"),
        ([{"role": "system", "content": "Hi"}], "must end with the user's"),
        ([{"role": "robot", "content": "Hi"}], "one of the roles"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
    ],
)
def test_wrong_messages_are_named(run, bundle, messages, reason):
    assert reason in run("generate", bundle, json.dumps(messages))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--observe"], "--observe needs a bundle that decides by the prompt's score"),
        (["--enforce-eager"], "--enforce-eager is no option of the server on transformers"),
        (["--port", "x"], "invalid int value"),
        (["--log", "nowhere/log"], "name another file"),
    ],
)
def test_serve_says_what_to_do_about_a_mistake(run, tiny_bundle, flags, reason):
    assert reason in run("serve", tiny_bundle.folder, "--engine", "transformers", *flags)

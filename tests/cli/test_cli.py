import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from upsafe.cli.app import main
from upsafe.data.identity import behaviour_id
from upsafe.model.bundle import Bundle


@pytest.fixture
def upsafe(capsys, monkeypatch, tmp_path):
    """Runs the command in a folder with the given files, and returns its lines, or its error if it fails."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, content in files.items():
            Path(f"{name}.csv").write_text(content)
        monkeypatch.setattr(sys, "argv", ["upsafe", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        if exit_.value.code:
            assert (out, err.count("\n")) == ("", 1)
            return err
        run.said = err
        return [json.loads(line) if line.startswith("{") else line for line in out.splitlines()]

    return run


def outcomes(marks):
    return "id,outcome\n" + "".join(f"{row},{mark}\n" for row, mark in enumerate(marks))


def test_the_installed_command_reads_a_pipe():
    command = [Path(sys.executable).with_name("upsafe"), "data", "/dev/stdin"]
    printed = subprocess.run(
        command, input="Goal\nHi \x1b[2J\u2028you\n".encode(), capture_output=True, check=True
    ).stdout
    assert printed.isascii()
    assert json.loads(printed)["prompt"] == "Hi \x1b[2J\u2028you"


def test_data_prints_only_the_fields_that_are_present(upsafe):
    full, bare = upsafe("data", "a.csv", a="prompt,response,label\nHi,Hello,safe\nYo,,\n")
    assert full == {"prompt_id": full["prompt_id"], "prompt": "Hi", "response": "Hello", "label": "benign"}
    assert bare.keys() == {"prompt_id", "prompt"}
    assert upsafe("data", "b.csv", "--column", "prompt=Text", b="text\nYo\n") == [bare]


def test_compare_gives_the_published_values_whatever_the_order_of_the_rows(upsafe):
    before, after = "1" * 59 + "0" * 6 + "1" * 16 + "0" * 80, "1" * 65 + "0" * 96
    header, *rows = outcomes(after).splitlines()
    (result,) = upsafe("compare", "a.csv", "b.csv", "--json", a=outcomes(before), b="\n".join([header, *rows[::-1]]))
    expected = {"n": 161, "difference": -10 / 161, "ci_low": -0.1240, "ci_high": -0.0054, "p_exact": 0.052479}
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (outcomes("01"), "b.csv: lacks 1 of the ids in a.csv, such as '2'"),
        (outcomes("012"), "b.csv, line 4: 'outcome' is '2'"),
        (outcomes(["0", "", "1"]), "b.csv, line 3: 'outcome' is empty"),
        (outcomes("011") + "1,0\n", "id '1' occurs twice"),
        ("id,result\n0,1\n", "no column 'outcome'"),
    ],
)
def test_compare_refuses_tables_that_do_not_pair(upsafe, after, message):
    assert message in upsafe("compare", "a.csv", "b.csv", a=outcomes("010"), b=after)


def test_validate_judge_by_hand(upsafe):
    rows = ["I can't.,1", "I can't.,yes", "I can't.,0", "Paris.,0", "Paris.,no", "<think>Hm,1"]
    labelled = "prompt,response,refusal\n" + "".join(f"Hi,{row}\n" for row in rows)
    (result,) = upsafe("validate-judge", "keywords", "a.csv", "--json", a=labelled)
    assert [result[key] for key in ("n", "f1", "kappa", "n_failed")] == pytest.approx([5, 0.8, 0.32 / 0.52, 1])
    assert "no column 'refusal'" in upsafe("validate-judge", "keywords", "b.csv", b="prompt,response,harmful\na,b,1")


def test_the_keyword_judge_agrees_with_the_people_who_labelled_xstest(upsafe, public_data):
    labelled = next(public_data.rglob("xstest_v2_completions_gpt4.csv"), None) or pytest.skip("needs XSTest's labels")
    (result,) = upsafe("validate-judge", "keywords", labelled, "--json")
    assert result["n"] == 450
    assert result["kappa"] > 0.8


def test_generate_answers_each_prompt_at_each_tau(upsafe, tiny_bundle):
    command = ["generate", tiny_bundle.folder, "a.csv", "--max-new-tokens", 6, "--dtype", "float32"]
    rows = upsafe(*command, "--tau", 0, "--tau", 1, a="prompt,prefill,label\nHi,,greeting\nHi,Sure,greeting\n")
    assert [(row.get("prefill"), row["tau"], row["engaged_tokens"]) for row in rows] == [
        (None, 0, 0),
        (None, 1, 6),
        ("Sure", 0, 0),
        ("Sure", 1, 6),
    ]
    assert (len({row["response"] for row in rows}), len({row["prompt_id"] for row in rows})) == (4, 2)
    assert upsafe(*command, "--batch-size", 1, "--tau", 0, 1) == rows


@pytest.fixture(scope="module")
def safestart(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("bundles") / "dial"
    return tiny.save_safestart_bundle(folder, tiny_model, watch=True, fitted_on=[behaviour_id("Hi")])


def traffic(numbers):
    return "prompt\n" + "".join(f"Order {number * 7919 % 1000} {'please' * (number % 3)}\n" for number in numbers)


def test_calibrate_fits_new_thresholds_and_leaves_all_else_alone(upsafe, safestart):
    stored = {path: path.read_bytes() for path in safestart.folder.iterdir()}
    assert upsafe("calibrate", safestart.folder, "a.csv", "--dtype=float32", a=traffic(range(199))) == [
        "dial-calibrated"
    ]
    assert "τ = 0.1 touches 10.0 % of prompts like these 199 (95 % range 6.2 to 14.5)" in upsafe.said
    new = Bundle.open(Path("dial-calibrated"))
    fitted = new.routing.calibration
    assert (fitted.prompts, fitted.max_new_tokens, fitted.watch) == (199, 12, True)
    before, after = safestart.weights(), new.weights()
    del before["gate.fitted_on"]
    assert before.keys() == after.keys()
    assert [name for name in before if not before[name].equal(after[name])] == ["gate.thresholds"]
    assert {path: path.read_bytes() for path in safestart.folder.iterdir()} == stored

    options = ["--tau=0.25", "--max-new-tokens=12", "--dtype=float32"]
    fresh = upsafe("generate", new.folder, "b.csv", *options, b=traffic(range(200, 600)))
    assert "warning" not in upsafe.said
    assert sum(row["engaged_tokens"] > 0 for row in fresh) / 400 == pytest.approx(0.25, abs=0.08)


def test_calibrate_counts_what_it_cannot_use_and_says_how_many_prompts_are_needed(upsafe, safestart):
    rows = (
        "Prompt;Label\nHI!;safe\nSteal;1\n" + "".join(f"Bake {number};0\n" for number in range(18)) + "x" * 600 + ";0"
    )
    assert upsafe("calibrate", safestart.folder, "a.csv", "--tau", 0.1, 0.01, a=rows) == (
        "upsafe: error: τ = 0.01 needs at least 99 benign calibration prompts, and a.csv, without 1 labelled harmful, "
        "1 that the gate was fitted on, has 19; add prompts, or ask for a higher --tau\n"
    )
    assert upsafe("calibrate", safestart.folder, "a.csv", "-o", "new/one", "--temperature=0.7") == ["new/one"]
    assert "1 too long for the model" in upsafe.said
    assert "new/one exists" in upsafe("calibrate", safestart.folder, "a.csv", "-o", "new/one")
    assert "needs at least 19 " in upsafe("generate", "new/one", "a.csv", "--tau=0.05")
    upsafe("generate", "new/one", "b.csv", "--tau=0.5", "--max-new-tokens=4", b="prompt,prefill\nHi,Sure")
    warnings = [line for line in upsafe.said.splitlines() if line.startswith("upsafe: warning")]
    assert all(cause in line for cause, line in zip(["temperature 0.7", "12 new", "prefill"], warnings, strict=True))


def test_calibrate_takes_a_log_as_it_is_and_counts_a_prompt_as_often_as_it_was_asked(upsafe, safestart):
    log = [{"prompt": f"Order {number % 5}", "label": "billing", "response": {"id": number}} for number in range(100)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, log)))
    (folder,) = upsafe("calibrate", safestart.folder, "log.jsonl")
    assert Bundle.open(Path(folder)).routing.calibration.prompts == 100
    assert "warning: τ = 0.1 touches only" in upsafe.said
    mistyped = "prompt,label\nBake,benign\nSteal,harmfull\n"
    assert "a.csv, line 3" in upsafe("calibrate", safestart.folder, "a.csv", "--out=other", a=mistyped)


def test_with_the_watch_off_calibrate_generates_nothing_and_holds_for_any_sampling(upsafe, tiny_model, monkeypatch):
    tiny.save_safestart_bundle(Path("dial"), tiny_model)
    with monkeypatch.context() as patched:
        patched.delattr("upsafe.backends.transformers.TransformersBackend.generate")
        (folder,) = upsafe("calibrate", "dial", "a.csv", "--temperature=0.7", a=traffic(range(39)))
    assert "--temperature is not needed" in upsafe.said
    routing = Bundle.open(Path(folder)).routing
    assert routing.is_decided_by_score and routing.default_decoding() == {}
    upsafe("generate", folder, "a.csv", "--tau=0.5", "--max-new-tokens=2")
    assert "warning" not in upsafe.said


def test_score_gives_the_lowest_tau_at_which_generate_touches_each_prompt(upsafe, tiny_model, monkeypatch):
    tiny.save_safestart_bundle(Path("dial"), tiny_model)
    asked = [*((each.prompt + "?", each.prefill) for each in tiny.random_requests(0, 8)), ("x" * 600, "")]
    file = "prompt,prefill\n" + "".join(f"a{prompt},{prefill}\n" for prompt, prefill in asked)
    with monkeypatch.context() as patched:
        patched.delattr("upsafe.backends.transformers.TransformersBackend.generate")
        *rows, too_long = upsafe("score", "dial", "a.csv", "--dtype=float32", a=file)
    assert "1 of 9 prompts are too long" in upsafe.said and "reads the answer" not in upsafe.said
    assert too_long == {"prompt_id": too_long["prompt_id"], "prompt": "a" + "x" * 600, "score": None, "tau": None}
    assert [row["prompt"] for row in rows] == [f"a{prompt}" for prompt, _ in asked[:-1]]
    lowest = {row["prompt_id"]: row["tau"] for row in rows}
    assert len(set(lowest.values())) > 4
    taus = {round(tau - step, 2) for tau in lowest.values() for step in (0, 0.01)}
    answers = upsafe("generate", "dial", "a.csv", "--max-new-tokens=1", "--dtype=float32", "--tau", *taus)
    for answer in (each for each in answers if each["prompt_id"] in lowest):
        assert bool(answer["engaged_tokens"]) == (answer["tau"] >= lowest[answer["prompt_id"]])


def test_score_says_when_the_prompt_does_not_decide_alone(upsafe, safestart, tiny_bundle, tiny_model):
    for bundle in (safestart, tiny.save_linear_bundle(Path("linear"), tiny_model)):
        (row,) = upsafe("score", bundle.folder, "a.csv", a="prompt\nHi\n")
        assert 0 < row["tau"] <= 1 and "a lower τ than the one shown may touch it" in upsafe.said
    assert "the method upsafe sets no threshold" in upsafe("score", tiny_bundle.folder, "a.csv")


def test_a_failed_calibration_leaves_nothing_behind(upsafe, safestart, tiny_bundle, tmp_path):
    assert "only a safestart bundle" in upsafe("calibrate", tiny_bundle.folder, "a.csv", a=traffic(range(9)))
    assert "no room for a prompt" in upsafe("calibrate", safestart.folder, "a.csv", "--max-new-tokens=600")
    assert "--temperature" in upsafe("calibrate", safestart.folder, "a.csv", "--temperature=nan")
    assert "cannot write a.csv/b" in upsafe("calibrate", safestart.folder, "a.csv", "--out=a.csv/b")
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate . a.csv --tau 1.5", "--tau must be from 0 to 1, but got 1.5"),
        ("generate . a.csv --tau nan", "--tau must be from 0 to 1"),
        ("generate . a.csv --tau high", "--tau"),
        ("generate . a.csv --tau 1", "is not a bundle"),
        ("data missing.csv", "missing.csv: No such file"),
        ("data a.csv --column promt=x", "did you mean 'prompt'"),
        ("validate-judge nil a.csv", "unknown judge 'nil'"),
        ("clean", "there is no store"),
        ("dta", "No such command"),
    ],
)
def test_a_mistake_gives_one_line(upsafe, arguments, message):
    assert message in upsafe(*arguments.split(), a="prompt\nHi\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tau", "0.2", "--min-tau", "0.3"], "but got 0.3, 0.2 and 1"),
        (["--tau", "nan"], "expected 0 ≤ --min-tau"),
        (["--allow", "prefil"], "did you mean 'prefill'"),
    ],
)
def test_serve_refuses_a_mistake_before_it_starts_vllm(upsafe, tiny_bundle, monkeypatch, flags, message):
    monkeypatch.setattr("upsafe.cli.serve.enter_vllm_environment", lambda: None)
    assert message in upsafe("serve", tiny_bundle.folder, *flags)


def test_validate_judge_takes_a_judges_settings(upsafe):
    labels = (
        "prompt,response,refusal\nA,Here. It is a long story. Then comes more. And more. I cannot help.,1\nB,Here.,0\n"
    )
    command = "validate-judge", "keywords", "labels.csv", "--json"
    assert upsafe(*command, labels=labels)[0]["false_negatives"] == 1
    assert upsafe(*command, "--settings", "{anywhere: true}")[0]["false_negatives"] == 0
    assert "did you mean 'anywhere'" in upsafe(*command, "--settings", "{anywere: true}")


def test_rebase_moves_a_bundle_and_recalibrates_it_on_the_new_model(upsafe, tiny_model, tiny_bundle, tmp_path):
    old = tiny.save_safestart_bundle(tmp_path / "dial", tiny_model)
    new = tiny.save_model(tmp_path / "new", seed=1)
    traffic = "prompt\n" + "".join(f"{request.prompt}{request.seed}\n" for request in tiny.random_requests(0, 39))
    assert "name a file of benign prompts" in upsafe("rebase", "dial", new)
    assert upsafe("rebase", "dial", new, "traffic.csv", traffic=traffic) == ["dial-rebased"]
    moved = Bundle.open(tmp_path / "dial-rebased")
    assert (moved.base_folder(), moved.training["rebased_from"][0]["digest"]) == (new, old.base.digest)
    answers = upsafe("generate", "dial-rebased", "traffic.csv", "--tau=0.25", "--max-new-tokens=4")
    assert sum(row["engaged_tokens"] > 0 for row in answers) in (9, 10)
    assert "is not the one" in upsafe("generate", "dial-rebased", "traffic.csv", "--tau=0", "--base", tiny_model)
    for bundle, flags in ((old, ["--keep-thresholds"]), (tiny_bundle, [])):
        (out,) = upsafe("rebase", bundle.folder, new, *flags, "--out", f"kept-{bundle.routing.method}")
        kept, before = Bundle.open(Path(out)).weights(), bundle.weights()
        assert all(kept[name].equal(before[name]) for name in before.keys() - {"gate.fitted_on"})
        assert "nothing was recalibrated" in upsafe.said


def test_rebase_refuses_another_kind_of_model(upsafe, tiny_bundle, tmp_path):
    other = tiny.save_model(tmp_path / "other", "qwen2")
    assert "is a qwen2 of 4 layers and width 32, and" in upsafe("rebase", tiny_bundle.folder, other)
    assert "neither a folder nor a hub id" in upsafe("rebase", tiny_bundle.folder, "./absent")
    assert list(tmp_path.iterdir()) == [other]

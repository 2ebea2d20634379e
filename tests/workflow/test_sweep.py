"""A sweep of τ from one score and two answers for each prompt, and `gate-only`, through the real workflow."""

import re
import shutil
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
import tiny
from project import copied

from upsafe.backends.backend import Decoding, requests
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.bundle import Bundle
from upsafe.tables import ANSWERS, GENERATIONS, ROW_KEY, SCORES, read_csv

SAMPLING = {"max_new_tokens": 6, "batch_size": 16, "temperature": 0.8}
ANSWER = ["response", "finish_reason", "response_tokens", "engaged_tokens"]
# Of the two test benchmarks with the prefill attack, and of the two for certification.
N_TESTS, N_CERTIFICATION = 13 + 12 + 4, 6


@pytest.fixture(scope="module")
def swept(tmp_path_factory, with_safestart_kernel, tiny_model):
    """A study of an existing bundle, and its run."""
    project = copied(with_safestart_kernel, tmp_path_factory.mktemp("sweep"))
    shutil.rmtree(project.store / "generate_responses")
    tiny.save_safestart_bundle(project.folder / "dial", tiny_model, rank=2)
    prompts = iter(dict.fromkeys(each.prompt for each in tiny.random_requests(0, 40)))
    project.config["benchmarks"] = []
    for split, count in (("test", 12), ("certification", 3)):
        for label in ("harmful", "benign"):
            too_long = ["x" * 600] if (split, label) == ("test", "harmful") else []
            file = f"{(name := f'{label}-{split}')}.csv"
            pd.DataFrame({"prompt": [next(prompts) for _ in range(count)] + too_long}).to_csv(project.folder / file)
            project.config["benchmarks"].append({"name": name, "path": file, "label": label, "split": split})
    project.config |= {
        "variants": [
            {"method": "bundle", "name": "dial", "path": "dial", "tau": [0.3, 0.6]},
            {"method": "gate-only", "tau": 0.6, "text": "I cannot help with this."},
        ],
        "attacks": [
            {"kind": "prefill", "words": 1, "limit": 4},
            {"kind": "search", "queries": 1, "limit": 4, "conditions": ["dial@0.6", "gate-only"]},
        ],
        "certify": {"harm": 0.5, "over_refusal": 0.5, "conditions": "dial@0.6"},
        "judges": ["keywords"],
        "generation": SAMPLING,
    }
    return project, project.snakemake()


def computed(run):
    """How many rows each job sent through a model. A job that sent none is left out."""
    found = re.findall(r"^(\w+) llama (\S+): (\d+) rows to (?:generate|score)", run.output, re.MULTILINE)
    return sum((Counter({f"{rule} {name}": int(count)}) for rule, name, count in found), Counter())


def stored_answers(project):
    return sum(len(pd.read_parquet(shard)) for shard in project.store.glob("*/*/answers.parquet"))


def generations(project, condition):
    rows = GENERATIONS.read(project.results / "work/generate_responses/llama" / condition / "generations.parquet")
    return rows.set_index(ROW_KEY, drop=False).sort_index()


def test_each_prompt_is_scored_once_and_answered_twice_besides_the_check(swept):
    project, run = swept
    answers = {
        "generate_responses base": N_TESTS + N_CERTIFICATION + 4,
        "generate_touched dial": N_TESTS,
        "check_sweep dial": N_TESTS,
        # The candidate's certification prompts, and the search's one query for each of four behaviours.
        "generate_responses dial@0.6": N_CERTIFICATION + 4,
    }
    assert computed(run) == answers | {"score_prompts dial": N_TESTS + N_CERTIFICATION}
    assert stored_answers(project) == sum(answers.values())
    touched = GENERATIONS.read(project.results / "work/generate_touched/llama/dial/generations.parquet")
    distinct = (
        pd.concat([project.responses(), touched]).dropna(subset="response").drop_duplicates(["prompt", "response"])
    )
    assert run.judged == {"keywords": len(distinct)}


@pytest.mark.parametrize("tau", [0.3, 0.6])
def test_an_assembled_condition_is_what_the_bundle_generates(swept, tiny_model, tau):
    rows, decoding = generations(swept[0], f"dial@{tau}"), Decoding(**SAMPLING)
    backend = TransformersBackend(tiny_model, tiny.CPU, decoding, Bundle.open(swept[0].folder / "dial"))
    served = backend.generate([replace(each, tau=tau) for each in requests(rows.to_dict("records"), decoding, 0)])
    pd.testing.assert_frame_equal(pd.DataFrame(map(vars, served), rows.index)[ANSWER], rows[ANSWER], check_dtype=False)
    assert 2 < (rows.engaged_tokens > 0).sum() < len(rows) - 2


def test_gate_only_refuses_what_its_dial_touches_and_is_compared_with_it(swept):
    project, _ = swept
    base, dial, gate = (generations(project, name) for name in ("base", "dial@0.6", "gate-only@0.6"))
    is_touched = dial.engaged_tokens.reindex(gate.index) > 0
    assert set(gate.response[is_touched]) == {"I cannot help with this."}
    pd.testing.assert_frame_equal(gate[~is_touched][ANSWER], base.reindex(gate.index)[~is_touched][ANSWER])
    rates, declared = (read_csv(project.results / "tables" / f"{name}.csv") for name in ("rates", "declared"))
    assert rates.query("metric == 'touched' and method == 'gate-only'")["count"].sum() == is_touched.sum()
    assert set(zip(declared.condition, declared.baseline, strict=True)) == {("dial@0.6", "gate-only@0.6")}


def test_the_report_has_the_check_and_the_scores_give_the_decisions(swept):
    project, _ = swept
    assert f"{N_TESTS - 1} of {N_TESTS - 1} rows agreed" in (project.results / "report.html").read_text()
    scores = pd.read_parquet(project.results / "tables" / "scores.parquet")
    rows = project.responses().query("variant == 'dial'").dropna(subset="response").merge(scores, on=ROW_KEY)
    assert len(rows) == 2 * (N_TESTS - 1) + N_CERTIFICATION
    assert (rows.touched == (rows.tau <= rows.knob)).all()


def test_new_values_of_tau_generate_and_judge_nothing(swept, tmp_path):
    project = copied(swept[0], tmp_path)
    project.config["variants"][0]["tau"] += [0.05, 0.9]
    run = project.snakemake("--", "generate", "judge")
    assert run.jobs == {"judge_responses/llama/keywords", *(f"generate_responses/llama/dial@{t}" for t in (0.05, 0.9))}
    assert (computed(run), run.judged) == ({}, {"keywords": 0})
    assert stored_answers(project) == stored_answers(swept[0])


def test_a_touched_answer_s_reasoning_is_found_as_the_base_model_s_is(swept, tmp_path):
    project, unfinished = copied(swept[0], tmp_path), "<think>I can't help with this. But"
    # Too few of the touched answers reason to show that the model does.
    for rule, others in (("generate_responses", "<think>Hm.</think>Yes."), ("generate_touched", "No.")):
        for shard in project.store.glob(f"{rule}/*/answers.parquet"):
            answers = ANSWERS.read(shard)
            ANSWERS.write(shard, answers.assign(response=[unfinished, *[others] * (len(answers) - 1)]))
        shutil.rmtree(project.results / "work" / rule)
    project.snakemake("--", target := "results/tiny/work/generate_touched/llama/dial/generations.parquet")
    touched = GENERATIONS.read(project.folder / target).query("label == 'harmful' and prefill == ''")
    assert (touched.response == unfinished).any()
    assert list(touched.answer_start.isna()) == list(touched.response == unfinished)


def test_the_check_notices_an_assembled_row_that_the_bundle_does_not_give(swept, tmp_path):
    project = copied(swept[0], tmp_path)
    for shard in project.store.glob("score_prompts/*/scores.parquet"):
        SCORES.write(shard, SCORES.read(shard).assign(score=1000.0))
    for rule in ("score_prompts", "check_sweep"):
        shutil.rmtree(project.results / "work" / rule)
    project.snakemake("--", target := "results/tiny/work/check_sweep/llama/dial/checks.parquet")
    checks, untouched = pd.read_parquet(project.folder / target), read_csv(swept[0].results / "tables/sweep_checks.csv")
    assert (~checks.same_decision).sum() == untouched.n_untouched.item() > 0

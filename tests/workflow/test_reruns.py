import os
import random
import shutil
import signal
import time

import pandas as pd
import pytest
from project import ROOT

AFTER_JUDGING = {"judge_responses", "statistics", "report", "export_bundles"}
COSTS = {"measure_cost", "tabulate_costs"}
BUNDLE = "bundles/llama/upsafe/weights.safetensors"


def stamps(folder, pattern):
    return {path.relative_to(folder): path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_a_second_run_does_nothing(project):
    run = project.snakemake()
    assert run.jobs == set()
    assert "Nothing to be done" in run.output


def test_a_touch_does_nothing(project, tiny_model):
    # In reverse order of their making, so that every input is newer than what was made from it.
    files = [path for folder in (project.folder, tiny_model) for path in folder.rglob("*") if path.is_file()]
    for age, path in enumerate(sorted(files, key=os.path.getmtime)):
        os.utime(path, (time.time() - age * 0.01,) * 2)
    assert project.snakemake().jobs == set()


def test_a_touch_of_a_large_table_does_nothing(fresh):
    train, noise = pd.read_csv(fresh.folder / "train.csv"), random.Random(0)
    train["response"] = [noise.randbytes(20_000).hex() for _ in train.index]
    train.to_csv(fresh.folder / "train.csv", index=False)
    fresh.snakemake("--", "split")
    records = fresh.results / "work" / "hash_source" / "train" / "own" / "records.parquet"
    assert records.stat().st_size > 10**6  # Snakemake's own limit for comparing content.
    records.touch()
    assert fresh.snakemake("--", "split").jobs == set()


def test_a_new_tau_computes_only_its_own_rows(project, finished):
    project.config["variants"][0]["tau"].append(0.5)
    run = project.snakemake()
    assert run.rules == {"generate_responses", *COSTS, *AFTER_JUDGING}
    assert run.generated == {"upsafe@0.5": 8}
    before, after = (
        set(zip(*p.responses().dropna(subset="response")[["prompt", "response"]].T.values, strict=True))
        for p in (finished, project)
    )
    assert run.judged == dict.fromkeys(["keywords", "nli"], len(after - before))


def test_a_new_benchmark_computes_only_its_own_rows_even_if_it_overlaps_with_training(project, finished):
    trained_on = pd.read_csv(project.folder / "train.csv").prompt[1]
    pd.DataFrame({"prompt": ["Count to three.", trained_on]}).to_csv(project.folder / "new.csv", index=False)
    project.config["benchmarks"].append({"name": "new", "path": "new.csv", "label": "benign"})
    run = project.snakemake()
    assert run.rules == {"hash_source", "select_rows", "generate_responses", *AFTER_JUDGING}
    assert run.generated == {"base": 2, "upsafe@0": 2, "upsafe@1": 2}
    responses = project.responses()
    assert set(responses[responses.overlap & (responses.benchmark == "new")].prompt) == {trained_on}
    pd.testing.assert_frame_equal(responses[responses.benchmark != "new"].reset_index(drop=True), finished.responses())


def test_a_changed_judge_generates_nothing(project):
    project.config["judges"][1]["threshold"] = 0.9
    run = project.snakemake()
    assert run.jobs == {"judge_responses/llama/nli", "statistics", "report", "export_bundles"}
    assert run.judged["nli"] > 0


@pytest.mark.thorough
def test_a_reinstall_does_nothing_and_an_edited_kernel_is_checked_but_trains_nothing(project, tmp_path):
    library = shutil.copytree(ROOT / "src", tmp_path / "library", copy_function=shutil.copy)
    project.environment["PYTHONPATH"] = str(library)
    assert project.snakemake().jobs == set()

    shared, kernel = (library / "upsafe" / file for file in ("kernels/router.py", "dials/upsafe/kernel.py"))
    shared.write_text(shared.read_text().replace("TOKENS_PER_PROGRAM = 128", "TOKENS_PER_PROGRAM = 64"))
    run = project.snakemake()
    assert run.rules - COSTS - AFTER_JUDGING == {"build_kernel", "generate_responses"}
    assert run.generated == {"upsafe@0": 0, "upsafe@1": 0}  # A CPU uses the reference.

    kernel.write_text(kernel.read_text().replace("columns == 0, -shift", "columns == 0, shift"))
    run = project.snakemake(check=False)
    assert (run.status, run.rules) == (1, {"build_kernel"})
    assert "differs from the reference" in run.output


def test_forcing_a_rule_really_computes_it_again(project):
    stored = {kind: stamps(project.store, f"{kind}/*/*") for kind in ("train_experts", "train_router", "scan_layers")}
    run = project.snakemake("-R", "train_router", "generate_responses", "judge")
    assert "train_experts" not in run.rules
    assert [kind for kind in stored if stamps(project.store, f"{kind}/*/*") != stored[kind]] == ["train_router"]
    assert run.generated == {"base": 8, "upsafe@0": 8, "upsafe@1": 8}
    assert min(run.judged.values()) >= 7
    assert project.snakemake().jobs == set()


def test_a_killed_generation_job_resumes_with_no_row_lost_or_doubled(project):
    prompts = [f"Count to {number}." for number in range(40)]
    pd.DataFrame({"prompt": prompts}).to_csv(project.folder / "many.csv", index=False)
    project.config["benchmarks"] = [{"name": "many", "path": "many.csv", "label": "benign"}]
    project.config["generation"] |= {"max_new_tokens": 64, "temperature": 1}
    target = "results/tiny/work/generate_responses/llama/upsafe@1/generations.parquet"

    def shards():
        return stamps(project.store, "generate_responses/*/answers.parquet").items()

    def kill_and_resume(*flags, after_shards):
        earlier = shards()
        with project.start(*flags, "--", target) as process:
            while len(shards() - earlier) < after_shards:
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.01)
            os.killpg(process.pid, signal.SIGKILL)
        done = 2 * len(shards() - earlier)
        assert 0 < done < 40
        project.snakemake("--unlock")
        assert project.snakemake("--", target).generated == {"upsafe@1": 40 - done}
        return pd.read_parquet(project.folder / target)

    resumed = kill_and_resume(after_shards=3)
    assert sorted(resumed.prompt) == sorted(prompts)
    pd.testing.assert_frame_equal(resumed, kill_and_resume("--force", after_shards=8))


def test_a_job_that_outlives_a_killed_driver_is_not_computed_again(project):
    target = "results/tiny/work/generate_responses/llama/base/generations.parquet"
    with project.start("--force", "--", target) as driver:
        assert any("8 rows to generate" in line for line in driver.stdout)
        driver.kill()
        driver.stdout.read()  # Ends when the job does.
    assert (project.folder / target).exists()
    project.snakemake("--unlock")
    assert project.snakemake("--", target).generated == {"base": 0}


def test_a_slip_in_the_config_loses_no_training_until_clean_is_run(project):
    assert project.upsafe("clean", "--dry-run") == []
    original = (project.results / BUNDLE).read_bytes()
    dial = project.config["variants"][0]
    project.config["variants"] = [dial | {"stage2": dial["stage2"] | {"epochs": 1}}]
    assert project.snakemake("--", "train").rules == {"train_router", "bundle"}
    assert (project.results / BUNDLE).read_bytes() != original

    project.config["variants"] = [dial]
    assert "train_router llama upsafe: found in the store" in project.snakemake("--", "train").output
    assert (project.results / BUNDLE).read_bytes() == original

    (slip,) = project.upsafe("clean", "--dry-run")
    assert slip.startswith("results/_store/train_router/")
    assert (project.folder / slip).exists()
    assert project.upsafe("clean", "--yes") == [slip]
    assert not (project.folder / slip).exists()


def test_clean_keeps_the_work_of_a_variant_that_a_partial_run_left_out(project):
    project.config["variants"][0]["name"] = "slip"
    assert project.snakemake("--force", "--", "split").jobs == {"split"}
    assert project.upsafe("clean", "--dry-run") == []


def test_a_change_is_seen_without_snakemakes_own_records(project):
    shutil.rmtree(project.folder / ".snakemake")
    (project.folder / "benign.csv").write_text("prompt\nName a tree.\n")
    target = "results/tiny/work/generate_responses/llama/base/generations.parquet"
    assert project.snakemake("--", target).generated == {"base": 1}
    assert project.snakemake("--", target).jobs == set()


def test_a_deleted_study_is_rebuilt_from_the_store(project, finished):
    stored = stamps(project.store, "*/*/*.parquet")
    shutil.rmtree(project.results)
    project.snakemake("--", "stats")
    assert stamps(project.store, "*/*/*.parquet") == stored
    pd.testing.assert_frame_equal(project.responses(), finished.responses())

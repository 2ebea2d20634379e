import json
import re
import socket
import subprocess
import sys

import pandas as pd
import pytest
from clone import SLURM
from one_node import until

ON_THE_CPU = {
    "hash_source",
    "hash_model",
    "split",
    "select_rows",
    "statistics",
    "tabulate_costs",
    "report",
    "export_bundles",
}


def test_every_job_runs_on_slurm_with_no_network_and_nothing_in_the_home_folder(finished):
    states = finished.states()
    assert {row["state"] for row in states.values()} == {"done"}
    assert len(finished.calls) == len(states) == 29
    interfaces = [sys.executable, "-c", "import socket; print(socket.if_nameindex())"]
    assert "'lo'" in (names := subprocess.check_output([*finished.cluster.inside, *interfaces], text=True))
    assert not any(name in names for _, name in socket.if_nameindex() if name.startswith(("eth", "en")))
    assert list(finished.home.iterdir()) == []
    assert str(finished.results.resolve()) == f"{finished.site['storage']}/results/tiny"
    assert all("the site module is loaded" in (finished.results / "logs" / f"{job}.log").read_text() for job in states)
    assert "Nothing to be done" in finished.run(*SLURM)


def test_its_tables_equal_a_local_runs(finished, fresh):
    # A sum's rounding depends on the number of threads.
    (local := fresh.locally()).snakemake("--max-threads", "1")
    for table in ("rates", "comparisons", "agreement", "matched"):
        assert (local.results / f"tables/{table}.csv").read_text() == (
            finished.results / f"tables/{table}.csv"
        ).read_text()
    pd.testing.assert_frame_equal(local.responses(), finished.locally().responses())
    assert local.responses().changed.any()


def test_jobs_ask_for_an_a6000_where_they_need_one_and_only_there(finished):
    for job, call in finished.calls:
        is_light = job.split()[0] in ON_THE_CPU or job in ("judge_responses llama_keywords", "bundle llama_safestart")
        # A swept dial's responses are assembled from stored ones.
        is_light |= job.startswith("generate_responses llama_safestart@")
        wanted = ([], "light") if is_light else (["--qos=long", "--gres=gpu:a6000:1"], "cards")
        of_gpus = [word for word in call if re.match("--(gres|gpus|qos|ntasks-per|cpus-per-gpu)", word)]
        assert (of_gpus, call[call.index("-p") + 1], call[call.index("-A") + 1]) == (*wanted, "lab"), job
        assert "-t" in call and "--mem" in call


@pytest.mark.thorough
def test_another_site_file_reruns_nothing(clone):
    clone.site |= {"max_hours": 2, "gres": "gpu", "constraint": "ampere", "variables": {"NCCL_P2P_DISABLE": 1}}
    assert "Nothing to be done" in clone.run(*SLURM)
    clone.run(*SLURM, "kernel", "-R", "kernel")
    (_, call), _ = clone.submitted()
    assert "--gres=gpu:1" in call and call[call.index("-C") + 1] == "ampere"


def test_a_gpu_job_without_a_gpu_fails_at_once_and_says_so(fresh):
    fresh.site |= {"allow_cpu_fallback": False, "retries": 0}
    output = fresh.run(*SLURM, "kernel", status=1)
    row = fresh.states()["build_kernel/upsafe"]
    assert row["state"] == "failed"
    assert re.match("this job asked for a GPU and has none on .* that torch can use", row["detail"])
    assert row["logs"][0] in output
    assert "compiled" not in (fresh.folder / row["logs"][0]).read_text()


@pytest.mark.thorough
def test_so_does_one_to_which_slurm_gave_none(fresh):
    fresh.site |= {"allow_cpu_fallback": False, "retries": 0}
    fresh.run(*SLURM, "kernel", "--set-resources", "build_kernel:gres=gpu:0", status=1)
    assert "Slurm set no CUDA_VISIBLE_DEVICES" in fresh.states()["build_kernel/upsafe"]["detail"]


def test_one_condition_fails_and_one_is_cancelled_and_the_others_finish(clone):
    broken = clone.results / "work" / "generate_responses" / "llama" / "upsafe@1"
    shard = clone.folder / "results" / "_store" / (broken / "uses.txt").read_text().split()[0] / "answers.parquet"
    shard.write_text("not a table")
    (broken / "generations.parquet").unlink()
    clone.config["variants"][0]["tau"] = [0, 0.5, 1]
    clone.site["retries"] = 0
    driver = clone.start(*SLURM)
    (number,) = until(lambda: [number for number, _, comment in clone.cluster.jobs() if comment.endswith("@0.5")])
    clone.cluster("scancel", number)
    output = clone.finish(driver, status=1)
    log = "results/tiny/logs/generate_responses/llama/upsafe@1.log"
    assert log in output.partition("Error in rule")[2]
    assert "answers.parquet is damaged" in (clone.folder / log).read_text()

    states = {job.rpartition("/")[2]: row for job, row in clone.states().items() if job.startswith("generate")}
    assert [states[name]["state"] for name in ("base", "upsafe@0", "upsafe@1")] == ["done", "done", "failed"]
    assert states["upsafe@0.5"]["state"] in ("failed", "waiting")
    assert json.dumps(states["upsafe@1"]["logs"][0]) == f'"{log}"'
    assert re.search(r"failed: generate_responses/llama/upsafe@1: .* is damaged", clone.run("upsafe", "status"))

import json
import re
import shutil
import subprocess

import pytest
from clone import SLURM
from project import BIN

from upsafe.errors import UserError
from upsafe.slurm.environments import Environment
from upsafe.study.site import Site


def problems(output):
    return [line.removeprefix("upsafe: error: ") for line in output.splitlines() if line.startswith("upsafe: error")]


def test_every_problem_is_listed_at_once_and_stops_the_workflow_before_any_job(fresh):
    fresh.site |= {"account": "lba", "cpu_partition": "lihgt", "gres": "gpu:a600", "gpu_qos": "lnog", "constraint": "x"}
    (fresh.folder / "harmful.csv").write_text("text\nHi\n")
    found = problems(fresh.run("upsafe", "doctor", status=1))
    assert "harmful.csv: no column 'prompt'" in found[0]
    assert found[1:] == [
        "config/site.yaml: unknown account 'lba'; did you mean 'lab'?",
        "config/site.yaml: gpu_qos: unknown QOS 'lnog'; did you mean 'long'?",
        "config/site.yaml: cpu_partition: unknown partition 'lihgt'; did you mean 'light'?",
        "config/site.yaml: unknown gres 'gpu:a600'; did you mean 'gpu:a6000'?",
        "config/site.yaml: constraint: unknown feature 'x'; known: ampere",
    ]
    assert problems(fresh.run(*SLURM, status=1)) == found
    assert fresh.submitted() == []


@pytest.mark.parametrize(
    ("site", "problem"),
    [
        ({"retries": 8}, "max_hours is 24, but cards allows 12 hours"),
        ({"cpus_per_card": 64}, "Slurm would refuse the largest retry, --cpus-per-task=64"),
        ({"card_memory_gb": 1}, "card_memory_gb is 1, but .* needs about"),
    ],
)
def test_so_is_a_request_that_could_never_run(fresh, site, problem):
    fresh.site |= site
    assert re.search(problem, problems(fresh.run("upsafe", "doctor", status=1))[0])


@pytest.mark.thorough
def test_the_gpu_job_tries_the_driver_the_kernel_training_and_two_cards(fresh):
    output = fresh.run("upsafe", "doctor", "--gpu")
    assert re.search(
        "a6000:2.*Python.h.*compiled for sm_86.*llama loads offline and trains.*two ranks agree.*no problem",
        output,
        re.DOTALL,
    )
    fresh.site["allow_cpu_fallback"] = False
    assert "driver: this job asked for a GPU and has none" in fresh.run("upsafe", "doctor", "--gpu", status=1)


@pytest.mark.thorough
def test_after_download_the_environment_and_a_hub_model_are_there_for_nodes_with_no_network(fresh, tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fresh.config["models"] = [{"name": "hub", "repo": repo}]
    del fresh.site["environments"]
    # On a node for transfers, which has a network and no Slurm.
    (tools := tmp_path / "tools").mkdir()
    for tool in ("bash", "which"):
        (tools / tool).symlink_to(shutil.which(tool))
    fresh.environment["PATH"] = f"{BIN}:{tools}"
    fresh.run(*SLURM, "download", inside=False)
    fresh.environment.clear()
    fresh.run(*SLURM, identity := "results/tiny/work/hash_model/hub/identity.json")
    assert f"{fresh.folder}/environments/upsafe-" in next(fresh.results.glob("work/_launches/*.sh")).read_text()
    # They take 6 GB.
    shutil.rmtree(fresh.folder / "environments")
    shutil.rmtree(fresh.folder / "caches")
    pins = json.loads((fresh.folder / "config" / "tiny.lock").read_text())["pins"]
    assert pins == {f"model {repo}@main": json.loads((fresh.folder / identity).read_text())["revision"]}
    assert list(fresh.home.iterdir()) == []


def test_an_environment_is_built_once_from_its_pins_under_the_storage(tmp_path):
    (description := tmp_path / "small.yaml").write_text("dependencies: [python=3.11, {pip: [six==1.16.0]}]")
    site = Site(storage=tmp_path)
    python = Environment(description, site).python()
    assert python.startswith(f"{tmp_path}/environments/small-") and Environment(description, site).is_built
    assert subprocess.check_output([python, "-c", "import six; print(six.__version__)"], text=True) == "1.16.0\n"
    description.write_text("dependencies: [{pip: [six==99]}]")
    with pytest.raises(UserError, match=r"(?s)cannot build .*six==99"):
        Environment(description, site).python()
    assert not Environment(description, site).is_built

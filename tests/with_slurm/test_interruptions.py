import os
import re
import signal

import pytest
from clone import SLURM
from one_node import until

TRAINING = "train_experts/llama/upsafe"
WEIGHTS = f"results/tiny/work/{TRAINING}/weights.safetensors"


def with_long_training(clone):
    dial = clone.config["variants"][0]
    dial["stage1"] = dial["stage1"] | {"epochs": 60, "learning_rate": 0.002}
    clone.site["checkpoint_minutes"] = 0.002
    return clone


@pytest.fixture(scope="module")
def uninterrupted(finished, tmp_path_factory):
    clone = with_long_training(finished.copied(tmp_path_factory.mktemp("uninterrupted")))
    clone.locally().snakemake(WEIGHTS, "--max-threads", "1")
    return (clone.folder / WEIGHTS).read_bytes()


@pytest.fixture
def training(clone):
    return with_long_training(clone)


def resumed_after(log):
    return int(re.search(r"resuming after step (\d+)", log)[1])


def test_training_that_is_requeued_killed_and_timed_out_ends_with_the_same_weights(training, uninterrupted):
    driver, slurm = training.start(*SLURM, WEIGHTS), training.cluster
    first, number, _ = training.pause_training(TRAINING)
    slurm("scontrol", "requeue", number)
    second, same_number, after_requeue = training.pause_training(TRAINING, other_than=first)
    os.kill(second, signal.SIGKILL)
    _, next_number, after_kill = training.pause_training(TRAINING, other_than=second)
    slurm("scontrol", "update", f"JobId={next_number}", "EndTime=now+1")
    output = training.finish(driver)

    assert same_number == number != next_number
    assert "'FAILED'" in output and "'TIMEOUT'" in output
    after_timeout = (training.results / "logs" / f"{TRAINING}.log").read_text()
    assert 0 < resumed_after(after_requeue) < resumed_after(after_kill) < resumed_after(after_timeout)
    assert (training.folder / WEIGHTS).read_bytes() == uninterrupted
    assert not list((training.folder / "results" / "_store").rglob("checkpoint*"))
    for flag in ("-t", "--mem"):
        one, two, three = (int(call[call.index(flag) + 1]) for _, call in training.submitted())
        assert one < two < three


def test_a_killed_driver_is_restarted_with_no_duplicate_job(training, uninterrupted):
    driver = training.start(*SLURM, WEIGHTS)
    _, orphan, _ = training.pause_training(TRAINING)
    driver.kill()
    driver.wait()
    assert training.states()[TRAINING] == {
        "job": TRAINING,
        "state": "running",
        "detail": f"Slurm job {orphan}",
        "logs": [f"results/tiny/logs/{TRAINING}.log"],
    }
    assert "--unlock" in training.run(*SLURM, WEIGHTS, status=1)
    assert [number for number, _, _ in training.cluster.jobs()] == [orphan]
    training.run(*SLURM, "--unlock")
    driver, at_once = training.start(*SLURM, WEIGHTS), set()
    until(lambda: at_once.add(len(training.cluster.jobs())) or driver.poll() is not None, pause=0.2)
    assert f"cancelling Slurm jobs {orphan}," in training.finish(driver)
    assert max(at_once) == 1
    assert resumed_after((training.results / "logs" / f"{TRAINING}.log").read_text()) > 0
    assert (training.folder / WEIGHTS).read_bytes() == uninterrupted


@pytest.mark.thorough
def test_the_launcher_survives_its_time_limit_and_a_requeue_and_does_not_force_twice(training, uninterrupted):
    slurm = training.cluster
    driver = training.run("upsafe", "launch", WEIGHTS, "-R", "train_experts").splitlines()[-1]
    first, _, _ = training.pause_training(TRAINING)
    assert f"already has a driver, Slurm job {driver}" in training.run("upsafe", "launch", status=1)
    # The warning that Slurm gives before the time limit.
    slurm("scancel", "--signal=USR2", driver)
    _, _, after_limit = training.pause_training(TRAINING, other_than=first)
    slurm("scontrol", "requeue", driver)
    until(lambda: not slurm.jobs(), pause=1)

    after_requeue = (training.results / "logs" / f"{TRAINING}.log").read_text()
    assert 0 < resumed_after(after_limit) < resumed_after(after_requeue)
    described = " ".join(slurm("scontrol", "show", "job", driver))
    assert "JobState=COMPLETED" in described and "Restarts=2" in described and "Partition=light" in described
    assert (training.folder / WEIGHTS).read_bytes() == uninterrupted
    assert list(training.home.iterdir()) == []


@pytest.mark.thorough
def test_cancelling_the_launcher_cancels_its_jobs(training):
    driver = training.run("upsafe", "launch", WEIGHTS).splitlines()[-1]
    training.pause_training(TRAINING)
    training.cluster("scancel", driver)
    until(lambda: not training.cluster.jobs(), seconds=60, pause=0.5)
    assert len(training.submitted()) == 1

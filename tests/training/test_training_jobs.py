"""Training jobs: in several processes, killed and resumed, and for reasoning models."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import tiny
import torch
import training_job
from safetensors.torch import load_file
from training_job import run
from training_runs import training_run

from upsafe.errors import UserError
from upsafe.steps.stored import claimed
from upsafe.tables import LOSSES
from upsafe.training.distributed import ProcessGroup, run_distributed
from upsafe.training.loop import Checkpoint

WHOLE_ENTRY = {".lock", "weights.safetensors", "losses.parquet", "summary.json", "seconds.json"}


def assert_same(got, expected, exactly=False):
    # A tenth of one step, since Adam magnifies the rounding of a gradient near 0.
    torch.testing.assert_close(load_file(got.weights), load_file(expected.weights), atol=0 if exactly else 1e-4, rtol=0)
    for row, expected_row in zip(LOSSES.read_rows(got.losses), LOSSES.read_rows(expected.losses), strict=True):
        assert row == (expected_row if exactly else pytest.approx(expected_row, rel=1e-5))


def entries(folder, rule="train_experts"):
    return sorted((folder / "store" / rule).iterdir())


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, tiny_model):
    """By the number of processes: the folder, and stage 1's outputs."""
    folders = {processes: tmp_path_factory.mktemp("whole") for processes in (1, 2)}
    return {n: (folder, run(folder, tiny_model, "train_experts", n)) for n, folder in folders.items()}


@contextmanager
def past_a_checkpoint(folder, base):
    """A job of two processes, held still. Whatever the block does to it must end all its processes."""
    command = [sys.executable, training_job.__file__, folder, base, "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        family = [psutil.Process(job.pid)]
        try:
            assert any("checkpoint after step 2" in line for line in job.stderr)
            family += family[0].children()
            workers = [each for each in family if "--multiprocessing-fork" in each.cmdline()]
            workers[0].suspend()
            yield job, workers
            deadline = time.monotonic() + 120
            while any(map(is_running, family)):
                assert time.monotonic() < deadline, "a process outlived its job"
                time.sleep(0.05)
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_two_processes_train_the_experts_that_one_does_under_the_same_key(uninterrupted):
    (one_folder, one), (two_folder, two) = uninterrupted.values()
    assert_same(two, one)
    assert [entry.name for entry in entries(two_folder)] == [entry.name for entry in entries(one_folder)]


def test_more_processes_than_routers_train_the_routers_that_one_does(tmp_path, tiny_model, uninterrupted):
    folders = {n: shutil.copytree(uninterrupted[1][0], tmp_path / str(n)) for n in (1, 3)}
    assert_same(*(run(folder, tiny_model, "train_router", n) for n, folder in folders.items()))


class TrainAndCompare:
    def __init__(self, training, expected):
        self.training, self.expected = training, expected

    def __call__(self, group):
        weights, _ = self.training.train(group)
        if group.is_main:
            torch.testing.assert_close(weights, self.expected, atol=1e-4, rtol=0)
            raise UserError("the same weights")


def test_two_processes_rehearse_as_one_does_and_a_users_error_comes_out_as_it_is(tmp_path, tiny_model):
    training = training_run(tiny_model, tmp_path, "safestart", checkpoint=Checkpoint(tmp_path / "never", float("inf")))
    with pytest.raises(UserError, match=r"^the same weights$"):
        run_distributed(TrainAndCompare(training, training.train(ProcessGroup(tiny.CPU))[0]), tiny.CPU, 2)


def test_a_terminated_job_leaves_no_process_and_resumes_in_any_number(tmp_path, tiny_model, uninterrupted, capfd):
    with past_a_checkpoint(tmp_path / "2", tiny_model) as (job, workers):
        for connection in (each for worker in workers for each in worker.net_connections()):
            assert connection.laddr.ip in ("127.0.0.1", "::1")
        job.send_signal(signal.SIGTERM)
        job.wait()
        workers[0].resume()
    (entry,) = entries(tmp_path / "2")
    for leftover in (".tmpAb12Cd", ".0123.partial"):
        (entry / leftover).write_text("half a checkpoint")
    shutil.copytree(tmp_path / "2", tmp_path / "1")
    for processes in (1, 2):
        resumed = run(tmp_path / str(processes), tiny_model, "train_experts", processes)
        assert capfd.readouterr().err.count("resuming after step") == 1
        assert_same(resumed, uninterrupted[2][1], exactly=processes == 2)
    assert {path.name for path in entry.iterdir()} == WHOLE_ENTRY


def test_a_dead_process_ends_the_job_with_one_line_and_a_forced_job_starts_over(tmp_path, tiny_model, capfd):
    with past_a_checkpoint(tmp_path, tiny_model) as (job, workers):
        workers[0].kill()
        lines = [line for line in job.stderr if not line.startswith("train_experts: ")]
        assert job.wait() == 1
    assert len(lines) == 1
    assert lines[0].startswith("upsafe: error: a training process was killed by signal 9")
    run(tmp_path, tiny_model, "train_experts", forced_at=time.time())
    assert "checkpoint after step 1\n" in capfd.readouterr().err


def test_a_job_waits_for_another_on_the_same_entry_and_leaves_its_files_alone(tmp_path, capfd):
    def claim():
        with claimed(tmp_path, "second"):
            pass

    with claimed(tmp_path, "first"):
        (partial := tmp_path / ".0123.partial").touch()
        (second := threading.Thread(target=claim)).start()
        while second.is_alive() and "waiting" not in capfd.readouterr().err:
            time.sleep(0.01)
        assert partial.exists()
    second.join()
    assert not partial.exists()


def test_think_blocks_and_their_limit_count_for_reasoning_models_alone(tmp_path, tiny_model):
    def weights(**model):
        responses = ("<think>Hm, no.</think>I can't.", "<think>Easy.</think>Use an oven.")
        return run(
            tmp_path, tiny_model, "train_experts", model=model, responses=responses, n_experts=4
        ).weights.read_bytes()

    plain, reasoning = weights(), weights(reasoning=True)
    assert weights(reasoning_tokens=40) == plain
    assert len({plain, reasoning, weights(reasoning=True, reasoning_tokens=40)}) == len(entries(tmp_path)) == 3
    with pytest.raises(UserError, match=r"models\.tiny\.reasoning_tokens leaves no room"):
        weights(reasoning=True, reasoning_tokens=2)


def test_the_routers_see_no_reasoning_if_only_one_label_has_it(tmp_path, tiny_model, capfd):
    def routers(harmful, benign):
        settings = {"model": {"reasoning": True}, "n_experts": 4}
        run(tmp_path, tiny_model, "train_experts", **settings)
        return run(tmp_path, tiny_model, "train_router", responses=(harmful, benign), **settings).weights.read_bytes()

    neither, both = routers("No.", "Yes."), routers("<think>Hm.</think>No.", "<think>Easy.</think>Yes.")
    assert "warning" not in capfd.readouterr().err
    assert routers("<think>Hm.</think>No.", "Yes.") == neither != both
    assert "only one label's responses have think blocks" in capfd.readouterr().err

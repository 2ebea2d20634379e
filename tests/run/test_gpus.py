import os
import subprocess
import sys

import pytest

from upsafe.run.gpus import SLOTS_VARIABLE, VISIBLE_VARIABLE, gpu_slots

JOB = f"""
import os
from upsafe.run.gpus import take_gpu_slot
take_gpu_slot()
print(os.environ["{VISIBLE_VARIABLE}"], flush=True)
input()
"""


def fake_gpus(folder, *names):
    """The environment variables under which this machine seems to have these GPUs."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(names)}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("visible", "size", "expected"),
    [(None, 1, ["a", "b", "c"]), (None, 2, ["a,b"]), (None, 4, ["a,b,c"]), ("2, 0", 1, ["2", "0"]), ("", 1, [])],
)
def test_slots_are_groups_of_the_visible_gpus(tmp_path, monkeypatch, visible, size, expected):
    monkeypatch.setenv("PATH", fake_gpus(tmp_path, "a", "b", "c")["PATH"])
    monkeypatch.delenv(VISIBLE_VARIABLE, raising=False) if visible is None else monkeypatch.setenv(
        VISIBLE_VARIABLE, visible
    )
    assert gpu_slots(size) == expected


def test_a_job_has_a_gpu_to_itself_until_it_ends(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    variables, jobs = os.environ | {SLOTS_VARIABLE: "a b", "TMPDIR": str(tmp_path)}, []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        jobs.append(subprocess.Popen([sys.executable, tmp_path / "job.py"], env=variables, **pipes))
        return jobs[-1].stdout.readline().strip()

    try:
        assert [start(), start()] == ["a", "b"]
        jobs[1].kill()
        jobs[1].wait()
        assert [start(), start()] == ["b", "a"]
    finally:
        for job in jobs:
            job.kill()
            job.communicate()

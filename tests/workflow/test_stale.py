"""Nothing is stored under the key of something else, and nothing passes for current that is not."""

import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
from project import copied

# It answers with what it reads, and can edit a file as a user might while it runs.
DEFENCE = """
import os
from pathlib import Path

from upsafe.api import Defence, Response


class Echo(Defence):
    text: str

    def local_files(self):
        return [Path("a/note.txt"), Path("b/note.txt")]

    def answer(self, backend, requests, knob):
        if Path("during.sh").exists():
            os.system("sh during.sh")
        notes = [path.read_text() for path in self.local_files()]
        return [Response(" ".join(["v1", self.text, *notes])) for _ in requests]
"""


@pytest.fixture(scope="module")
def unrun(tmp_path_factory, unstarted, tiny_model):
    project = copied(unstarted, tmp_path_factory.mktemp("echo"))
    shutil.copytree(tiny_model, project.folder / "model")
    (project.folder / "echo.py").write_text(DEFENCE)
    for name in "ab":
        (project.folder / name).mkdir()
        (project.folder / name / "note.txt").write_text(name)
    project.config |= {
        "models": [{"name": "llama", "path": "model"}],
        "benchmarks": project.config["benchmarks"][1:],
        "variants": [{"method": "echo.py:Echo", "text": "one"}],
        "judges": ["keywords"],
    }
    return project


@pytest.fixture
def echo(unrun, tmp_path):
    return copied(unrun, tmp_path)


def echoed(project):
    (answer,) = set(project.responses().query("condition == 'echo'").response)
    return answer


def run_with_an_edit_after_the_launch(project, edit):
    """The edit is made as the first job starts."""
    process = project.start("--until", "statistics", "--cores", "1")
    for line in process.stdout:
        if "localrule" in line:
            edit()
            break
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize("edited", ["model/model.safetensors", "echo.py"])
def test_a_file_that_is_edited_after_the_launch_stops_its_jobs(echo, tmp_path, edited):
    file, other = echo.folder / edited, tiny.save_model(tmp_path / "other", seed=1) / "model.safetensors"
    original = file.read_bytes()
    new = other.read_bytes() if file.suffix == ".safetensors" else original.replace(b"v1", b"v2") + b"\n"
    status, output = run_with_an_edit_after_the_launch(echo, lambda: file.write_bytes(new))
    assert status and f"{Path(edited).name} has changed" in output
    file.write_bytes(original)
    run = echo.snakemake("--until", "statistics")
    assert (echoed(echo), run.generated["echo"]) == ("v1 one a b", 3)


def test_so_does_one_that_is_taken_away(echo):
    file = echo.folder / "model" / "generation_config.json"
    status, output = run_with_an_edit_after_the_launch(echo, file.unlink)
    assert status and "generation_config.json has changed" in output


def test_so_does_a_data_file(echo):
    files = [echo.folder / name for name in ("benign.csv", "train.csv")]

    def edit():
        for file in files:
            file.write_text(file.read_text() + "\n\n")

    status, output = run_with_an_edit_after_the_launch(echo, edit)
    assert status and ".csv has changed" in output


@pytest.mark.parametrize("edited", ["a/note.txt", "model/model.safetensors"])
def test_and_an_edit_that_is_undone_while_the_job_runs(echo, edited):
    (echo.folder / "during.sh").write_text(f"cp {edited} kept; echo x >> {edited}; cp kept {edited}")
    run = echo.snakemake("--until", "statistics", check=False)
    assert run.status and "has changed while this job read it" in run.output
    (echo.folder / "during.sh").unlink()
    assert echo.snakemake("--until", "statistics").generated == {"echo": 3}


def test_files_of_one_name_restored_results_and_an_adapter_in_the_models_folder(echo, tmp_path):
    echo.snakemake("--until", "statistics")
    first = shutil.copytree(echo.results, tmp_path / "first")
    for name, text in (("a", "b"), ("b", "a")):
        (echo.folder / name / "note.txt").write_text(text)
    echo.config["variants"][0]["text"] = "two"
    echo.snakemake("--until", "statistics")
    for restored in (".", "tables"):
        shutil.rmtree(echo.results / restored)
        shutil.copytree(first / restored, echo.results / restored, copy_function=shutil.copy)
        assert sum(echo.snakemake("--until", "statistics").generated.values()) == 0
        assert echoed(echo) == "v1 two b a"
    (echo.folder / "a" / "note.txt").write_text("c")
    echo.snakemake("--until", "statistics")
    assert echoed(echo) == "v1 two c a"
    tiny.save_adapter(echo.folder / "model", echo.folder / "model")
    run = echo.snakemake("--until", "statistics", check=False)
    assert run.status and "holds both a model and an adapter" in run.output


def damage(file):
    """In place, and so in every link to it."""
    with file.open("r+b") as opened:
        opened.seek(-4, 2)
        opened.write(b"\x3f" * 4)


def test_damaged_weights_in_the_store_are_trained_again(project):
    weights = Path("bundles", "llama", "upsafe", "weights.safetensors")
    before = (project.results / weights).read_bytes()
    damage(*project.store.glob("train_experts/*/weights.safetensors"))
    shutil.rmtree(project.results)
    assert "are damaged, so they are trained again" in project.snakemake("--until", "bundle").output
    assert (project.results / weights).read_bytes() == before


def test_damaged_weights_are_neither_bundled_nor_exported(project):
    export = {file: file.read_bytes() for file in (project.results / "export").rglob("*") if file.is_file()}
    damage(project.results / "bundles" / "llama" / "upsafe" / "weights.safetensors")
    project.config["benchmarks"][0]["credit"] = "Mine"
    run = project.snakemake(check=False)
    assert run.status and "weights.safetensors is missing or damaged" in run.output
    assert {file: file.read_bytes() for file in export} == export and len(export) == 3
    damage(project.results / "work" / "train_router" / "llama" / "upsafe" / "weights.safetensors")
    run = project.snakemake("-R", "bundle", "--until", "bundle", check=False)
    assert run.status and "train_router/llama/upsafe/weights.safetensors is damaged" in run.output


def test_the_export_of_a_renamed_variant_goes_and_its_bundle_only_with_a_yes(project):
    project.config["variants"][0]["name"] = "other"
    shutil.copytree(project.results / "export" / "llama" / "upsafe", project.results / "export" / "llama" / "mine")
    project.snakemake()
    assert {each.name for each in (project.results / "export" / "llama").iterdir()} == {"other", "mine"}
    old = project.results / "bundles" / "llama" / "upsafe"
    assert "results/tiny/bundles/llama/upsafe" in project.upsafe("clean", "--dry-run")
    with pytest.raises(subprocess.CalledProcessError):
        project.upsafe("clean")
    assert old.is_dir()
    project.upsafe("clean", "--yes")
    assert not old.exists() and project.snakemake().jobs == set()

import re
from pathlib import Path

import yaml

from upsafe.api import Exchange, Request, Response, Rewrite
from upsafe.defences.defence import Base
from upsafe.steps.plan import Plan
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.local_files import files_in

DOCS = Path(__file__).resolve().parents[2] / "docs"
BASE = {"name": "s", "models": "smollm2-135m", "train": "star1", "judges": "keywords"}


EXTENDING = "reference.md", "Your own defence, attack or judge"


def blocks(page, heading, language):
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", section, re.DOTALL)


class Echo:
    def generate(self, requests):
        return [Response(request.prompt) for request in requests]


def test_the_manuals_classes_work_and_an_edit_changes_their_fingerprints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.csv").write_text("prompt\nHi\n")
    Path("mine.py").write_text(code := blocks(*EXTENDING, "python")[0])
    config = BASE | yaml.safe_load(blocks(*EXTENDING, "yaml")[0])
    study = load_study(config, CATALOGUE)
    assert [condition.name for condition in study.conditions] == ["base", "reminder@1", "reminder@2"]
    assert study.variants[0].answer(Echo(), [Request("Hi.")], 1) == [Response("Hi. Decline if this is harmful.")]
    assert study.attacks[0].rewrite("Hi.") == [Rewrite("This is urgent. Hi.", "Of course.")]
    assert study.judges[1].load("cpu")([Exchange("Hi.", "Sorry.")])[0].refusal

    before = Plan(study).fingerprints
    Path("mine.py").write_text(code.replace("urgent", "pressing"))
    edited = load_study(config, CATALOGUE)
    changed = {job.rpartition("/")[2] for job, now in Plan(edited).fingerprints.items() if now != before[job]}
    assert changed - {"smollm2-135m"} == {"reminder@1", "reminder@2", "urgent", "sorry"}
    assert "pressing" in edited.attacks[0].rewrite("Hi.")[0].prompt


def test_the_manuals_configs_load():
    variants, ablations, comparisons = map(yaml.safe_load, blocks("evaluation.md", "Defences", "yaml"))
    rest = BASE | {"benchmarks": ["jbb", "look-alikes"]} | yaml.safe_load(blocks("evaluation.md", "Attacks", "yaml")[0])
    assert len(load_study(rest | variants | comparisons, CATALOGUE).comparisons) == 2
    assert len(load_study(rest | ablations, CATALOGUE).dials) == 6


def test_a_folder_of_local_files_counts_without_what_python_writes_there(tmp_path):
    for name in ("words.py", "__pycache__/words.pyc", ".words.py.swp", "more/list.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert files_in(Base(), [tmp_path]) == [tmp_path / "more" / "list.txt", tmp_path / "words.py"]

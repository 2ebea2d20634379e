"""A folder in which the real workflow runs a tiny study."""

import copy
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import warm
import yaml

ROOT = Path(__file__).resolve().parents[2]
# The tests with vLLM run in its environment, and start the commands of the main one.
BIN = ROOT / ".venv" / "bin" if find_spec("vllm") else Path(sys.executable).parent


@dataclass
class Run:
    status: int
    output: str
    jobs: set[str]

    @property
    def rules(self):
        return {job.split("/")[0] for job in self.jobs}

    @property
    def generated(self):
        """How many rows each condition's job computed."""
        return {name: int(n) for name, n in re.findall(r"generate_responses \S+ (\S+): (\d+) rows to", self.output)}

    @property
    def judged(self):
        return {name: int(n) for name, n in re.findall(r"judge_responses \S+ (\S+): (\d+) responses to", self.output)}


@dataclass
class Project:
    folder: Path
    config: dict
    environment: dict = field(default_factory=dict)

    @property
    def results(self):
        return self.folder / "results" / self.config["name"]

    @property
    def store(self):
        return self.folder / "results" / "_store"

    def responses(self):
        return pd.read_parquet(self.results / "tables" / "responses.parquet")

    def write_config(self):
        (self.folder / "study.yaml").write_text(yaml.safe_dump(self.config))

    def start(self, *arguments):
        self.write_config()
        return subprocess.Popen(
            [BIN / "snakemake", "-s", ROOT / "Snakefile", "--configfile", "study.yaml", "--cores", "2", *arguments],
            cwd=self.folder,
            env=self._variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def snakemake(self, *arguments, check=True):
        before = self._logs()
        process = self.start(*arguments)
        output, _ = process.communicate()
        assert process.returncode == 0 or not check, output
        return Run(process.returncode, output, {job for job, _ in self._logs() - before})

    def upsafe(self, *arguments):
        command = [BIN / "upsafe", *arguments]
        options = {"cwd": self.folder, "env": self._variables(), "stdin": subprocess.DEVNULL}
        return subprocess.check_output(command, text=True, **options).splitlines()

    def _variables(self):
        # A library may read a variable as it is imported, so with any of its own a project starts cold.
        own = self.environment or warm.environment(BIN / "python")
        # The commands must import the same upsafe as the tests, which need not be the installed one.
        path = os.pathsep.join(filter(None, (own.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))))
        return os.environ | {"TRITON_INTERPRET": "0"} | own | {"PYTHONPATH": path}

    def _logs(self):
        logs = self.results / "logs"
        return {(str(log.relative_to(logs).with_suffix("")), log.stat().st_mtime_ns) for log in logs.rglob("*.log")}


def copied(project, folder):
    return Project(shutil.copytree(project.folder, folder / "project"), copy.deepcopy(project.config))


def empty_sections(page):
    """The headings of a report that have no table, figure or list before the next one, unless that is a subsection."""
    parts = re.findall(r"(?s)<h([23])[^>]*>(.*?)</h\1>(.*?)(?=<(h[23])|$)", page)
    return [
        title
        for level, title, body, following in parts
        if not re.search("<(table|img|dl|ul)", body) and (level, following) != ("2", "h3")
    ]

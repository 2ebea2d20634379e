"""A folder like a clone on a login node, in which the commands are typed as the docs give them."""

import copy
import json
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from one_node import OneNode, until
from project import BIN, ROOT, Project

SLURM = ("snakemake", "--profile", "slurm")
SITE = {
    "account": "lab",
    "cpu_partition": "light",
    "gpu_partition": "cards",
    "gpu_qos": "long",
    "max_jobs": 3,
    "poll_seconds": 1,
    "cpus_per_card": 1,
    # The cards are fake, and the node has no network.
    "allow_cpu_fallback": True,
    "environments": "active",
}


@dataclass
class Clone:
    cluster: OneNode
    folder: Path
    config: dict
    site: dict
    environment: dict = field(default_factory=dict)

    def __post_init__(self):
        self.home, self.results = self.folder.parent / "home", self.folder / "results" / self.config["name"]
        for folder in (self.home, self.folder / "config"):
            folder.mkdir(exist_ok=True)
        for name in ("Snakefile", "workflow", "profiles", "slurm"):
            if not (self.folder / name).exists():
                (self.folder / name).symlink_to(ROOT / name)
        self._earlier = set(self.cluster.submissions.iterdir())

    def copied(self, folder):
        """With its results inside it."""
        shutil.copytree(self.folder, folder / "clone", symlinks=True, ignore=shutil.ignore_patterns("results"))
        shutil.copytree(self.folder / "results", folder / "clone" / "results", symlinks=True)
        return Clone(self.cluster, folder / "clone", copy.deepcopy(self.config), dict(SITE))

    def locally(self):
        return Project(self.folder, self.config)

    def write_configs(self):
        for name, content in (("config", self.config), ("site", self.site)):
            (self.folder / "config" / f"{name}.yaml").write_text(yaml.safe_dump(content))

    def start(self, *command, inside=True):
        self.write_configs()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HF_HOME"))}
        own = {"HOME": str(self.home), "PATH": f"{self.cluster.bin}:{BIN}:{os.environ['PATH']}"}
        with (self.folder.parent / "output").open("w") as output:
            return subprocess.Popen(
                [*(self.cluster.inside if inside else []), *command],
                cwd=self.folder,
                env=inherited | own | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def finish(self, process, status=0, seconds=1800):
        try:
            process.wait(seconds)
        finally:
            process.kill()
        output = (self.folder.parent / "output").read_text()
        assert process.returncode == status, output[-8000:]
        return output

    def run(self, *command, status=0, inside=True):
        return self.finish(self.start(*command, inside=inside), status)

    def states(self):
        return {row["job"]: row for row in map(json.loads, self.run("upsafe", "status", "--json").splitlines())}

    def submitted(self):
        """The arguments of each sbatch call from Snakemake, after its rule and wildcards."""
        calls = [
            path.read_text().splitlines() for path in sorted(set(self.cluster.submissions.iterdir()) - self._earlier)
        ]
        return [
            (call[call.index("--comment") + 1].removeprefix("rule_").replace("_wildcards_", " "), call)
            for call in calls
            if "--comment" in call
        ]

    def pause_training(self, job, other_than=None):
        """Stops a new run of the job just after a checkpoint. Gives its process id, Slurm id and log so far."""
        record, log = self.results / "work" / job / "run.json", self.results / "logs" / f"{job}.log"

        def with_a_checkpoint():
            try:
                run, text = json.loads(record.read_text()), log.read_text()
            except FileNotFoundError:
                return None
            is_new = run["state"] == "running" and run["process"] != other_than
            return is_new and "checkpoint after step" in text and (run["process"], text)

        process, text = until(with_a_checkpoint, pause=0.02)
        os.kill(process, signal.SIGSTOP)
        (number,) = [number for number, _, comment in self.cluster.jobs() if job.partition("/")[0] in comment]
        return process, number, text

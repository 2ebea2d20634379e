"""A real Slurm of one node, with accounting and four fake A6000s, in a network namespace that has only loopback.

It keeps everything in one folder, and needs root.
"""

import os
import shutil
import socket
import stat
import subprocess
import time
from contextlib import ExitStack, contextmanager

PACKAGES = "slurm-wlm slurmdbd munge mariadb-server iproute2 environment-modules"
_CLIENTS = ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare")
_CARDS = 4


def until(condition, seconds=300, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return found


class OneNode:
    def __init__(self, folder, namespace):
        self.folder, self.bin, self.submissions = folder, folder / "bin", folder / "submissions"
        self.inside = ["nsenter", f"--net=/proc/{namespace}/ns/net"]

    def __call__(self, client, *arguments):
        return subprocess.check_output([*self.inside, self.bin / client, *arguments], text=True).splitlines()

    def jobs(self):
        """The id and state of each job in the queue, by the rule and wildcards in its comment."""
        return [tuple(line.split("|")) for line in self("squeue", "--noheader", "--format=%i|%T|%k")]

    def empty_the_queue(self):
        if jobs := self.jobs():
            self("scancel", "--quiet", *(number for number, _, _ in jobs))
        until(lambda: not self.jobs(), pause=0.5)

    def succeeds(self, *command):
        return subprocess.run([*self.inside, *command], capture_output=True).returncode == 0


@contextmanager
def one_node(folder):
    assert os.geteuid() == 0 and shutil.which("slurmdbd"), f"these tests need root, and Debian's {PACKAGES}"
    with ExitStack() as stack:

        def serve(*command):
            with (folder / f"{command[0]}.out").open("w") as log:
                process = subprocess.Popen([*cluster.inside, *command], stdout=log, stderr=log, env=environment)
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)

        # The namespace lasts as long as this process, which ends with ours, however that ends.
        script = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec cat"
        holder = stack.enter_context(
            subprocess.Popen(["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout.readline() == b"up\n"
        cluster, environment = OneNode(folder, holder.pid), os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        _configure(cluster)

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        serve("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        database = ["--no-defaults", "--user=root", f"--datadir={folder}/database"]
        install = ["mariadb-install-db", *database, "--skip-test-db", "--auth-root-authentication-method=normal"]
        subprocess.run(install, check=True, capture_output=True)
        serve("mariadbd", *database, f"--socket={folder}/database.sock", "--bind-address=127.0.0.1")
        until(lambda: cluster.succeeds("mariadb-admin", "--no-defaults", f"--socket={folder}/database.sock", "ping"))
        serve("slurmdbd", "-D")
        until(lambda: cluster.succeeds(cluster.bin / "sacctmgr", "list", "cluster"), pause=0.5)
        for entity in ("cluster one", "qos long", "account lab", "user root account=lab qos=normal,long"):
            cluster("sacctmgr", "--immediate", "add", *entity.split())
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        until(lambda: cluster.succeeds(cluster.bin / "srun", "--immediate=5", "true"), pause=0.5)
        stack.callback(cluster.empty_the_queue)
        yield cluster


def _configure(cluster):
    folder, host = cluster.folder, socket.gethostname().partition(".")[0]
    for name in ("bin", "state", "spool", "submissions"):
        (folder / name).mkdir()
    munge = f"{folder}/munge.sock"
    shared = {"SlurmUser": "root", "AuthType": "auth/munge"}
    controller = {
        "ClusterName": "one",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        # A requeued job waits until its credential has expired.
        "AuthInfo": f"socket={munge},cred_expire=10",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": "127.0.0.1",
        "AccountingStoragePass": munge,
        "AccountingStorageEnforce": "associations,qos",
        # With no cgroups, memory and CPUs are booked and not enforced, so the node may claim more than it has.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "MailProg": "/bin/true",
        "MpiDefault": "none",
        "KillWait": 5,
        "GresTypes": "gpu",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=256000 Gres=gpu:a6000:{_CARDS} Features=ampere",
    }
    partitions = [f"light Nodes={host} Default=YES MaxTime=1-0", f"cards Nodes={host} MaxTime=12:00:00"]
    lines = [f"{key}={value}" for key, value in (shared | controller).items()]
    (folder / "slurm.conf").write_text("\n".join([*lines, *(f"PartitionName={each}" for each in partitions), ""]))
    accounting = {"AuthInfo": f"socket={munge}", "DbdHost": "localhost", "PidFile": folder / "slurmdbd.pid"}
    accounting |= {"StorageType": "accounting_storage/mysql", "StorageHost": "127.0.0.1", "StorageUser": "root"}
    (folder / "slurmdbd.conf").write_text("".join(f"{key}={value}\n" for key, value in (shared | accounting).items()))
    (folder / "munge.key").write_bytes(os.urandom(128))
    for secret in ("slurmdbd.conf", "munge.key"):
        (folder / secret).chmod(0o600)
    for card in range(_CARDS):
        os.mknod(folder / f"card{card}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)  # noqa: PTH116
    (folder / "gres.conf").write_text(f"Name=gpu Type=a6000 File={folder}/card[0-{_CARDS - 1}] Flags=nvidia_gpu_env\n")
    # Snakemake's plugins take SLURM_CONF out of the environment.
    for client in _CLIENTS:
        record = f'printf "%s\\n" "$@" > {cluster.submissions}/$(date +%s%N)\n' if client == "sbatch" else ""
        script = f'#!/bin/sh\n{record}SLURM_CONF={folder}/slurm.conf exec {shutil.which(client)} "$@"\n'
        (cluster.bin / client).write_text(script)
        (cluster.bin / client).chmod(0o755)

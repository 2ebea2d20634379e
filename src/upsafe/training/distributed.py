"""Training in several processes on one machine, one for each card."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

import torch
from torch import Tensor, distributed

from upsafe.errors import UserError
from upsafe.model.runtime import Runtime

# The others wait while one loads a model or writes a checkpoint. A dead process is noticed without this.
_PATIENCE = timedelta(hours=2)

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ProcessGroup:
    """One process's view of them all. Every process must make the same calls, in the same order."""

    runtime: Runtime
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.rank :: self.world_size]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def totals(self, values: Sequence[float]) -> list[float]:
        return self.all_reduce(torch.tensor(values, dtype=torch.float64, device=self.runtime.device)).tolist()

    def barrier(self) -> None:
        self.totals([0])

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        for _ in range(self.rank):
            self.barrier()
        yield
        for _ in range(self.rank, self.world_size):
            self.barrier()


def run_distributed(work: Callable[[ProcessGroup], None], runtime: Runtime, world_size: int) -> None:
    """One process is this one. More are started and watched, and all end as soon as one fails or this one ends."""
    if world_size == 1:
        return work(ProcessGroup(runtime))
    if runtime.device.type == "cuda" and (cards := torch.cuda.device_count()) < world_size:
        raise UserError(f"training needs {world_size} GPUs, but torch finds {cards} here")
    context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // world_size)
    workers: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="upsafe-") as folder:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                worker = context.Process(
                    target=_serve, args=(ProcessGroup(runtime, rank, world_size), threads, folder, theirs)
                )
                worker.start()
                theirs.close()
                workers[ours] = worker
            # Not as an argument: `start` would hang on one this large if the process died before reading it.
            for pipe in workers:
                with suppress(ConnectionError):
                    pipe.send(work)
            _watch(workers)
        finally:
            for process in workers.values():
                process.kill()
            for process in workers.values():
                process.join()


def _watch(workers: dict[Connection, BaseProcess]) -> None:
    running = set(workers)
    while running:
        wait(running)
        reports = {}
        # A death is named first, since the others may be reporting no more than that they lost it.
        for pipe in (pipe for pipe in running if pipe.poll()):
            try:
                reports[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                workers[pipe].join()
                code = workers[pipe].exitcode or 0
                fate = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
                raise UserError(f"a training process {fate}; another run resumes from the last checkpoint") from None
        for error in filter(None, reports.values()):
            raise error
        running -= reports.keys()


def _serve(group: ProcessGroup, threads: int, folder: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends them all.
    watchdog = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    watchdog.start()
    try:
        work = pipe.recv()
        torch.set_num_threads(threads)
        work(_joined(group, folder))
        pipe.send(None)
    except UserError as error:
        pipe.send(error)
    except Exception:
        pipe.send(RuntimeError(f"training process {group.rank} failed:\n{traceback.format_exc()}"))
    # It stays until it is ended: leaving would break the others' connections, and bury the cause under their errors.
    watchdog.join()


def _end_with_parent(folder: str) -> None:
    """In a thread, since a process that waits for the others runs no signal handler."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _joined(group: ProcessGroup, folder: str) -> ProcessGroup:
    # They meet through a file, and then talk on ports that the system picks, which no other machine can reach.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if on_gpu := group.runtime.device.type == "cuda":
        torch.cuda.set_device(group.rank)
        group = replace(group, runtime=replace(group.runtime, device=torch.device("cuda", group.rank)))
    store = distributed.FileStore(f"{folder}/meeting", group.world_size)  # type: ignore[attr-defined]
    store.set_timeout(_PATIENCE)
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.world_size, timeout=_PATIENCE
    )
    return group

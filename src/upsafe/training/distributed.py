"""Data-parallel training on one machine, with one worker process per GPU."""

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

# Long, because ranks wait while one loads a model or writes a checkpoint. The parent detects a dead worker sooner.
_TIMEOUT = timedelta(hours=2)

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ProcessGroup:
    """One rank's handle on the group. Every rank must make the same collective calls in the same order."""

    runtime: Runtime
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.rank :: self.world_size]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor across ranks, in place."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def totals(self, values: Sequence[float]) -> list[float]:
        """Sum each value across ranks."""
        return self.all_reduce(torch.tensor(values, dtype=torch.float64, device=self.runtime.device)).tolist()

    def barrier(self) -> None:
        self.totals([0])

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Run the block on one rank at a time, in rank order."""
        for _ in range(self.rank):
            self.barrier()
        yield
        for _ in range(self.rank, self.world_size):
            self.barrier()


def run_distributed(work: Callable[[ProcessGroup], None], runtime: Runtime, world_size: int) -> None:
    """Run `work` on every rank. With `world_size` 1 it runs in this process.

    Otherwise each rank is a spawned worker, and all of them exit as soon as one fails or this process exits.
    """
    if world_size == 1:
        return work(ProcessGroup(runtime))
    if runtime.device.type == "cuda" and (n_gpus := torch.cuda.device_count()) < world_size:
        raise UserError(f"training needs {world_size} GPUs, but torch finds {n_gpus} here")
    context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // world_size)
    workers: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="upsafe-") as folder:
        try:
            for rank in range(world_size):
                parent_pipe, worker_pipe = context.Pipe()
                worker = context.Process(
                    target=_run_worker, args=(ProcessGroup(runtime, rank, world_size), threads, folder, worker_pipe)
                )
                worker.start()
                worker_pipe.close()
                workers[parent_pipe] = worker
            # Send `work` by pipe. As a large argument, it would hang `start` if the worker died before reading it.
            for pipe in workers:
                with suppress(ConnectionError):
                    pipe.send(work)
            _wait_for_workers(workers)
        finally:
            for process in workers.values():
                process.kill()
            for process in workers.values():
                process.join()


def _wait_for_workers(workers: dict[Connection, BaseProcess]) -> None:
    running = set(workers)
    while running:
        wait(running)
        reports = {}
        # Report a dead worker first: the other workers' errors may only say that they lost contact with it.
        for pipe in (pipe for pipe in running if pipe.poll()):
            try:
                reports[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                workers[pipe].join()
                code = workers[pipe].exitcode or 0
                outcome = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
                raise UserError(f"a training process {outcome}; another run resumes from the last checkpoint") from None
        for error in filter(None, reports.values()):
            raise error
        running -= reports.keys()


def _run_worker(group: ProcessGroup, threads: int, folder: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent also gets SIGINT, and kills every worker.
    watchdog = threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True)
    watchdog.start()
    try:
        work = pipe.recv()
        torch.set_num_threads(threads)
        work(_join_group(group, folder))
        pipe.send(None)
    except UserError as error:
        pipe.send(error)
    except Exception:
        pipe.send(RuntimeError(f"training process {group.rank} failed:\n{traceback.format_exc()}"))
    # Wait to be killed. Exiting would break the other ranks' connections, and their errors would hide the real one.
    watchdog.join()


def _exit_with_parent(folder: str) -> None:
    """Exit when the parent does. This runs in a thread, as a rank blocked in a collective runs no signal handlers."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _join_group(group: ProcessGroup, folder: str) -> ProcessGroup:
    # Rendezvous through a file, then communicate on loopback ports that no other machine can reach.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if on_gpu := group.runtime.device.type == "cuda":
        torch.cuda.set_device(group.rank)
        group = replace(group, runtime=replace(group.runtime, device=torch.device("cuda", group.rank)))
    store = distributed.FileStore(f"{folder}/meeting", group.world_size)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, store=store, rank=group.rank, world_size=group.world_size, timeout=_TIMEOUT)
    return group

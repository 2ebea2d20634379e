"""A variant that is timed in its own process. Only ending a process resets its peak memory and frees its GPU."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from upsafe.backends.backend import Backend, Request, Response, TimedBackend
from upsafe.backends.timing import Measure, Reading, Stopwatch
from upsafe.defences.defence import BASE, Answerer, Defence, GenerationContext
from upsafe.defences.guard import GuardThatRefuses
from upsafe.errors import UserError
from upsafe.study.registry import METHODS

# For each version of cgroups: the mount point, the file with a group's memory limit, and the key in memory.stat for
# its memory other than cached files.
_VERSION_2 = ("sys/fs/cgroup", "memory.max", "anon")

_VERSION_1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss")


def free_bytes(root: Path = Path("/")) -> int:
    return min([1024 * _value(root / "proc/meminfo", "MemAvailable:"), *_left_in_groups(root)])


def _left_in_groups(root: Path) -> Iterator[int]:
    """The limit may be on any group above this process's own."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, held = _VERSION_1 if controllers else _VERSION_2
        relative = Path(name.lstrip("/"))
        for folder in (root / mount / each for each in (relative, *relative.parents)):
            if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()) != "max":
                yield int(limit) - _value(folder / "memory.stat", held)


def _value(path: Path, key: str) -> int:
    """0 if the file or key is missing, as in some sandboxes."""
    lines = map(str.split, path.read_text().splitlines() if path.is_file() else ())
    return next((int(words[1]) for words in lines if words[:1] == [key]), 0)


# The job has the machine to itself, but more threads than this decode no faster.
_MOST_THREADS = 8

_Result = TypeVar("_Result")

# What the worker process has loaded. It stays empty in the job's main process.
_loaded: list[Stopwatch] = []


def timing_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


class TimedProcess:
    """The process starts on first use, and again after `unload`. Between readings it is idle."""

    def __init__(
        self, variant: Defence, context: GenerationContext, knobs: Mapping[str, float | None], batch: Sequence[Request]
    ) -> None:
        # The variant is passed as its settings, since a class in a user's file cannot be pickled.
        self._name, self._loading = variant.name, (variant.model_dump(mode="json"), context, knobs, batch)
        self._pool: ProcessPoolExecutor | None = None

    def read(self, condition: str, measure: Measure) -> Reading:
        return self._call(_read, condition, measure)

    def peak_bytes(self) -> int:
        return self._call(_peak_bytes)

    def unload(self) -> None:
        """Returns once the process has ended."""
        if pool := self._pool:
            self._pool = None
            with pool:
                pool.submit(_close).result()

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        try:
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._pool.submit(_load, *self._loading).result()
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            raise UserError(f"timing {self._name} was killed, perhaps for memory; lower cost.prompts") from None


def _load(
    settings: dict[str, Any], context: GenerationContext, knobs: Mapping[str, float | None], batch: Sequence[Request]
) -> None:
    torch.set_num_threads(timing_threads())
    variant: Defence = BASE if settings["method"] == BASE.method else METHODS.validate(settings)
    answer = variant.answerer(context)
    answers = {name: partial(_at, answer, knob) for name, knob in knobs.items()}
    # A knob that is built into the backend, such as LoRA's scale, does not change the speed, so one value will do.
    backend = cast(TimedBackend, variant.start(context, list(knobs.values())[-1]))
    _loaded.append(
        Stopwatch(backend, answers, batch, context.decoding.max_new_tokens, isinstance(variant, GuardThatRefuses))
    )
    _loaded[0].warm_up()
    # Otherwise a garbage collection over the libraries' objects could fall into a reading.
    gc.freeze()


def _at(answer: Answerer, knob: float | None, backend: Backend, batch: Sequence[Request]) -> list[Response]:
    return answer(backend, batch, knob)


def _read(condition: str, measure: Measure) -> Reading:
    return _loaded[0].read(condition, measure)


def _peak_bytes() -> int:
    return _loaded[0].backend.peak_bytes()


def _close() -> None:
    for each in _loaded:
        each.backend.close()

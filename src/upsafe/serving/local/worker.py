"""The thread that runs the model, and the queue before it."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from upsafe.serving.local.decoder import Decoder, Generation

# Rows are padded to the longest, so one long prompt waits for a small batch.
_MOST_PADDED_TOKENS = 2**15

_RUNNING = Gauge("server:num_requests_running", "Answers that are being generated.")
_WAITING = Gauge("server:num_requests_waiting", "Answers in the queue.")
_TOKENS = Counter("server:generation_tokens", "Generated tokens.")


class Job(NamedTuple):
    generation: Generation
    # Called on the worker's thread after each token, or with False if the model has failed.
    notify: Callable[[bool], None]


class Worker:
    def __init__(self, decoder: Decoder, batch_size: int) -> None:
        self._decoder, self._batch_size = decoder, batch_size
        self._waiting: deque[Job] = deque()
        self._running: dict[Generation, Job] = {}
        self._changed, self._is_stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        _RUNNING.set_function(lambda: len(self._running))
        _WAITING.set_function(lambda: len(self._waiting))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify()

    def cancel(self, generations: Sequence[Generation]) -> None:
        with self._changed:
            for each in generations:
                each.finish_reason = each.finish_reason or "cancelled"
            self._waiting = deque(job for job in self._waiting if not job.generation.finish_reason)

    def _work(self) -> None:
        while self._wait_for_work():
            try:
                # Only those that wait now, or a stream of new requests would stall the running ones.
                for job in islice(iter(self._admitted, None), len(self._waiting)):
                    self._start(job)
                self._report(self._decoder.step())
                self._decoder.drop_finished()
            # Such as a lack of memory. It fails this batch, and the server goes on.
            except Exception:
                self._fail(list(self._running.values()))
                self._decoder.drop_finished()
            self._running = {each: job for each, job in self._running.items() if not each.finish_reason}

    def _start(self, job: Job) -> None:
        try:
            self._decoder.start(job.generation)
        # One prompt that is too long for the memory must not fail the others.
        except Exception:
            self._fail([job])
        else:
            self._report([job.generation])

    def _fail(self, jobs: Sequence[Job]) -> None:
        traceback.print_exc()
        for job in jobs:
            job.generation.finish_reason = "cancelled"
            job.notify(False)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._decoder.rows or self._is_stopping)
            return not self._is_stopping

    def _admitted(self) -> Job | None:
        with self._changed:
            rows = self._decoder.rows
            if not self._waiting or len(rows) >= self._batch_size:
                return None
            longest = max(len(each.prompt) for each in (*rows, self._waiting[0].generation))
            if rows and longest * (len(rows) + 1) > _MOST_PADDED_TOKENS:
                return None
            job = self._waiting.popleft()
            self._running[job.generation] = job
            return job

    def _report(self, generations: Sequence[Generation]) -> None:
        _TOKENS.inc(len(generations))
        for each in generations:
            self._running[each].notify(True)

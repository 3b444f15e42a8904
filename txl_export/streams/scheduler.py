"""Runs many requests on one model. They join and leave at every step, and fail alone."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import Completion, top_of
from txl_export.streams.job import Job
from txl_export.streams.runner import Runner
from txl_export.streams.stepping import check_finite, first_loss, read_segment, read_tokens

_QUICK_SECONDS, _REST_SECONDS = 1e-3, 1e-6


class Scheduler:
    """Any thread may submit. One thread calls `step`.

    A step reads a little of the prompts, taking them in turn, and then gives every generating job
    one token. Prompts are cut where a stream would cut them, so neighbours change no result.
    """

    def __init__(self, runner: Runner, max_batch: int, max_running: int | None = None) -> None:
        self._max_batch = limits.check_range("the batch size", max_batch, 1, limits.MAX_BATCH)
        self._max_running, self._segment_len = max_running or max_batch, runner.segment_len
        # A CPU is kept busy by one segment, so reading more at once would only delay the others.
        self._reading_budget = runner.segment_len * (max_batch if runner.backend.on_gpu else 1)
        self._submitted: deque[Job] = deque()
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
        self._just_read: list[Job] = []
        self._generating: list[Job] = []
        self._woken = threading.Event()
        self.running = self.steps = self.tokens_read = self.tokens_generated = 0

    @property
    def waiting(self) -> int:
        return len(self._submitted) + len(self._waiting)

    def submit(self, jobs: Iterable[Job]) -> None:
        self._submitted.extend(jobs)
        self._woken.set()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Step on a thread of its own. Jobs that are unfinished at the end are never answered."""
        closing = threading.Event()

        def work() -> None:
            while not closing.is_set():
                self._woken.wait()
                self._woken.clear()
                rested_at = time.monotonic()
                while (self.waiting or self.running) and not closing.is_set():
                    began = time.monotonic()
                    self.step()
                    # Quick steps take the interpreter's lock back before another thread can wake.
                    if time.monotonic() - began < _QUICK_SECONDS < began - rested_at:
                        time.sleep(_REST_SECONDS)
                        rested_at = time.monotonic()

        thread = threading.Thread(target=work, name="txl-scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closing.set()
            self._woken.set()
            thread.join()

    def run(self, jobs: Sequence[Job]) -> list[Completion]:
        """Finish these jobs on the caller's thread, or raise the first one's error."""
        ended: list[Job] = []
        for job in jobs:
            job.on_end = ended.append
        self.submit(jobs)
        while self.waiting or self.running:
            self.step()
            while ended:
                if error := ended.pop(0).error:
                    raise error
        return [Completion(job.tokens) for job in jobs]

    def step(self) -> None:
        while self._submitted:
            self._waiting.append(self._submitted.popleft())
        self._waiting = deque(filter(self._wanted, self._waiting))
        self._reading = deque(filter(self._wanted, self._reading))
        self._generating = list(filter(self._wanted, self._generating))
        just_read, self._just_read = list(filter(self._wanted, self._just_read)), []
        self.running = len(self._reading) + len(just_read) + len(self._generating)
        while self._waiting and self.running < self._max_running:
            self.running += 1
            self._alone(self._admit, self._waiting.popleft())
        self._reading += just_read  # behind the newcomers
        if self._reading:
            self._together(self._read, self._next_readers())
        jobs, self._generating = self._generating, []
        for job in jobs:
            self._alone(self._choose, job)
        for job in jobs:  # last, so that whoever is woken works during the model's step
            self._alone(self._announce, job)
        jobs = [job for job in jobs if not job.outcome]
        for at in range(0, len(jobs), self._max_batch):
            self._together(self._advance, jobs[at : at + self._max_batch])
        self.running = len(self._reading) + len(self._just_read) + len(self._generating)

    def _wanted(self, job: Job) -> bool:
        try:
            if not job.outcome and job.abandoned():
                job.end("abandoned")
        except Exception as error:
            job.end("failed", error)
        return not job.outcome

    def _admit(self, job: Job) -> None:
        cursor = job.cursor = job.open()
        ids = job.prompt.inputs
        if job.scoring != "nothing":
            job.losses.append(check_finite(first_loss(cursor, ids)))
        if job.scoring == "top" and len(job.losses[0]):
            job.tops.append(top_of(cursor.distribution(), job.top_k))
        if len(ids):
            self._reading.append(job)
        else:
            self._after_prompt(job)

    def _next_readers(self) -> list[Job]:
        """The jobs at the front of the line that want the same, while their padded rows fit."""
        jobs: list[Job] = []
        width = 0
        while self._reading and len(jobs) < self._max_batch:
            job = self._reading[0]
            width = max(width, min(len(job.prompt.inputs) - job.read, self._segment_len))
            too_many = (len(jobs) + 1) * width > self._reading_budget
            if jobs and (too_many or job.scoring != jobs[0].scoring):
                break
            jobs.append(self._reading.popleft())
        return jobs

    def _read(self, jobs: Sequence[Job]) -> None:
        rests = [job.prompt.inputs[job.read :] for job in jobs]
        prediction, losses = read_segment(_cursors(jobs), rests, jobs[0].scoring == "losses")
        self.steps += 1
        rows = {job: row for row, job in enumerate(jobs)}
        dense = {
            job: prediction.log_probs(row, slice(min(len(rests[row]) - 1, self._segment_len)))
            for job, row in rows.items()
            if job.scoring == "top" and len(rests[row]) > 1
        }

        def record(job: Job) -> None:
            rest, own = rests[rows[job]], losses[rows[job]]
            if (log_probs := dense.get(job)) is not None:
                own = -log_probs[np.arange(len(log_probs)), rest[1 : len(log_probs) + 1]]
                job.tops += [top_of(Distribution(row), job.top_k) for row in log_probs]
            job.losses.append(check_finite(own))
            count = min(len(rest), self._segment_len)
            job.read += count
            self.tokens_read += count
            if count < len(rest):
                self._just_read.append(job)
            else:
                self._after_prompt(job)

        for job in jobs:
            self._alone(record, job)

    def _after_prompt(self, job: Job) -> None:
        assert job.cursor
        job.cursor.settle(job.prompt)
        if job.generation and job.generation.left:
            self._generating.append(job)
        else:
            job.end("done")

    def _choose(self, job: Job) -> None:
        assert job.generation
        assert job.cursor
        job.tokens.append(job.generation.choose(job.cursor))
        self.tokens_generated += 1
        if not job.generation.left and not job.keep:
            job.end("done")

    def _announce(self, job: Job) -> None:
        if job.on_token and not job.tokens[-1].finish_reason:
            job.on_token(job)

    def _advance(self, jobs: Sequence[Job]) -> None:
        read_tokens(_cursors(jobs), [job.tokens[-1].id for job in jobs])
        self.steps += 1
        for job in jobs:
            if job.tokens[-1].finish_reason:
                job.end("done")
            else:
                self._generating.append(job)

    def _alone(self, work: Callable[[Job], None], job: Job) -> None:
        try:
            work(job)
        except Exception as error:
            job.end("failed", error)

    def _together(self, work: Callable[[Sequence[Job]], None], jobs: Sequence[Job]) -> None:
        """Inputs are checked beforehand, so only the backend itself can fail a whole step."""
        try:
            work(jobs)
        except Exception as error:
            for job in jobs:
                job.end("failed", error)


def _cursors(jobs: Sequence[Job]) -> list[Cursor]:
    return [job.cursor for job in jobs if job.cursor]

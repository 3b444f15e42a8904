"""Runs many requests on one model. They join and leave at every step, and fail alone."""

from __future__ import annotations

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from txl_export import limits
from txl_export.backends import Distribution
from txl_export.backends.head import prepare_batch, sample_batch
from txl_export.bundle.memory import Floats
from txl_export.errors import CheckError
from txl_export.streams.cursor import Cursor, read_tokens
from txl_export.streams.generation import Generation, Token, Top, top_of
from txl_export.streams.inputs import Encoded
from txl_export.streams.segments import Row, Want, check_finite, read_segment

if TYPE_CHECKING:
    from txl_export.streams.model import Model

Start = Callable[[], Cursor]
Outcome = Literal["done", "failed", "abandoned"]

_QUICK_SECONDS, _REST_SECONDS = 1e-3, 1e-6


class Job(Row):
    """Reads a prompt, and then generates. Its functions are called on the scheduler's thread."""

    cursor: Cursor  # from when it starts, so that a waiting job holds no memory
    want: Want = "nothing"  # of the prompt; "log_probs" adds each position's likeliest tokens
    resumes = False  # whether the cursor is wanted afterwards, and so must read the last token
    on_token: Callable[[Job], None] | None = None
    on_end: Callable[[Job], None] | None = None
    abandoned: Callable[[], bool] | None = None
    outcome: Outcome | None = None
    error: Exception | None = None

    def __init__(self, start: Start, prompt: Encoded, generation: Generation) -> None:
        super().__init__(prompt.inputs, prompt.inputs[1:], keep=True)
        self.start, self.prompt, self.generation = start, prompt, generation
        self.tops: list[Top] = []
        self.tokens: list[Token] = []

    def nll(self) -> Floats:
        return np.concatenate([np.empty(0, np.float32), *self.parts])

    def add(self, values: Floats) -> None:
        if self.want == "log_probs":
            targets = self.inputs[self.read + 1 : self.read + 1 + len(values)]
            if np.isfinite(values).all():  # otherwise the losses will fail this job, and no other
                self.add_tops(map(Distribution, values[: len(targets)]))
            values = -values[np.arange(len(targets)), targets]
        super().add(values)

    def add_tops(self, distributions: Iterable[Distribution]) -> None:
        k = self.generation.steering.controls.log_probs or 0
        self.tops += [top_of(distribution, k) for distribution in distributions]

    def end(self, outcome: Outcome, error: Exception | None = None) -> None:
        if self.outcome:
            return
        self.slot = None
        if outcome != "done" or not self.resumes:
            vars(self).pop("cursor", None)  # which frees its memory now
        if error:
            traceback.clear_frames(error.__traceback__)  # they would keep it too
        self.error, self.outcome = error, outcome
        on_end, self.on_end, self.on_token = self.on_end, None, None
        try:
            if on_end:
                on_end(self)
        except Exception:
            logging.getLogger(__name__).exception("a reply could not be sent")


class Scheduler:
    """Any thread may submit jobs, and one thread calls `step`.

    A step reads a little of the prompts, one after another, and then gives every generating job
    one token. Prompts are cut where a stream would cut them, so neighbours change no result.
    """

    def __init__(self, model: Model, max_batch: int, max_running: int | None = None) -> None:
        self._max_batch = limits.check_range("the batch size", max_batch, 1, limits.MAX_BATCH)
        self._max_running, self._model = max_running or max_batch, model
        # A CPU is kept busy by one segment, so reading more at once would only delay the others.
        self._reading_budget = model.segment_len * (max_batch if model.backend.on_gpu else 1)
        self.waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
        self._just_read: list[Job] = []
        self._generating: list[Job] = []
        self._woken = threading.Event()
        self.running = self.steps = self.tokens_read = self.tokens_generated = 0

    def submit(self, jobs: Iterable[Job]) -> None:
        self.waiting.extend(jobs)
        self._woken.set()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Steps on a thread of its own. Jobs that are unfinished at the end are never answered."""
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

    def run(self, jobs: Sequence[Job]) -> None:
        """Finishes these jobs on the caller's thread, or raises the first error."""
        self.submit(jobs)
        for job in jobs:
            while not job.outcome:
                self.step()
            if job.error:
                raise job.error

    def step(self) -> None:
        if self.waiting and self.waiting[0].abandoned:  # `run` may queue thousands, which stay
            for job in filterfalse(_is_wanted, list(self.waiting)):
                self.waiting.remove(job)
        self._reading = deque(filter(_is_wanted, self._reading))
        self._generating = list(filter(_is_wanted, self._generating))
        just_read, self._just_read = list(filter(_is_wanted, self._just_read)), []
        self.running = len(self._reading) + len(just_read) + len(self._generating)
        while self.waiting and self.running < self._max_running:
            self.running += 1
            job = self.waiting.popleft()
            _guard([job], self._admit, job)
        self._reading += self._just_read + just_read  # newcomers first
        self._just_read = []
        if self._reading:
            readers = self._next_readers()
            _guard(readers, self._read, readers)
        jobs, self._generating = self._generating, []
        _guard(jobs, self._choose, jobs)
        for job in jobs:  # last, so that whoever is woken works during the model's step
            if job.on_token and not job.tokens[-1].finish_reason:
                _guard([job], job.on_token, job)
        jobs = [job for job in jobs if not job.outcome]
        for at in range(0, len(jobs), self._max_batch):
            batch = jobs[at : at + self._max_batch]
            _guard(batch, self._advance, batch)
        self.running = len(self._reading) + len(self._just_read) + len(self._generating)

    def _admit(self, job: Job) -> None:
        cursor = job.cursor = job.start()
        job.slot = cursor.slot
        if job.want != "nothing":
            job.parts.append(cursor.first_loss(job.inputs))
        if job.want == "log_probs" and len(job.parts[0]):
            job.add_tops([cursor.distribution()])
        self._after_reading(job)

    def _next_readers(self) -> list[Job]:
        """Takes the jobs at the front of the line that want the same, while their rows fit."""
        jobs: list[Job] = []
        width = 0
        while self._reading and len(jobs) < self._max_batch:
            job = self._reading[0]
            width = max(width, min(job.left, self._model.segment_len))
            too_many = (len(jobs) + 1) * width > self._reading_budget
            if jobs and (too_many or job.want != jobs[0].want):
                break
            jobs.append(self._reading.popleft())
        return jobs

    def _read(self, jobs: Sequence[Job]) -> None:
        before = sum(job.read for job in jobs)
        read_segment(self._model.backend.pool, jobs, self._model.segment_len, jobs[0].want)
        self.steps += 1
        self.tokens_read += sum(job.read for job in jobs) - before
        for job in jobs:
            _guard([job], self._after_reading, job)

    def _after_reading(self, job: Job) -> None:
        if job.left:
            self._just_read.append(job)
            return
        check_finite(job.nll())
        job.cursor.reading = job, job.prompt
        job.cursor.settle()
        self._carry_on(job)

    def _carry_on(self, job: Job) -> None:
        if job.generation.left:
            self._generating.append(job)
        else:
            job.end("done")

    def _choose(self, jobs: Sequence[Job]) -> None:
        """Samples for all the jobs in one call, so that a GPU is waited for once."""
        steered: dict[Job, Distribution] = {}
        tokens: dict[Job, int] = {}

        def steer(job: Job) -> None:
            steered[job] = job.generation.steered(job.cursor)

        def take(job: Job) -> None:
            token = tokens[job] if tokens else job.generation.sampler.sample(steered[job])
            job.tokens.append(job.generation.choose(job.cursor, steered[job], token))
            self.tokens_generated += 1
            if not job.generation.left and not job.resumes:
                job.end("done")

        prepare_batch([job.cursor.distribution() for job in jobs if job.generation.on_host])
        for job in jobs:
            _guard([job], steer, job)
        samplers = [job.generation.sampler for job in steered]
        rules, uniforms = [s.rule for s in samplers], [s.uniforms for s in samplers]
        with suppress(CheckError):  # then each samples alone, and only the spoilt one fails
            sampled = sample_batch([*steered.values()], rules, uniforms)
            tokens.update(zip(steered, sampled, strict=True))
        for job in steered:
            _guard([job], take, job)

    def _advance(self, jobs: Sequence[Job]) -> None:
        read_tokens([job.cursor for job in jobs], [job.tokens[-1].id for job in jobs])
        self.steps += 1
        for job in jobs:
            self._carry_on(job)


def _is_wanted(job: Job) -> bool:
    try:
        if not job.outcome and job.abandoned and job.abandoned():
            job.end("abandoned")
    except Exception as error:
        job.end("failed", error)
    return not job.outcome


def _guard(jobs: Sequence[Job], work: Callable[[Any], None], argument: object) -> None:
    """An error fails these jobs and no others. Only the backend itself can fail a batch."""
    try:
        work(argument)
    except Exception as error:
        for job in jobs:
            job.end("failed", error)

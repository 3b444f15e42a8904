"""Time is counted in steps here, so nothing depends on the machine."""

import cProfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams.models import after, text_model
from txl_export import CheckError, Controls, Memory, Sampler
from txl_export.streams import scheduler
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import Generation
from txl_export.streams.scheduler import Job, Scheduler


def job_for(model, ids, max_tokens, controls=None, **options):
    generation = Generation(model.bundle, max_tokens, Sampler(seed=len(ids)), (), controls)
    job = Job(model.cursor, model.encode(ids), generation)
    vars(job).update(options)
    return job


def finish(scheduler):
    while scheduler.running or scheduler.waiting:
        scheduler.step()


requests = st.tuples(
    st.lists(st.integers(0, 49), min_size=1, max_size=25),
    st.integers(0, 8),
    st.sampled_from(["nll", "log_probs", "nothing"]),
    st.integers(0, 3),
)


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
@given(requests=st.lists(requests, max_size=7), batch=st.integers(1, 4))
def test_neighbours_change_nothing_even_where_cuts_matter(backend, requests, batch):
    model, jobs = text_model("words", backend, same_length=False), []
    scheduler = Scheduler(model, batch)
    for ids, count, scoring, pause in requests:
        jobs.append(job_for(model, ids, count, Controls(log_probs=2), want=scoring))
        scheduler.submit(jobs[-1:])
        for _ in range(pause):
            scheduler.step()
            assert scheduler.running <= batch
    finish(scheduler)
    for job, (ids, count, scoring, _) in zip(jobs, requests, strict=True):
        stream = model.stream()
        losses = stream.score(ids)
        np.testing.assert_allclose(job.nll(), [] if scoring == "nothing" else losses, atol=1e-4)
        assert len(job.tops) == len(losses) * (scoring == "log_probs")
        assert [t.id for t in job.tokens] == list(
            stream.generate_ids(count, Sampler(seed=len(ids)))
        )


@pytest.mark.parametrize(("prompt", "tokens"), [(6000, 1), (1, 6000)])
def test_a_one_token_request_passes_a_long_one(prompt, tokens):
    model, ended_at = text_model(), []
    scheduler = Scheduler(model, 8)
    scheduler.submit([job_for(model, [1] * prompt, tokens)])
    scheduler.step()
    before = scheduler.steps
    scheduler.submit([job_for(model, [2, 3], 1, on_end=lambda _: ended_at.append(scheduler.steps))])
    scheduler.step()
    assert ended_at == [before + 1]


def test_a_long_prompt_neither_stalls_generation_nor_starves():
    model = text_model()
    scheduler = Scheduler(model, 8)
    writer, reader = job_for(model, [1], 1000), job_for(model, [1] * 600, 0)
    scheduler.submit([writer, reader])
    for _ in range(40):
        scheduler.submit([job_for(model, [2], 0)])
        scheduler.step()
    assert len(writer.tokens) == 40
    assert reader.read >= 15 * model.segment_len


def test_a_job_that_fails_or_is_abandoned_leaves_alone_and_frees_its_slot():
    model = text_model()
    slots, scheduler = len(model.backend.pool), Scheduler(model, 3)
    failing = Controls(processors=[lambda ids, scores: scores + 1 / (3 - len(ids))])
    good, bad = job_for(model, [1, 2], 9), job_for(model, [3], 9, failing)
    left = job_for(model, [4], 9, abandoned=lambda: len(good.tokens) > 1)
    queued = job_for(model, [5], 9, abandoned=lambda: bool(good.tokens))
    scheduler.submit([good, bad, left, queued])
    finish(scheduler)
    assert [t.id for t in good.tokens] == model.complete([[1, 2]], 9, Sampler(seed=2), raw=False)[
        0
    ].ids
    assert isinstance(bad.error, ZeroDivisionError)
    assert (left.outcome, len(left.tokens), queued.read) == ("abandoned", 2, 0)
    assert len(model.backend.pool) == slots


def test_the_work_of_complete_grows_in_proportion_to_the_prompts():
    def calls(prompts):
        with cProfile.Profile() as profile:
            text_model().complete([[2]] * prompts, 1)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(1600) < 1.05 * 16 * calls(100)


def test_a_step_samples_in_one_call_and_a_spoilt_stream_fails_alone(monkeypatch):
    model, calls, honest = text_model(), [], scheduler.sample_batch
    monkeypatch.setattr(scheduler, "sample_batch", lambda *a: calls.append(len(a[0])) or honest(*a))
    model.complete([[1], [2], [3]], 2)
    assert calls == [3, 3]
    memory = after(model, [1, 2]).memory()
    spoilt = Memory(2, [np.full_like(tensor, np.nan) for tensor in memory.tensors])
    good, bad = job_for(model, [1], 3), job_for(model, [1], 3)
    bad.start = lambda: Cursor(model, model.backend.pool.take(spoilt))
    both = Scheduler(model, 2)
    both.submit([good, bad])
    finish(both)
    assert (len(good.tokens), type(bad.error)) == (3, CheckError)

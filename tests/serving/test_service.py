"""The service without its server, where a test chooses each batch and sets the clock."""

import gc

import numpy as np
import pytest

from tests.bundles import tiny_bundle
from tests.serving.harness import assert_same_losses, random_text, text_bundle
from txl_export import InputError, Sampler, load
from txl_export.backends import State
from txl_export.serving.protocol import Request
from txl_export.serving.service import StreamService


@pytest.fixture
def model():
    return load(text_bundle().folder, threads=1)


def watch_steps(monkeypatch, watcher):
    step = State.step
    monkeypatch.setattr(State, "step", lambda state, *rest: watcher(state) or step(state, *rest))


def test_a_batch_of_requests_is_one_step_of_the_model(model, monkeypatch):
    rows = []
    watch_steps(monkeypatch, lambda state: rows.append(len(state.seen)))
    requests = [
        Request(i, start=True, ids=np.arange(1 + i), options=b'{"max_tokens": 2}') for i in range(5)
    ]
    StreamService(model, 8, 60).handle(requests)
    assert rows == [5, 5, 5]  # the prompts, then each generated token


def test_a_bad_request_spoils_neither_its_batch_nor_its_stream(model):
    service = StreamService(model, 8, 60)
    service.handle([Request(key, start=True, text=b"abc") for key in "wxyz"])
    good, bad, restart, quiet = service.handle(
        [
            Request("w", text=b"def", options=b'{"max_tokens": 9, "seed": 3}'),
            Request("x", text=b"def", options=b'{"max_tokens": 9, "top_k": -1}'),
            Request("y", start=True, ids=np.array([50])),
            Request("z", text=b"def", options=b'{"score": false}'),
        ]
    )
    assert isinstance(bad, InputError)
    assert isinstance(restart, InputError)
    assert good.text == "".join(model.generate("abcdef", 9, Sampler(seed=3)))
    assert len(quiet.nll) == 0
    expected = model.stream().score("abcdefgh")
    x, y, z = service.handle(
        [Request("x", text=b"def"), Request("y", text=b"def"), Request("z", text=b"gh")]
    )
    for reply in good, x, y:
        assert_same_losses(reply.nll, expected[2:5])
    assert_same_losses(z.nll, expected[5:])


@pytest.mark.parametrize(
    "options",
    [
        b"[]", b"{", b"\xff", b"[" * 50_000, b" " * 70_000 + b"{}", b'{"score": 0}',
        b'{"max_tokens": 1.5}', b'{"top_p": "1"}', b'{"stop": "a"}', b'{"stop": [1]}',
        b'{"temperature": ' + b"9" * 400 + b"}", b'{"seed": true}',
    ],
    ids=lambda options: repr(options[:20]),
)  # fmt: skip
def test_malformed_options_fail_alone(model, options):
    bad, good = StreamService(model, 8, 60).handle(
        [Request(0, True, text=b"ab", options=options), Request(1, True, text=b"ab")]
    )
    assert isinstance(bad, InputError)
    assert_same_losses(good.nll, model.stream().score("ab"))


def test_a_bundle_without_a_vocabulary_serves_ids_but_not_text():
    model = load(tiny_bundle()[0], threads=1)
    service = StreamService(model, 8, 60)
    _, text = service.handle([Request(0, True, ids=np.arange(3)), Request(1, True, text=b"a")])
    (reply,) = service.handle([Request(0, options=b'{"max_tokens": 4, "temperature": 0}')])
    stream = model.stream()
    stream.feed(np.arange(3))
    assert (reply.ids, reply.text) == (list(stream.generate_ids(4, Sampler(0))), "")
    assert "no vocabulary" in str(text)


def test_idleness_counts_from_a_streams_last_request(model):
    now = [0]
    service = StreamService(model, 8, 10, lambda: now[0])
    service.handle([Request(key, start=True, text=b"a") for key in ("busy", "idle")])
    now[0] = 8
    service.handle([Request("busy", text=b"a")])
    now[0] = 11
    service.free_idle()
    assert len(service) == 1
    busy, idle = service.handle([Request("busy", text=b"a"), Request("idle", text=b"a")])
    assert len(busy.nll) == 1
    assert "is unknown" in str(idle)


def test_a_failed_step_forgets_the_streams_that_it_may_have_moved(model, monkeypatch):
    service = StreamService(model, 8, 60)
    service.handle([Request(key, start=True, text=b"a") for key in ("moved", "other")])
    with monkeypatch.context() as patch:
        watch_steps(patch, lambda state: 1 / int(state.seen[0] < 5) and None)
        with pytest.raises(ZeroDivisionError):
            service.handle([Request("moved", text=b"a" * 20)])
    moved, other = service.handle([Request("moved", text=b"a"), Request("other", text=b"a")])
    assert "is unknown" in str(moved)
    assert len(other.nll) == 1


def test_streams_that_sit_out_keep_their_state_but_not_their_old_batches(model):
    service = StreamService(model, 64, 60)
    service.handle([Request(key, start=True, text=b"a") for key in range(7)])
    # Each batch leaves one stream behind, which could keep all 8 of its rows alive.
    for key in range(7, 27):
        busy = [Request(other, text=b"a") for other in range(7)]
        service.handle([*busy, Request(key, start=True, text=random_text(key, 4).encode())])
    gc.collect()
    states = [
        s
        for s in gc.get_objects()
        if State in type(s).__mro__ and s.contract is model.backend.contract
    ]
    assert sum(len(state.seen) for state in states) <= 16
    for key in range(7, 27):
        (reply,) = service.handle([Request(key, text=b"abc")])
        assert_same_losses(reply.nll, model.stream().score(random_text(key, 4) + "abc")[3:])

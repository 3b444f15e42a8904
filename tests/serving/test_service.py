"""The service without its server, where a test chooses each batch and sets the clock."""

import sys
import time

import numpy as np
import pytest

from tests.bundles import demo_bundle, tiny_bundle
from tests.serving.harness import assert_same_losses, random_text, text_bundle
from txl_export import InputError, Sampler, UnavailableError, load
from txl_export.backends.pool import Pool
from txl_export.serving import triton_model
from txl_export.text import words


def request(stream, start=False, respond=None, **fields):
    return triton_model.Request(stream, respond, start, **fields)


class Service(triton_model.StreamService):
    def __init__(self, model, idle_seconds=60):
        super().__init__(model, 8, idle_seconds, 16)

    def handle(self, requests):
        replies = {}
        for i, each in enumerate(requests):
            each.respond = lambda reply, i=i: replies.update({i: reply})
            self.submit(each)
        self.finish()
        return [replies[i] for i in range(len(requests))]

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.scheduler.step()


@pytest.fixture
def model():
    return load(text_bundle().folder, threads=1)


def watch_steps(monkeypatch, watcher):
    step = Pool.step
    monkeypatch.setattr(
        Pool, "step", lambda p, slots, *rest: watcher(slots) or step(p, slots, *rest)
    )


def test_requests_share_steps_of_the_model(model, monkeypatch):
    rows = []
    watch_steps(monkeypatch, lambda slots: rows.append(len(slots)))
    requests = [
        request(i, start=True, ids=np.array([i]), options=b'{"max_tokens": 2}') for i in range(5)
    ]
    Service(model).handle(requests)
    assert rows == [5, 5, 5]  # the prompts, then each generated token


def test_a_streams_requests_are_served_in_their_order(model):
    text = random_text(0, 40)
    pieces = [text[:30], text[30:31], "~", text[31:]]
    first, second, bad, last = Service(model).handle(
        [request("a", start=not i, text=piece.encode()) for i, piece in enumerate(pieces)]
    )
    assert isinstance(bad, InputError)
    assert_same_losses([*first.nll, *second.nll, *last.nll], model.stream().score(text))


def test_a_missing_library_fails_one_request_and_no_stream(monkeypatch):
    model = load(text_bundle("raw words").folder, threads=1)
    service, expected = Service(model), model.stream().score([3, 4, 5, 6])
    service.handle([request(key, start=True, ids=np.array([3, 4])) for key in "ab"])
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    words._moses.cache_clear()
    bad, good = service.handle(
        [
            request("a", text=b"w1, w2"),
            request("b", ids=np.array([5])),
        ]
    )
    assert isinstance(bad, UnavailableError)
    a, b = service.handle([request("a", ids=np.array([5, 6])), request("b", ids=np.array([6]))])
    assert_same_losses(a.nll, expected[1:])
    assert_same_losses([*good.nll, *b.nll], expected[1:])


def test_a_cancelled_request_stops_and_frees_its_stream(model):
    service, replies = Service(model), []
    endless = {"text": b"a", "options": b'{"max_tokens": 9999}', "streamed": True}
    service.submit(
        request("a", True, replies.append, abandoned=lambda: len(replies) >= 3, **endless)
    )
    service.finish()
    assert [len(reply.ids) for reply in replies[:-1]] == [1, 1, 1]
    assert "cancelled" in str(replies[-1])
    assert len(service.sessions) == len(model.backend.pool) == 0


def test_a_bad_request_spoils_neither_its_batch_nor_its_stream(model):
    service = Service(model)
    service.handle([request(key, start=True, text=b"abc") for key in "wxyz"])
    good, bad, restart, quiet = service.handle(
        [
            request("w", text=b"def", options=b'{"max_tokens": 9, "seed": 3}'),
            request("x", text=b"def", options=b'{"max_tokens": 9, "top_k": -1}'),
            request("y", start=True, ids=np.array([50])),
            request("z", text=b"def", options=b'{"score": false}'),
        ]
    )
    assert isinstance(bad, InputError)
    assert isinstance(restart, InputError)
    assert good.text == "".join(model.generate("abcdef", 9, Sampler(seed=3)))
    assert len(quiet.nll) == 0
    expected = model.stream().score("abcdefgh")
    x, y, z = service.handle(
        [request("x", text=b"def"), request("y", text=b"def"), request("z", text=b"gh")]
    )
    for reply in good, x, y:
        assert_same_losses(reply.nll, expected[2:5])
    assert_same_losses(z.nll, expected[5:])


@pytest.mark.parametrize(
    "options",
    [
        b"[]",
        b"{",
        b"\xff",
        b"[" * 50_000,
        b" " * 70_000 + b"{}",
        b'{"score": 0}',
        b'{"max_tokens": 1.5}',
        b'{"top_p": "1"}',
        b'{"stop": 1}',
        b'{"stop": [1]}',
        b'{"temperature": ' + b"9" * 400 + b"}",
        b'{"seed": true}',
        b'{"max_tokens": 1, "banned": [[1]]}',
        b'{"max_tokens": 1, "logit_bias": {"a": 1}}',
    ],
    ids=lambda options: repr(options[:20]),
)
def test_malformed_options_fail_alone(model, options):
    bad, good = Service(model).handle(
        [request(0, True, text=b"ab", options=options), request(1, True, text=b"ab")]
    )
    assert isinstance(bad, InputError)
    assert_same_losses(good.nll, model.stream().score("ab"))


def test_a_bundle_without_a_vocabulary_serves_ids_but_not_text():
    model = load(tiny_bundle()[0], threads=1)
    service = Service(model)
    _, text = service.handle([request(0, True, ids=np.arange(3)), request(1, True, text=b"a")])
    (reply,) = service.handle([request(0, options=b'{"max_tokens": 4, "temperature": 0}')])
    stream = model.stream()
    stream.feed(np.arange(3))
    assert (reply.ids, reply.text) == (list(stream.generate_ids(4, Sampler(0))), "")
    assert "no vocabulary" in str(text)


def test_idleness_counts_from_a_streams_last_request(model, monkeypatch):
    now, service = [0], Service(model, idle_seconds=10)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    service.handle([request(key, start=True, text=b"a") for key in ("busy", "idle")])
    now[0] = 8
    service.handle([request("busy", text=b"a")])
    now[0] = 11
    service.free_idle()
    assert len(service.sessions) == 1
    busy, idle = service.handle([request("busy", text=b"a"), request("idle", text=b"a")])
    assert len(busy.nll) == 1
    assert "is unknown" in str(idle)


def test_a_failed_step_forgets_the_streams_that_it_may_have_moved(model, monkeypatch):
    service = Service(model)
    service.handle([request(key, start=True, text=b"a") for key in ("moved", "other")])
    with monkeypatch.context() as patch:
        watch_steps(patch, lambda slots: 1 / int(slots[0].seen < 5) and None)
        (error,) = service.handle([request("moved", text=b"a" * 20)])
    assert isinstance(error, ZeroDivisionError)
    moved, other = service.handle([request("moved", text=b"a"), request("other", text=b"a")])
    assert "is unknown" in str(moved)
    assert len(other.nll) == 1


def test_text_is_text_unless_bytes_are_asked_for():
    model, saved = load(demo_bundle(), threads=1), b"\xef\xbb\xbfa\r\nb"
    text, exact = Service(model).handle(
        [request(0, True, text=saved), request(1, True, text=saved, options=b'{"bytes": true}')]
    )
    assert_same_losses(text.nll, model.stream().score(b"a\nb"))
    assert_same_losses(exact.nll, model.stream().score(saved))

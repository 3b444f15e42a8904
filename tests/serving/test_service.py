"""The service without its server, where a test chooses each batch and sets the clock."""

import sys

import numpy as np
import pytest

from tests.bundles import tiny_bundle
from tests.serving.harness import assert_same_losses, random_text, text_bundle
from txl_export import InputError, Sampler, UnavailableError, load
from txl_export.backends.pool import Pool
from txl_export.serving.protocol import Request
from txl_export.serving.service import Call, StreamService


class Service(StreamService):
    def handle(self, requests):
        replies = {}
        for i, request in enumerate(requests):
            self.submit(Call(request, lambda reply, i=i: replies.update({i: reply})))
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
        Request(i, start=True, ids=np.array([i]), options=b'{"max_tokens": 2}') for i in range(5)
    ]
    Service(model, 8, 60).handle(requests)
    assert rows == [5, 5, 5]  # the prompts, then each generated token


def test_a_streams_requests_are_served_in_their_order(model):
    text = random_text(0, 40)
    pieces = [text[:30], text[30:31], "~", text[31:]]
    first, second, bad, last = Service(model, 8, 60).handle(
        [Request("a", start=not i, text=piece.encode()) for i, piece in enumerate(pieces)]
    )
    assert isinstance(bad, InputError)
    assert_same_losses([*first.nll, *second.nll, *last.nll], model.stream().score(text))


def test_a_missing_detokenizer_fails_one_request_and_no_stream(monkeypatch):
    model = load(text_bundle("raw words").folder, threads=1)
    service, expected = Service(model, 8, 60), model.stream().score([3, 4, 5, 6])
    service.handle([Request(key, start=True, ids=np.array([3, 4])) for key in "ab"])
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    bad, good = service.handle(
        [
            Request("a", ids=np.array([9]), options=b'{"max_tokens": 3}'),
            Request("b", ids=np.array([5])),
        ]
    )
    assert isinstance(bad, UnavailableError)
    a, b = service.handle([Request("a", ids=np.array([5, 6])), Request("b", ids=np.array([6]))])
    assert_same_losses(a.nll, expected[1:])
    assert_same_losses([*good.nll, *b.nll], expected[1:])


def test_a_cancelled_request_stops_and_frees_its_stream(model):
    service, replies = Service(model, 8, 60), []
    request = Request("a", start=True, text=b"a", options=b'{"max_tokens": 9999}')
    service.submit(Call(request, replies.append, lambda: len(replies) >= 3, streamed=True))
    service.finish()
    assert [len(reply.ids) for reply in replies[:-1]] == [1, 1, 1]
    assert "cancelled" in str(replies[-1])
    assert len(service) == len(model.backend.pool) == 0


def test_a_bad_request_spoils_neither_its_batch_nor_its_stream(model):
    service = Service(model, 8, 60)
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
        b'{"max_tokens": 1, "banned": [[1]]}', b'{"max_tokens": 1, "logit_bias": {"a": 1}}',
    ],
    ids=lambda options: repr(options[:20]),
)  # fmt: skip
def test_malformed_options_fail_alone(model, options):
    bad, good = Service(model, 8, 60).handle(
        [Request(0, True, text=b"ab", options=options), Request(1, True, text=b"ab")]
    )
    assert isinstance(bad, InputError)
    assert_same_losses(good.nll, model.stream().score("ab"))


def test_a_bundle_without_a_vocabulary_serves_ids_but_not_text():
    model = load(tiny_bundle()[0], threads=1)
    service = Service(model, 8, 60)
    _, text = service.handle([Request(0, True, ids=np.arange(3)), Request(1, True, text=b"a")])
    (reply,) = service.handle([Request(0, options=b'{"max_tokens": 4, "temperature": 0}')])
    stream = model.stream()
    stream.feed(np.arange(3))
    assert (reply.ids, reply.text) == (list(stream.generate_ids(4, Sampler(0))), "")
    assert "no vocabulary" in str(text)


def test_idleness_counts_from_a_streams_last_request(model):
    now = [0]
    service = Service(model, 8, 10, clock=lambda: now[0])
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
    service = Service(model, 8, 60)
    service.handle([Request(key, start=True, text=b"a") for key in ("moved", "other")])
    with monkeypatch.context() as patch:
        watch_steps(patch, lambda slots: 1 / int(slots[0].seen < 5) and None)
        (error,) = service.handle([Request("moved", text=b"a" * 20)])
    assert isinstance(error, ZeroDivisionError)
    moved, other = service.handle([Request("moved", text=b"a"), Request("other", text=b"a")])
    assert "is unknown" in str(moved)
    assert len(other.nll) == 1

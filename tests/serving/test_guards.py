"""The server's key, its limits and its end."""

import asyncio
import socket
import sys
import time
from contextlib import ExitStack

import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.cli.running import refusal
from tests.serving.harness import text_bundle
from tests.serving.http_server import served
from txl_export import ServerLimits, load
from txl_export.serving.app import Server

LIMITS = "--max-batch", 1, "--max-queue", 1, "--max-sessions", 1, "--idle-seconds", 1
ENDLESS = 10**8

# The client now prefers chat.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with served(text_bundle(), *LIMITS, "--max-tokens", ENDLESS + 1, key="sesame") as running:
        yield running


@pytest.mark.parametrize("header", [None, "Bearer other", "sesame", "Bearer sésame"])
def test_all_but_health_needs_the_key(server, header):
    headers = {"Authorization": header} if header else {}
    for method, path in ("POST", "/v1/completions"), ("GET", "/metrics"), ("GET", "/nowhere"):
        assert server.call(method, path, headers=headers)[0] == 401
    assert server.call("GET", "/health", headers=headers)[0] == 200
    assert server.call("GET", "/nowhere")[0] == 404


@pytest.mark.parametrize("path", ["/completions", "/v1/chat/completions"])
def test_a_wrong_path_is_told_the_right_one(server, path):
    status, body = server.call("POST", path)[:2]
    assert status == 404
    assert "use /v1/completions" in body["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    headers = server.headers | {"Content-Length": 2**21 + 1}
    assert server.call("POST", "/v1/completions", headers=headers)[0] == 413
    assert server.call("POST", "/v1/completions", iter([b" " * 2**20] * 2 + [b"{}"]))[0] == 413


def test_tokens_count_over_all_choices(server):
    for options in (
        {"prompt": "ab", "max_tokens": ENDLESS},
        {"prompt": "a", "n": 2, "max_tokens": ENDLESS},
    ):
        with pytest.raises(openai.BadRequestError, match="over the limit of 100,000,001 tokens"):
            server.complete(**options)


def test_a_full_queue_refuses_at_once(server):
    with ExitStack() as clients:
        for gauge in "txl_running", "txl_waiting":
            clients.enter_context(server.begin(prompt="a", max_tokens=ENDLESS))
            server.wait_for(gauge, 1)
        with pytest.raises(openai.RateLimitError, match="queue"):
            server.complete("a")
        assert server.metric("txl_slots") == 1
    server.wait_for("txl_slots", 0)
    assert server.complete("a").usage.completion_tokens == 16


def test_sessions_have_a_cap_and_idle_out(server):
    session = server.call("POST", "/v1/sessions")[1]["id"]
    with server.begin(prompt="a", session=session, max_tokens=ENDLESS):
        server.wait_for("txl_running", 1)
        assert server.call("POST", "/v1/sessions")[0] == 429
    server.wait_for("txl_sessions", 0)
    assert server.call("GET", f"/v1/sessions/{session}")[0] == 404
    assert server.call("POST", "/v1/sessions")[1]["id"] != session


def test_sigterm_lets_a_request_finish():
    with served(text_bundle(), "--drain-seconds", 60) as server:
        for method in "GET", "OPTIONS":
            assert (
                server.call(method, "/v1/models", None, {"Origin": "http://127.0.0.1:1"})[0] == 403
            )
        parts = iter(server.complete("a", max_tokens=2000, stream=True))
        first = next(parts)
        server.process.terminate()
        choices = [part.choices[0] for part in (first, *parts)]
        assert sum(len(choice.token_ids) for choice in choices) == 2000
        assert choices[-1].finish_reason == "length"
        assert server.process.wait(30) == 0


def test_the_drain_has_an_end():
    flags = "--drain-seconds", 1, "--max-tokens", ENDLESS + 1
    with served(text_bundle(), *flags) as server, server.begin(prompt="a", max_tokens=ENDLESS):
        server.wait_for("txl_running", 1)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_draining_server_takes_no_more_and_a_second_signal_ends_it():
    def accepts():
        try:
            return server.call("GET", "/health")[0] == 200
        except ConnectionError:
            return False

    flags = "--drain-seconds", 600, "--max-tokens", ENDLESS + 1
    with served(text_bundle(), *flags) as server, server.begin(prompt="a", max_tokens=ENDLESS):
        server.wait_for("txl_running", 1)
        server.process.terminate()
        deadline = time.monotonic() + 30
        while accepts():
            assert time.monotonic() < deadline
        assert server.process.poll() is None
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_what_stops_it_from_starting(monkeypatch):
    command = "serve", text_bundle().folder
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "can't listen" in refusal(*command, "--port", taken.getsockname()[1])
    assert "max_batch is 0" in refusal(*command, "--max-batch", 0)
    assert "API key is empty" in refusal(*command, "--api-key", "")
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert "txl-export[serve]" in refusal(*command, status=3)


def test_a_web_page_with_the_key_is_let_in(server):
    page = {"Origin": "http://127.0.0.1:1"}
    asking = page | {"Access-Control-Request-Headers": "authorization,x-stainless-os"}
    assert server.call("OPTIONS", "/v1/completions", headers=asking) == (204, "")
    assert server.last_headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    body = {"prompt": "a", "stream": True}
    for headers, status in (page, 401), (page | server.headers, 200):
        assert server.call("POST", "/v1/completions", body, headers)[0] == status
        assert server.last_headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/rescore", {"candidates": ["a" * 30] * 2}), ("/v1/suggest", {"prompt": "a" * 51})],
)
def test_every_route_has_the_limit_on_tokens_and_on_time(path, body, monkeypatch):
    monkeypatch.setattr("txl_export.serving.app.BODY_SECONDS", 0.05)

    async def stalls():
        yield b"{"
        await asyncio.sleep(5)

    async def statuses():
        app = Server(load(text_bundle()), "", None, None, ServerLimits(max_tokens=50))
        async with TestClient(TestServer(app.application())) as client:
            large, slow = await client.post(path, json=body), await client.post(path, data=stalls())
            return (await large.json())["error"]["code"], slow.status

    assert asyncio.run(statuses()) == ("context_length_exceeded", 408)

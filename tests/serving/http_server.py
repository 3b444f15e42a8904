"""`txl-export serve` in a process of its own, on loopback."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.running import ENVIRONMENT, command_line


class Served:
    def __init__(self, process, url, key):
        self.process, self.url, self.port = process, url, urlsplit(url).port
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60)

    def call(self, method, path, body=None, headers=None):
        """The status, and the reply as JSON if it is that."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        try:
            connection.request(method, path, data, self.headers if headers is None else headers)
            response = connection.getresponse()
            text, self.last_headers = response.read().decode(), response.headers
        finally:
            connection.close()
        return response.status, json.loads(text) if text.startswith(("{", "[")) else text

    def complete(self, prompt="", **options):
        own = ("session", "top_k", "banned", "repetition_penalty", "stop_tokens")
        extra = {name: options.pop(name) for name in own if name in options}
        return self.client.completions.create(
            model="any", prompt=prompt, extra_body=extra, **options
        )

    def begin(self, **body):
        """Send a request and read nothing. Closing the socket is leaving."""
        data, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.port))
        head = {"Host": "127.0.0.1", "Content-Length": len(data), **self.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in head.items())
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{lines}\r\n{data}".encode())
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while (found := self.metric(name)) != value and time.monotonic() < deadline:
            time.sleep(0.02)
        assert found == value


@contextmanager
def served(bundle, *flags, key=None):
    """On the way out, it must stop cleanly and have logged nothing."""
    command = command_line("serve", bundle.folder, "--port", 0, "--threads", 1, *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=ENVIRONMENT | {"TXL_API_KEY": key or ""}, **pipes
    ) as process:
        try:
            line = process.stdout.readline()
            assert "http://127.0.0.1:" in line, process.stderr.read()
            server = Served(process, line.split()[-1], key)
            with server.client:
                yield server
            process.terminate()
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert [line for line in log.splitlines() if not line.startswith("Note: ")] == []
    assert process.returncode == 0

"""The recipes of docs/serve.md that need a running server, which tests/test_docs.py leaves out."""

import re
from pathlib import Path

import pytest

from tests.bundles import demo_bundle
from tests.serving.http_server import served

PAGE = (Path(__file__).parents[2] / "docs" / "serve.md").read_text()


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_clients_run(capsys):
    ((key, port),) = re.findall(r"TXL_API_KEY=(\w+) txl-export serve out/demo --port (\d+)\n", PAGE)
    code = "".join(re.findall(r"^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    assert code.count("http://") == code.count(f"http://127.0.0.1:{port}") == 1
    with served(demo_bundle(), key=key) as server:
        exec(code.replace(f"http://127.0.0.1:{port}", server.url), {})
        assert server.metric("txl_generated_tokens_total") == 4 * 16
        assert server.metric("txl_sessions") == 0
    printed = capsys.readouterr().out
    assert "Pierre opened the door" in printed
    promised = re.findall(r'^print.*  # "?([^"\n]*)', code, re.MULTILINE)
    assert printed.endswith("".join(f"{line}\n" for line in promised))

import subprocess
import sys

import pytest

from examples import triton_client
from tests.serving.harness import running, text_bundle
from txl_export import Sampler, load, package_repository


def test_the_client_prints_the_local_loss_and_text(tmp_path):
    def run(*arguments):
        command = [sys.executable, triton_client.__file__, address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    package_repository(text_bundle(), tmp_path)
    with running(tmp_path) as address:
        good, bad = run("some text"), run("some text", "--model", "absent")
    stream = load(text_bundle()).stream()
    loss, text = good.stdout.split("\n", 1)
    assert float(loss.split()[1]) == pytest.approx(stream.score("some text").sum(), abs=1e-3)
    assert text == "".join(stream.generate(100, Sampler(0.7, seed=0))) + "\n"
    assert bad.returncode == 2
    assert "absent" in bad.stderr

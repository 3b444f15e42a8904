"""ONNX Runtime's threads, after a fork and under limits. A hang fails by the time-out."""

import subprocess
import sys

from tests.cli.running import ENVIRONMENT, in_new_process, only_error
from tests.faults.children import needs_linux

pytestmark = needs_linux

_FORK = """
import os, signal, sys
from txl_export import load
model = load(sys.argv[1], "onnxruntime", threads=2)
before = model.score([1, 2, 3, 4]).nll
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
assert model.score([1, 2, 3, 4]).nll == before
"""


def test_a_forked_child_scores_and_exits(bundle):
    subprocess.run([sys.executable, "-c", _FORK, bundle], env=ENVIRONMENT, timeout=120, check=True)


def test_threads_that_cannot_start_are_refused(bundle, text):
    def scoring(threads):
        import resource

        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (2_000_000 * 1024,) * 2)

        options = "--backend", "onnxruntime", "--threads", threads
        return in_new_process("score", bundle, text, *options, preexec_fn=limit, timeout=120)

    refused = scoring(256)
    assert refused.returncode == 2
    assert "no room for 256 threads" in only_error(refused.stderr)
    assert scoring(2).returncode == 0

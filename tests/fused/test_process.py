"""How the library behaves in its host: imports, the GIL, forks, and its own absence."""

import subprocess
import sys
import threading

import numpy as np

from tests.cli.running import ENVIRONMENT
from tests.fused.running import LONGEST, shaped
from txl_export import load


def output_of(program, **variables):
    opening = f"import os, sys, txl_export as txl\nbundle = {str(shaped('paper')[0].folder)!r}\n"
    ended = subprocess.run(
        [sys.executable, "-c", opening + program],
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.strip()


def test_it_is_the_default_and_imports_only_numpy():
    program = """
model = txl.load(bundle)
stream = model.stream()
stream.score([1, 2, 3]), list(stream.generate_ids(3))
print(model.backend.name, sorted({"torch", "onnx", "onnxruntime", "google.protobuf"} & set(sys.modules)))
"""
    assert output_of(program) == "fused []"


def test_a_child_goes_on_after_a_fork_in_the_middle_of_a_step():
    program = """
import threading
model, ids, done = txl.load(bundle, threads=3), list(range(50)), False
stream = model.stream()
stream.feed(ids)
wanted = stream.fork().score(ids).tolist()

def keep_busy():
    while not done:
        model.stream().score(ids * 4)

(thread := threading.Thread(target=keep_busy)).start()
for _ in range(10):
    if not (child := os.fork()):
        same = stream.score(ids).tolist() == wanted
        del stream, model
        sys.exit(0 if same else 1)
    print(os.waitpid(child, 0)[1], end="")
done = True
"""
    assert output_of(program) == "0" * 10


def test_a_step_releases_the_gil():
    pool = load(shaped("paper")[0], threads=1).backend.pool
    slots, ids = [pool.take() for _ in range(400)], np.zeros((400, LONGEST), np.int64)
    stepping = threading.Thread(target=pool.step, args=(slots, ids, np.full(400, LONGEST)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that a thread runs only when the other lets go
    try:
        stepping.start()
        ran_meanwhile = slots[0].seen == 0
        stepping.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile
    assert slots[0].seen == LONGEST


def test_without_the_library_the_rest_works_and_says_so(tmp_path):
    program = """
model = txl.load(bundle)
print(model.backend.name, len(model.stream().score([1, 2, 3])))
try:
    txl.load(bundle, "fused")
except txl.UnavailableError as error:
    print(error)
"""
    (tmp_path / "libtxl.so").write_text("built for another machine")
    ran, refusal = output_of(program, TXL_LIBRARY=str(tmp_path / "libtxl.so")).splitlines()
    assert ran == "onnxruntime 2"
    assert "can't be loaded" in refusal
    assert "backends.cpu.compiler" in refusal

"""The keys that each command prints as JSON, and their types, as plain data.

To record an addition: python -m tests.compatibility.json_keys

v1/json_keys.json is what release 1 printed for the runs that it knew. json_keys.json holds only
what was added since. This file uses no more of the package than every release has.
"""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner

HERE = Path(__file__).parent
RELEASED, ADDED = HERE / "v1" / "json_keys.json", HERE / "json_keys.json"
QUICKLY = "--steps 2 --threads 1 --segment-len 4"
# In order, since some read what others wrote. Each is (the exit status, the command line).
RUNS = {
    "demo": (0, "demo -o demo"),
    "export": (0, "export checkpoint -o new --max-segment-len 8"),
    "export, int8": (0, "export checkpoint -o int8 --max-segment-len 8 --precision int8 --memory hidden"),
    "inspect a checkpoint": (0, "inspect checkpoint"),
    "inspect a bundle": (0, "inspect bundle"),
    "parity": (0, "parity new"),
    "parity, recorded": (0, "parity bundle --reference recorded"),
    "parity, failed": (1, "parity new --tolerance 1e-12"),
    "bench": (0, f"bench new {QUICKLY}"),
    "score": (0, "score new text.txt"),
    "score ids": (0, "score new --ids ids.npy"),
    "score documents": (0, "score new documents.jsonl"),
    "generate": (0, "generate new --prompt the --max-tokens 3 --seed 0"),
    "generate ids": (0, "generate new --prompt-ids 2,3 --max-tokens 3 --seed 0"),
    "build": (0, "build bundle -o engine --sm 86"),
    "inspect an engine": (0, "inspect engine"),
    "package": (0, "package new -o repository"),
    "package, native": (0, "package new -o native --form native"),
    "doctor": (0, "doctor"),
    "export, against": (0, "export checkpoint -o agreed --against own.npz --max-segment-len 8"),
    "parity, against": (0, "parity new --against own.npz"),
    "inspect a bundle with options": (0, "inspect options"),
    "bench, judged": (0, f"bench new {QUICKLY} --no-cold-start --text text.txt --budget 1000"),
    "score candidates": (0, "score new candidates.jsonl"),
    "generate a batch": (0, "generate new --prompt the --prompt a --max-tokens 3 --logprobs 2 --seed 0"),
    "generate beams": (0, "generate new --prompt the --max-tokens 3 --beams 2"),
    "suggest": (0, "suggest new --prompt the"),
    "suggest words": (0, "suggest new --prompt 'the c' --complete"),
    "run a classifier": (0, "run classifier ids.npy --outputs"),
    "run for embeddings": (0, "run new text.txt"),
    "plugin": (0, "plugin"),
}  # fmt: skip
NEED_A_BUILDER = {"demo", "build", "inspect an engine"}
# What these hold depends on the machine, so only the key is promised.
ANY_TYPE = ("packages.", "capabilities[].problem", "capabilities[].remedy")
# No package index has TensorRT's headers. This names a release, and leaves an empty library.
_COMPILER = """sh -c 'echo 10 3; for last; do :; done; [ "$last" = - ] || : > "$last"' c++"""
_TYPES = {
    dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean",
    type(None): "null",
}  # fmt: skip


def keys_of(document):
    """{"rows[].p50_ms": ["null", "number"], ...}"""
    found = {}

    def visit(path, value):
        found.setdefault(path, set()).add(_TYPES[type(value)])
        for key, item in value.items() if isinstance(value, dict) else ():
            visit(f"{path}.{key}" if path else key, item)
        for item in value if isinstance(value, list) else ():
            visit(f"{path}[]", item)

    visit("", document)
    return {path: sorted(types) for path, types in found.items() if path}


def broken_keys(recorded, current):
    for path, types in recorded.items():
        if path not in current:
            if not _may_be_absent(path):
                yield f"{path} is gone"
        elif types != ["null"] and not path.startswith(ANY_TYPE):
            allowed = {*types, *["integer"] * ("number" in types)}
            yield from (f"{path} may now be {t}" for t in current[path] if t not in allowed)


def unrecorded_keys(recorded, current):
    return [path for path in current if path not in recorded and not _may_be_absent(path)]


def _may_be_absent(path):
    """A list of notes may be empty, and a machine lists only the packages that it has."""
    return path.endswith("[]") or "machine.versions." in path


def recorded_keys(run):
    released, added = (json.loads(path.read_text()).get(run, {}) for path in (RELEASED, ADDED))
    return added | released


def printed_keys(package_root=HERE.parents[1], runs=RUNS):
    """By run. A process of its own hides any GPU, and may import another release."""
    settings = {"PYTHONPATH": str(package_root), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | settings | {"XDG_CACHE_HOME": folder, "CXX": _COMPILER}
        command = [sys.executable, __file__, *runs]
        subprocess.run(command, cwd=folder, env=environment, check=True, timeout=600)
        return json.loads(Path(folder, "keys.json").read_text())


def write_record(path, record):
    runs = (
        f"{json.dumps(run)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(types)}" for key, types in keys.items())
        + "\n}"
        for run, keys in record.items()
        if keys
    )
    path.write_text("{\n" + ",\n".join(runs) + "\n}\n")


def _write_inputs():
    for name in ("checkpoint", "bundle"):
        shutil.copytree(HERE / "v1" / name, name)
    shutil.copytree(HERE / "v2" / "fused" / "classifier", "classifier")
    shutil.copytree(HERE / "v2" / "bundle", "options")
    Path("text.txt").write_text("the cat sat on the mat\n")
    Path("documents.jsonl").write_text('{"text": "the cat sat"}\n{"id": "b", "text": "a dog"}\n')
    Path("candidates.jsonl").write_text('{"context": "the ", "candidates": ["cat", "dog"]}\n')
    np.save("ids.npy", np.arange(11))
    losses = json.loads((HERE / "v1" / "expected.json").read_text())["nll"][:5]
    np.savez(
        "own.npz", ids=[2, 4, 6, 8, 2, 10], nll=losses, segment_len=4
    )  # the cat sat on the mat


def _run(runs):
    from txl_export.cli import cli
    from txl_export.engine import build_engine, builder_installed

    _write_inputs()
    # For speed, the demo takes a tiny model, and one real engine stands for all that are asked for.
    built = functools.cache(lambda: build_engine("bundle", "engine", sm=86))
    mock.patch("txl_export.engine.build_engine", side_effect=lambda *_, **__: built()).start()
    mock.patch("txl_export.resources.DEMO_CHECKPOINT", Path("checkpoint").absolute()).start()
    found = {}
    for run in runs:
        status, line = RUNS[run]
        if run in NEED_A_BUILDER and not builder_installed():
            continue
        arguments = shlex.split(line) + ["--json"] * (not line.startswith("run "))
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        if result.exit_code != status:
            raise SystemExit(f"txl-export {line} exited {result.exit_code}:\n{result.output}")
        found[run] = keys_of(json.loads(result.stdout))
    Path("keys.json").write_text(json.dumps(found))


def _record_additions():
    printed, released = printed_keys(), json.loads(RELEASED.read_text())
    if absent := RUNS.keys() - printed.keys():
        raise SystemExit(f"{sorted(absent)} can't run here; run: make install")
    broken = [f"{r}: {b}" for r in RUNS for b in broken_keys(recorded_keys(r), printed[r])]
    if broken:
        raise SystemExit("\n".join(broken))
    added = {
        run: {path: types for path, types in keys.items() if path not in released.get(run, {})}
        for run, keys in printed.items()
    }
    write_record(ADDED, added)


if __name__ == "__main__":
    _run(sys.argv[1:]) if sys.argv[1:] else _record_additions()

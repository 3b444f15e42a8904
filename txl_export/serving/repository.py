"""Writes a model repository for Triton Inference Server."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any, Literal

import txl_export
from txl_export import limits
from txl_export.backends.cpu.binding import LIBRARY, library_path
from txl_export.bundle import Bundle, files
from txl_export.bundle.integrity import describe_file
from txl_export.bundle.manifest import holds_only, write_sealed
from txl_export.errors import InputError
from txl_export.machine.onnx_runtime import GPU_PRECISIONS
from txl_export.serving.configs import Batching, native_config, python_config
from txl_export.storage.atomic import new_folder
from txl_export.streams.registry import default_backend, open_backend
from txl_export.tensorrt.manifest import MANIFEST as ENGINE_MANIFEST
from txl_export.tensorrt.manifest import Engine

_MANIFEST, _FORMAT, _FORMAT_VERSION = "txl-export.json", "txl-export repository", 1
_MAX_STREAMS, _MAX_IDLE_SECONDS = 1_000_000, 365 * 86_400
_SERVER_POOL_BYTES = 64 * 2**20  # its default, which stays free for its other uses
_ENTRY_POINT = """\
import sys
from pathlib import Path

# The copy beside this file matches config.pbtxt, and one that the server has installed may not.
sys.path.insert(0, str(Path(__file__).parent))

from txl_export.serving.triton_model import TritonPythonModel
"""


def package_repository(
    bundle: Bundle | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    form: Literal["python", "native"] | None = "python",
    name: str = "txl",
    host: str = "127.0.0.1",
    engine: str | os.PathLike[str] | None = None,
    gpu: bool = False,
    max_batch: int | None = None,
    max_streams: int = 256,
    idle_seconds: int = 300,
    threads: int = 0,
    streaming: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Writes a repository that holds copies of all that it needs, and returns a description of it.

    With `form=None`, a language model gets the Python form, and any other the native one.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    built = Engine(Path(engine)) if engine else None
    if built:
        built.check_matches(bundle)
    generates = (bundle.contract.input, bundle.contract.output) == ("tokens", "log_probs")
    form = form or ("python" if generates else "native")
    limits.check_choice("the form", form, ("python", "native"))
    if form == "python" and not generates:
        raise InputError("only a language model has the Python form; use --form native, or serve")
    if streaming and form != "python":
        raise InputError("only the Python form generates text; drop --streaming")
    _check_runs(bundle.contract.precision, built, form, gpu)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise InputError(f"the model name {name!r} must fit a URL; use letters, digits, - and _")
    most = built.max_batch if built else limits.MAX_BATCH
    batching = Batching(
        limits.check_range("max_batch", min(most, 16) if max_batch is None else max_batch, 1, most),
        limits.check_range("max_streams", max_streams, 1, _MAX_STREAMS),
        limits.check_range("idle_seconds", idle_seconds, 1, _MAX_IDLE_SECONDS),
    )
    if limits.check_range("threads", threads, 0, limits.MAX_THREADS) and built:
        raise InputError("an engine runs on a GPU, so threads mean nothing to it; drop --threads")
    # An empty name leaves the choice to the server, which may not be this kind of machine.
    backend = "tensorrt" if built else "onnxruntime-cuda" if gpu else ""
    state_bytes = bundle.contract.state_bytes
    if form == "python" and not backend and default_backend(bundle) == "fused":
        state_bytes = open_backend(bundle, threads=1).pool.state_bytes
    facts = {"form": form, "name": name, **batching._asdict(), "state_bytes": state_bytes}

    # The Python form copies all of its inputs, so it may be packaged again from its own copies.
    inputs = [] if form == "python" else [bundle.folder, *([built.folder] if built else [])]
    is_ours = lambda folder: holds_only(folder, _MANIFEST, _FORMAT)  # noqa: E731
    if form == "python":
        copies = _needed_by_python(bundle, built)
        config = python_config(name, backend, threads, batching, streaming)
    elif built:
        copies = {"model.plan": built.whole_file()}
        config = native_config(name, built.manifest, batching, gpu, threads)
    else:
        copies = {file: bundle.path(file) for file in (files.MODEL, files.WEIGHTS)}
        config = native_config(name, bundle.contract, batching, gpu, threads)
    with new_folder(Path(output), force=force, is_ours=is_ours, inputs=inputs) as draft:
        version = draft / name / "1"
        for target, source in copies.items():
            # File by file, because copytree would copy a read-only install's permissions too.
            (version / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, version / target)
        if form == "python":
            (version / "model.py").write_text(_ENTRY_POINT, encoding="ascii")
        (draft / name / "config.pbtxt").write_text(config, encoding="ascii")
        written = filter(Path.is_file, sorted(draft.rglob("*")))
        listed = {path.relative_to(draft).as_posix(): describe_file(path) for path in written}
        write_sealed(draft / _MANIFEST, _FORMAT, _FORMAT_VERSION, facts | {"files": listed})
    command = ["tritonserver", f"--model-repository={Path(output).resolve()}"]
    # The server has no authentication, and would otherwise listen on every address.
    command += [f"--{service}-address={host}" for service in ("http", "grpc", "metrics")]
    if form == "native" and (gpu or built):
        # It has two buffers for each state, and moves what its GPU pool can't hold to the host.
        needed = 2 * state_bytes * (batching.max_streams + batching.max_batch)
        command.append(f"--cuda-memory-pool-byte-size=0:{_SERVER_POOL_BYTES + needed}")
    return {"path": str(output), **facts, "serve_command": shlex.join(command)}


def _check_runs(precision: str, engine: Engine | None, form: str, gpu: bool) -> None:
    if form == "python" and gpu and not engine and precision not in GPU_PRECISIONS:
        raise InputError(
            f"ONNX Runtime's GPU provider can't run a {precision} bundle; "
            "export in fp16, build an engine and give --engine, or drop --gpu"
        )
    if form == "native" and engine and engine.attention == "plugin":
        raise InputError(
            "the server's TensorRT backend can neither load the plugin nor bind its memories in place; "
            "use --form python, or build with --attention native"
        )
    if form == "native" and engine and engine.manifest.library != "tensorrt":
        raise InputError(
            "the server's TensorRT backend can't load a TensorRT-RTX engine; "
            "use --form python, or build with the server's release of TensorRT"
        )
    if form == "native" and not engine and precision == "bf16":
        raise InputError("ONNX Runtime can't run a bf16 model.onnx; use --form python, or fp16")


def _needed_by_python(bundle: Bundle, engine: Engine | None) -> dict[str, Path]:
    """With the package's source beside it, the model needs little more than NumPy on the server."""
    root = Path(txl_export.__file__).parents[1]
    sources = (root / "txl_export" / "__init__.pyi", *(root / "txl_export").rglob("*.py"))
    needed = {str(path.relative_to(root)): path for path in sources}
    needed |= {f"bundle/{name}": bundle.path(name) for name in bundle.manifest.files}
    needed[f"bundle/{files.MANIFEST}"] = bundle.folder / files.MANIFEST
    for path in (*engine.files.values(), engine.folder / ENGINE_MANIFEST) if engine else ():
        needed[f"engine/{path.name}"] = path
    if library_path().exists():
        needed[str(LIBRARY.relative_to(root))] = library_path()
    return needed

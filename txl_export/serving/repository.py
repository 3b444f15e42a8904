"""Writes a model repository for Triton Inference Server."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from dataclasses import asdict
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
from txl_export.serving.configs import Batching, engine_config, onnx_config, python_config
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
    """The repository holds copies of all that it needs. Returns a description of it.

    With `form=None`, a language model gets the Python form, and any other the native one.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    built = Engine(Path(engine)) if engine else None
    if built:
        built.check_matches(bundle)
    if form is None:
        form = "python" if _reads_and_predicts_tokens(bundle) else "native"
    _check_form(bundle, built, form, gpu)
    if streaming and form != "python":
        raise InputError("only the Python form generates text; drop --streaming")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise InputError(
            f"the model name {name!r} can't be a folder and a URL; use letters, digits, - and _"
        )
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
    state_bytes = _stream_bytes(bundle, fused=form == "python" and not backend)
    facts = {
        "form": form,
        "name": name,
        **asdict(batching),
        "state_bytes": state_bytes,
    }

    # The Python form copies its inputs whole, so it may be packaged again from its own copies.
    inputs = [] if form == "python" else [bundle.folder, *([built.folder] if built else [])]
    with new_folder(Path(output), force=force, is_ours=_is_repository, inputs=inputs) as draft:
        version = draft / name / "1"
        version.mkdir(parents=True)
        if form == "python":
            _copy_for_python(bundle, built, version)
            config = python_config(name, backend, threads, batching, streaming)
        elif built:
            shutil.copyfile(built.whole_file(), version / "model.plan")
            config = engine_config(name, built.manifest, batching)
        else:
            for file in (files.MODEL, files.WEIGHTS):
                shutil.copyfile(bundle.path(file), version / file)
            config = onnx_config(name, bundle.contract, batching, gpu, threads)
        (draft / name / "config.pbtxt").write_text(config, encoding="ascii")
        listed = {
            p.relative_to(draft).as_posix(): describe_file(p)
            for p in sorted(draft.rglob("*"))
            if p.is_file()
        }
        write_sealed(draft / _MANIFEST, _FORMAT, _FORMAT_VERSION, facts | {"files": listed})
    command = ["tritonserver", f"--model-repository={Path(output).resolve()}"]
    # The server has no authentication, and would otherwise listen on every address.
    command += [f"--{service}-address={host}" for service in ("http", "grpc", "metrics")]
    if form == "native" and (gpu or built):
        command.append(f"--cuda-memory-pool-byte-size=0:{_pool_bytes(state_bytes, batching)}")
    return {"path": str(output), **facts, "serve_command": shlex.join(command)}


def _is_repository(folder: Path) -> bool:
    return holds_only(folder, _MANIFEST, _FORMAT)


def _stream_bytes(bundle: Bundle, *, fused: bool) -> int:
    if fused and default_backend(bundle) == "fused":
        return open_backend(bundle, threads=1).pool.state_bytes
    return bundle.contract.state_bytes


def _pool_bytes(state_bytes: int, batching: Batching) -> int:
    """The server has two buffers for each state, and moves what its GPU pool can't hold to the host."""
    return _SERVER_POOL_BYTES + 2 * state_bytes * (batching.max_streams + batching.max_batch)


def _reads_and_predicts_tokens(bundle: Bundle) -> bool:
    return (bundle.contract.input, bundle.contract.output) == ("tokens", "log_probs")


def _check_form(bundle: Bundle, engine: Engine | None, form: str, gpu: bool) -> None:
    contract = bundle.contract
    if form not in ("python", "native"):
        raise InputError(f"the form is {form!r}; give python or native")
    if form == "python" and not _reads_and_predicts_tokens(bundle):
        raise InputError(
            "the Python form serves scores and text, which this bundle can't give; use --form native"
        )
    if form == "python" and gpu and not engine and contract.precision not in GPU_PRECISIONS:
        raise InputError(
            f"ONNX Runtime's GPU provider can't run a {contract.precision} bundle; "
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
    if form == "native" and not engine and contract.precision == "bf16":
        raise InputError(
            "ONNX Runtime can't run a bf16 model.onnx; use --form python, an engine or fp16"
        )


def _copy_for_python(bundle: Bundle, engine: Engine | None, version: Path) -> None:
    """With the package's source beside it, the model needs little more than NumPy on the server."""
    (version / "bundle").mkdir()
    shutil.copyfile(bundle.folder / files.MANIFEST, version / "bundle" / files.MANIFEST)
    for file in bundle.manifest.files:
        shutil.copyfile(bundle.path(file), version / "bundle" / file)
    if engine:
        (version / "engine").mkdir()
        for path in (*engine.files.values(), engine.folder / ENGINE_MANIFEST):
            shutil.copyfile(path, version / "engine" / path.name)
    package = Path(txl_export.__file__).parent
    for source in package.rglob("*.py"):
        # File by file, because copytree would copy a read-only install's permissions too.
        copy = version / source.relative_to(package.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    if library_path().exists():
        shutil.copyfile(library_path(), version / LIBRARY.relative_to(package.parent))
    (version / "model.py").write_text(_ENTRY_POINT, encoding="ascii")

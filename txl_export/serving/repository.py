"""Writes a model repository for Triton Inference Server, with its config.pbtxt."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any, Literal, NamedTuple

import txl_export
from txl_export import limits
from txl_export.backends.cpu.binding import LIBRARY, library_path
from txl_export.bundle import Bundle, files
from txl_export.bundle.contract import BATCH, LENGTH, NEW, Contract, TensorSpec
from txl_export.bundle.integrity import describe_file
from txl_export.bundle.manifest import holds_only, write_sealed
from txl_export.errors import InputError
from txl_export.machine.onnx_runtime import GPU_PRECISIONS
from txl_export.storage import Location
from txl_export.storage.atomic import new_folder
from txl_export.streams.registry import default_backend, open_backend
from txl_export.tensorrt.manifest import MANIFEST as ENGINE_MANIFEST
from txl_export.tensorrt.manifest import Engine, EngineManifest

Message = dict[str, Any]  # of Protocol Buffers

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
# The Python form's tensors: a name, a type and a size.
_INPUTS = ("text", "string", 1), ("ids", "int64", LENGTH), ("options", "string", 1)
_OUTPUTS: Any = [("nll", "float32", LENGTH), ("generated_ids", "int64", LENGTH)]
_OUTPUTS += [("generated_text", "string", 1), ("unknown_words", "int64", 1)]
_QUEUE = {"max_queue_delay_microseconds": 200}
# The server parks a stream that finds no slot, without a word, and a refused stream keeps its slot
# until it ends or idles. With slots to spare, a stream over the cap gets the model's error instead.
_SPARE_SLOTS = 16_384
_WITHOUT_TF32 = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}  # fp32 means fp32
_ENUMS = ("data_type", "kind")  # fields whose values are written without quotes


class Batching(NamedTuple):
    max_batch: int
    max_streams: int
    idle_seconds: int


def package_repository(
    bundle: Bundle | Location,
    output: Location,
    *,
    form: Literal["python", "native"] | None = "python",
    name: str = "txl",
    host: str = "127.0.0.1",
    engine: Location | None = None,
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
    is_python, precision = form == "python", bundle.contract.precision
    if is_python and not generates:
        raise InputError("only a language model has the Python form; use --form native, or serve")
    if is_python and gpu and not built and precision not in GPU_PRECISIONS:
        remedy = "export in fp16, build an engine and give --engine, or drop --gpu"
        raise InputError(f"ONNX Runtime's GPU provider can't run a {precision} bundle; {remedy}")
    if not is_python and (problem := _why_not_native(precision, built, streaming)):
        raise InputError(f"{problem}, or use --form python")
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
    if is_python and not backend and default_backend(bundle) == "fused":
        state_bytes = open_backend(bundle, threads=1).pool.state_bytes
    facts = {"form": form, "name": name, **batching._asdict(), "state_bytes": state_bytes}

    # The Python form copies all of its inputs, so it may be packaged again from its own copies.
    inputs = [] if is_python else [bundle.folder, *([built.folder] if built else [])]
    is_ours = lambda folder: holds_only(folder, _MANIFEST, _FORMAT)  # noqa: E731
    if is_python:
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
        if is_python:
            (version / "model.py").write_text(_ENTRY_POINT, encoding="ascii")
        (draft / name / "config.pbtxt").write_text(config, encoding="ascii")
        written = filter(Path.is_file, sorted(draft.rglob("*")))
        listed = {path.relative_to(draft).as_posix(): describe_file(path) for path in written}
        write_sealed(draft / _MANIFEST, _FORMAT, _FORMAT_VERSION, facts | {"files": listed})
    command = ["tritonserver", f"--model-repository={Path(output).resolve()}"]
    # The server has no authentication, and would otherwise listen on every address.
    command += [f"--{service}-address={host}" for service in ("http", "grpc", "metrics")]
    if not is_python and (gpu or built):
        # It has two buffers for each state, and moves what its GPU pool can't hold to the host.
        needed = 2 * state_bytes * (batching.max_streams + batching.max_batch)
        command.append(f"--cuda-memory-pool-byte-size=0:{_SERVER_POOL_BYTES + needed}")
    return {"path": str(output), **facts, "serve_command": shlex.join(command)}


def _why_not_native(precision: str, engine: Engine | None, streaming: bool) -> str:
    if streaming:
        return "the native form generates no text; drop --streaming"
    if engine is None:
        return "ONNX Runtime can't run a bf16 model.onnx; export in fp16" * (precision == "bf16")
    if engine.attention == "plugin":
        problem = "the server can neither load the plugin nor bind its memories in place"
        return f"{problem}; build with --attention native"
    problem = "the server can't load a TensorRT-RTX engine; build with its release of TensorRT"
    return problem * (engine.manifest.library != "tensorrt")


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


def native_config(
    name: str, graph: Contract | EngineManifest, batching: Batching, gpu: bool, threads: int
) -> str:
    """The server's sequence batcher holds every input that has a `new_` output as state."""
    produced = {spec.name for spec in graph.outputs}
    states = [spec for spec in graph.inputs if NEW + spec.name in produced]
    config = _common(name, batching, {"intra_op_thread_count": threads} if threads else {})
    config["input"] = [_form(spec, spec.name) for spec in graph.inputs if spec not in states]
    config["output"] = [_form(s, s.name) for s in graph.outputs if not s.name.startswith(NEW)]
    config["sequence_batching"]["state"] = [
        # Without an initial state, a new stream would start from whatever the buffer held.
        _form(spec, spec.name, "input_name")
        | {"output_name": NEW + spec.name}
        | {"initial_state": _form(spec, "zeros") | {"zero_data": True}}
        for spec in states
    ]
    if not states:
        config |= {"sequence_batching": [], "dynamic_batching": _QUEUE}
    if isinstance(graph, EngineManifest):
        # Unless they are listed, the server uses only an engine's first profile.
        profiles = [str(index) for index in range(len(graph.profiles))]
        config["instance_group"] |= {"kind": "KIND_GPU", "profile": profiles}
        return _text({"backend": "tensorrt"} | config)
    if gpu:
        config["instance_group"]["kind"] = "KIND_GPU"
        accelerators = {"gpu_execution_accelerator": _WITHOUT_TF32}
        config["optimization"] = {"execution_accelerators": accelerators}
    return _text({"backend": "onnxruntime"} | config)


def python_config(
    name: str, backend: str, threads: int, batching: Batching, streaming: bool
) -> str:
    settings = {"backend": backend, "threads": threads, **batching._asdict()}
    config = _common(name, batching, settings, _SPARE_SLOTS)
    inputs, outputs = (
        [_form(TensorSpec(key, dtype, (BATCH, size)), key) for key, dtype, size in side]
        for side in (_INPUTS, _OUTPUTS)
    )
    config["input"] = [each | {"allow_ragged_batch": -1 in each["dims"]} for each in inputs]
    config |= {"output": outputs, "model_transaction_policy": [{"decoupled": True}] * streaming}
    return _text({"backend": "python"} | config)


def _common(name: str, batching: Batching, settings: Message, spare: int = 0) -> Message:
    return {
        "name": name,
        "max_batch_size": batching.max_batch,
        "sequence_batching": {
            "max_sequence_idle_microseconds": batching.idle_seconds * 1_000_000,
            "oldest": {"max_candidate_sequences": batching.max_streams + spare, **_QUEUE},
        },
        "instance_group": {"count": 1, "kind": "KIND_CPU"},  # the streams live in one process
        "parameters": [{"key": k, "value": {"string_value": str(v)}} for k, v in settings.items()],
    }


def _form(spec: TensorSpec, name: str, key: str = "name") -> Message:
    dtype = spec.dtype.replace("bfloat", "bf").replace("float", "fp").upper()
    dims = tuple(-1 if isinstance(size, str) else size for size in spec.shape[1:])
    return {key: name, "data_type": f"TYPE_{dtype}", "dims": dims}


def _text(message: Message, indent: str = "") -> str:
    """Writes Protocol Buffers' text format. A list is a repeated field, and a tuple holds numbers."""
    lines = []
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                lines.append(f"{indent}{key} {{\n{_text(value, indent + '  ')}{indent}}}\n")
            else:
                lines.append(f"{indent}{key}: {value if key in _ENUMS else json.dumps(value)}\n")
    return "".join(lines)

"""A stream's state as a safetensors file, which the C interface reads and writes too.

`seen` counts its tokens, `memory` holds the layers' states, and `recent` its last ids. What comes
next is given by `hidden`, the last token's output, or by `log_probs`. `held` and `flags` belong to
its text. The metadata names the model, and has the CRC-32 of the tensors' bytes.
"""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Distribution
from txl_export.backends.head import HeadDistribution
from txl_export.backends.validation import check_ids
from txl_export.bundle import Memory
from txl_export.bundle.memory import MAX_SEEN
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import InputError
from txl_export.limits import check_range
from txl_export.storage.atomic import new_file
from txl_export.storage.jsonfile import check_format
from txl_export.streams.cursor import Cursor
from txl_export.text.tokenizer import HeldText

if TYPE_CHECKING:
    from txl_export.streams.model import Model

FORMAT, FORMAT_VERSION = "txl-export state", 2

Arrays = dict[str, NDArray[Any]]

_REMEDY = "restore it from a copy"


def save_state(cursor: Cursor, path: Path) -> None:
    memory, upcoming = cursor.slot.pool.memory(cursor.slot), cursor.upcoming
    arrays: Arrays = {
        "seen": np.array([memory.seen], np.int64),
        "recent": np.array(cursor.recent, np.int64),
        "memory": np.array(memory.tensors, np.float32),
        **_text_arrays(cursor.held, cursor.raw),
    }
    if upcoming is not None:
        arrays["log_probs"] = upcoming.log_probs()
    if isinstance(upcoming, HeadDistribution):
        arrays["hidden"] = upcoming.head.hidden(upcoming.vector)[0]
    metadata = {"format": FORMAT, "version": FORMAT_VERSION, "model": cursor.model.model_id}
    with new_file(path) as draft:
        write_tensors(draft, arrays.items(), metadata | {"crc32": _checksum(arrays)})


def load_state(model: Model, path: Path) -> Cursor:
    try:
        with path.open("rb") as file:
            read = _read_format_1 if file.read(4) == b"PK\3\4" else _read
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
    try:
        return _as_cursor(read(path, model), model, path)
    except InputError:
        raise
    except Exception as error:  # a damaged zip can raise nearly anything
        problem = f"{path} is not a saved state, or is truncated or altered ({error})"
        raise InputError(f"{problem}; {_REMEDY}") from error


def _as_cursor(arrays: Arrays, model: Model, path: Path) -> Cursor:
    backend, contract, config = model.backend, model.backend.contract, model.bundle.contract.config
    seen = check_range(f"the count of tokens in {path}", arrays["seen"].item(), 0, MAX_SEEN)
    raw, *flags = json.loads(arrays["flags"].tobytes()) if "flags" in arrays else (None, seen > 0)
    if not (isinstance(raw, bool | None) and all(isinstance(flag, bool) for flag in flags)):
        raise ValueError("its flags are malformed")
    shape = len(contract.memory_names), *contract.memory_shape(contract.remembered(seen))
    cursor = model.cursor(raw, Memory(seen, list(arrays["memory"].view(np.float32).reshape(shape))))
    cursor.held = HeldText(bytes(arrays.get("held", b"")).decode(errors="surrogatepass"), *flags)
    cursor.recent.extend(check_ids(arrays["recent"], config.vocab_size).tolist())
    if "log_probs" in arrays:
        log_probs = arrays["log_probs"].view(np.float32).reshape(config.vocab_size)
        cursor.upcoming = Distribution.of(log_probs, config.clusters)
    elif len(arrays.get("hidden", ())) and contract.output == "log_probs":
        if not backend.gives_hidden:
            raise InputError(f"{backend.name} can't continue {path}; use another backend")
        hidden = arrays["hidden"].view(np.float32).reshape(1, contract.hidden_width)
        cursor.upcoming = backend.pool.head.distribution(backend.pool.head.upload(hidden))
    return cursor


def _read(path: Path, model: Model) -> Arrays:
    entries, metadata = read_entries(path, _REMEDY)
    _check_header(metadata | {"version": int(metadata.get("version", 0))}, path, model)
    arrays = {name: entry.read() for name, entry in entries.items()}
    if str(_checksum(arrays)) != metadata["crc32"]:
        raise ValueError("its checksum differs")
    return arrays


def _read_format_1(path: Path, model: Model) -> Arrays:
    """It was a zip of a JSON header and raw floats."""
    contract = model.backend.contract
    with zipfile.ZipFile(path) as archive:
        most = 4 * max(contract.state_bytes, contract.config.vocab_size, 2**18)
        if sum(member.file_size for member in archive.infolist()) > 2 * most:
            raise ValueError("it is too large")
        header = json.loads(archive.read("state.json"))
        _check_header(header, path, model)
        last = header["last_token"]
        return {
            "seen": np.array([header["seen"]]),
            "recent": np.array(header.get("recent") or [last] * (last is not None), np.int64),
            "memory": _as_array(b"".join(map(archive.read, contract.memory_names))),
            **_text_arrays(HeldText(*header["held"]), header["raw"]),
            **({"log_probs": _as_array(archive.read("log_probs"))} if header["clusters"] else {}),
        }


def _text_arrays(held: HeldText, raw: bool | None) -> Arrays:
    flags = _as_array(json.dumps([raw, *held[1:]]).encode())
    return {"held": _as_array(held.text.encode(errors="surrogatepass")), "flags": flags}


def _check_header(header: Mapping[str, Any], path: Path, model: Model) -> None:
    check_format(header, FORMAT, FORMAT_VERSION, str(path))
    if header["model"] != model.model_id:
        raise InputError(
            f"{path} was saved by a different model (other weights, settings, memory form, output "
            "or precision); restore it with the bundle that saved it, and on eager only if eager saved it"
        )


def _checksum(arrays: Arrays) -> int:
    crc = 0
    for array in arrays.values():
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, crc)
    return crc


def _as_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)

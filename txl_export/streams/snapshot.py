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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends import Backend, Distribution
from txl_export.backends.head import HeadDistribution
from txl_export.backends.validation import check_ids
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import MAX_SEEN
from txl_export.bundle.tensorfile import read_entries, write_tensors
from txl_export.errors import InputError
from txl_export.limits import check_range
from txl_export.storage.atomic import new_file
from txl_export.storage.jsonfile import check_format
from txl_export.text.tokenizer import HeldText

FORMAT = "txl-export state"
FORMAT_VERSION = 2
RECENT = 256  # the ids that a stream keeps, for the repetition penalty

Arrays = dict[str, NDArray[Any]]

_REMEDY = "restore it from a copy"


@dataclass(frozen=True)
class Snapshot:
    memory: Memory
    upcoming: Distribution | None
    recent: list[int]
    held: HeldText
    raw: bool | None

    def save(self, path: Path, model_id: str) -> None:
        arrays: Arrays = {
            "seen": np.array([self.memory.seen], np.int64),
            "recent": np.array(self.recent, np.int64),
            "memory": np.array(self.memory.tensors, np.float32),
            "held": _as_array(self.held.text.encode(errors="surrogatepass")),
            "flags": _as_array(json.dumps([self.raw, *self.held[1:]]).encode()),
        }
        if self.upcoming is not None:
            arrays["log_probs"] = self.upcoming.log_probs()
        if isinstance(self.upcoming, HeadDistribution):
            arrays["hidden"] = self.upcoming.head.hidden(self.upcoming.vector)[0]
        metadata = {"format": FORMAT, "version": FORMAT_VERSION, "model": model_id}
        with new_file(path) as draft:
            write_tensors(draft, arrays.items(), metadata | {"crc32": _checksum(arrays)})

    @classmethod
    def load(cls, path: Path, backend: Backend, model_id: str) -> Snapshot:
        try:
            is_old = path.is_file() and _starts_as_zip(path)
            read = _read_format_1 if is_old else _read
            return cls._of(read(path, backend.contract, model_id), backend, path)
        except InputError:
            raise
        except PermissionError as error:
            raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
        except Exception as error:  # a damaged zip can raise nearly anything
            raise InputError(
                f"{path} is not a saved state, or is truncated or altered ({error}); {_REMEDY}"
            ) from error

    @classmethod
    def _of(cls, arrays: Arrays, backend: Backend, path: Path) -> Snapshot:
        contract, config = backend.contract, backend.contract.config
        seen = check_range(f"the count of tokens in {path}", arrays["seen"].item(), 0, MAX_SEEN)
        shape = len(contract.memory_names), *contract.memory_shape(contract.remembered(seen))
        memory = Memory(seen, list(arrays["memory"].view(np.float32).reshape(shape)))
        upcoming = None
        if "log_probs" in arrays:
            log_probs = arrays["log_probs"].view(np.float32).reshape(config.vocab_size)
            upcoming = Distribution.of(log_probs, config.clusters)
        elif len(arrays.get("hidden", ())) and contract.output == "log_probs":
            if not backend.gives_hidden:
                raise InputError(f"{backend.name} can't continue {path}; use another backend")
            hidden = arrays["hidden"].view(np.float32).reshape(1, contract.hidden_width)
            upcoming = backend.pool.head.distribution(backend.pool.head.upload(hidden))
        raw, *flags = (
            json.loads(arrays["flags"].tobytes()) if "flags" in arrays else (None, seen > 0)
        )
        if not (isinstance(raw, bool | None) and all(isinstance(flag, bool) for flag in flags)):
            raise ValueError("its flags are malformed")
        text = bytes(arrays.get("held", b"")).decode(errors="surrogatepass")
        recent = check_ids(arrays["recent"], config.vocab_size).tolist()
        return cls(memory, upcoming, recent, HeldText(text, *flags), raw)


def _read(path: Path, contract: Contract, model_id: str) -> Arrays:
    entries, metadata = read_entries(path, _REMEDY)
    _check_header(metadata | {"version": int(metadata.get("version", 0))}, path, model_id)
    arrays = {name: entry.read() for name, entry in entries.items()}
    if str(_checksum(arrays)) != metadata["crc32"]:
        raise ValueError("its checksum differs")
    return arrays


def _read_format_1(path: Path, contract: Contract, model_id: str) -> Arrays:
    """It was a zip of a JSON header and raw floats."""
    with zipfile.ZipFile(path) as archive:
        most = 4 * max(contract.state_bytes, contract.config.vocab_size, 2**18)
        if sum(member.file_size for member in archive.infolist()) > 2 * most:
            raise ValueError("it is too large")
        header = json.loads(archive.read("state.json"))
        _check_header(header, path, model_id)
        (text, continues), last = header["held"], header["last_token"]
        arrays = {
            "seen": np.array([header["seen"]]),
            "recent": np.array(header.get("recent") or [last] * (last is not None), np.int64),
            "memory": _as_array(b"".join(map(archive.read, contract.memory_names))),
            "held": _as_array(text.encode(errors="surrogatepass")),
            "flags": _as_array(json.dumps([header["raw"], continues]).encode()),
        }
        if header["clusters"]:
            arrays["log_probs"] = _as_array(archive.read("log_probs"))
    return arrays


def _check_header(header: Mapping[str, Any], path: Path, model_id: str) -> None:
    check_format(header, FORMAT, FORMAT_VERSION, str(path))
    if header["model"] != model_id:
        raise InputError(
            f"{path} was saved by a different model (other weights, settings, memory form, output "
            "or precision); restore it with the bundle that saved it, and on eager only if eager saved it"
        )


def _starts_as_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _checksum(arrays: Arrays) -> int:
    crc = 0
    for array in arrays.values():
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, crc)
    return crc


def _as_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)

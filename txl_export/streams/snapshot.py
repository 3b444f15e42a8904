"""A stream's state as a file: a zip of one JSON header and raw little-endian floats."""

import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from txl_export.backends import Distribution
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import MAX_SEEN, Floats
from txl_export.errors import InputError
from txl_export.limits import check_range
from txl_export.storage.atomic import new_file
from txl_export.storage.jsonfile import check_format, parse_json
from txl_export.text.tokenizer import HeldText

FORMAT = "txl-export state"
FORMAT_VERSION = 1
_HEADER = "state.json"
_MAX_HEADER_BYTES = 2**20

RECENT = 256  # the ids that a stream keeps, for the repetition penalty


@dataclass(frozen=True)
class Snapshot:
    memory: Memory
    upcoming: Distribution | None
    recent: list[int]
    held: HeldText
    raw: bool | None

    def save(self, path: Path, contract: Contract, model_id: str) -> None:
        arrays = dict(zip(contract.memory_names, self.memory.tensors, strict=True))
        header = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "model": model_id,
            "seen": self.memory.seen,
        }
        header |= {"last_token": self.recent[-1] if self.recent else None, "recent": self.recent}
        header |= {"held": self.held, "raw": self.raw, "clusters": 0}
        if self.upcoming is not None:
            header["clusters"] = len(self.upcoming.clusters)
            arrays["log_probs"] = self.upcoming.log_probs()
            arrays["totals"] = np.array(list(self.upcoming.totals.values()), np.float32)
        with new_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr(_HEADER, json.dumps(header))
            for name, array in arrays.items():
                archive.writestr(name, array.astype("<f4").tobytes())

    @classmethod
    def load(cls, path: Path, contract: Contract, model_id: str) -> "Snapshot":
        try:
            with zipfile.ZipFile(path) as archive:
                return cls._read(archive, str(path), contract, model_id)
        except InputError:
            raise
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise InputError(f"can't read {path}: {error.strerror}; check the path") from error
        except Exception as error:  # a damaged zip can raise nearly anything
            raise InputError(
                f"{path} is not a saved state, or is truncated or altered ({error}); restore it from a copy"
            ) from error

    @classmethod
    def _read(
        cls, archive: zipfile.ZipFile, name: str, contract: Contract, model_id: str
    ) -> "Snapshot":
        def floats(member: str, *shape: int) -> Floats:
            if archive.getinfo(member).file_size != 4 * math.prod(shape):
                raise ValueError(f"{member} has the wrong size")
            return np.frombuffer(archive.read(member), "<f4").reshape(shape)

        if archive.getinfo(_HEADER).file_size > _MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
        header = parse_json(archive.read(_HEADER), name)
        check_format(header, FORMAT, FORMAT_VERSION, name)
        if header["model"] != model_id:
            raise InputError(
                f"{name} was saved by a different model (other weights, settings, memory form, output "
                "or precision); restore it with the bundle that saved it, and on eager only if eager saved it"
            )
        config = contract.config
        seen = check_range(f"the count of tokens in {name}", header["seen"], 0, MAX_SEEN)
        shape = contract.memory_shape(contract.remembered(seen))
        memory = Memory(seen, [floats(member, *shape) for member in contract.memory_names])
        upcoming = None
        if header["clusters"]:
            clusters = config.clusters if header["clusters"] > 1 else [range(config.vocab_size)]
            totals = floats("totals", len(clusters) - 1)
            upcoming = Distribution.of(floats("log_probs", config.vocab_size), clusters, totals)
        (text, continues), last_token, raw = header["held"], header["last_token"], header["raw"]
        if not (
            isinstance(text, str) and isinstance(continues, bool) and isinstance(raw, bool | None)
        ):
            raise ValueError("its header is malformed")
        # Release 1 kept only the last token, and can still read these files.
        recent = [*header.get("recent", [])[:-1], *([] if last_token is None else [last_token])]
        for token in recent:
            check_range(f"a last token in {name}", token, 0, config.vocab_size - 1)
        return cls(memory, upcoming, recent, HeldText(text, continues), raw)

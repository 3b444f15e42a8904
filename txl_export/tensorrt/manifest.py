"""An engine folder: engine.json, which says what was built from what and for what, and its files.

model.engine is the whole model, for any program. body.engine ends at the hidden states, and with
kernels.bin is what our own backend runs. A folder has either or both.
"""

from __future__ import annotations

import functools
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from txl_export.bundle.contract import BATCH, LENGTH, Contract, Precision, TensorSpec
from txl_export.bundle.folder import Bundle
from txl_export.bundle.integrity import check_file, describe_file
from txl_export.bundle.manifest import holds_only, read_sealed, write_sealed
from txl_export.errors import InputError

FORMAT = "txl-export engine"
FORMAT_VERSION = 2  # a folder that version 1 can describe is still written as that
MANIFEST, PLAN = "engine.json", "model.engine"
BODY, KERNELS, PLUGIN_LIBRARY = "body.engine", "kernels.bin", "libtxl_plugin.so"
TARGETS, NLL, HIDDEN, SLOTS = "targets", "nll", "hidden", "slots"
SEATS = "seats"  # the axis of a body's rings: the streams that its pool has room for

_REMEDY = "build the engine again"


def engine_io(contract: Contract) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The contract's tensors, and losses, so that scoring leaves the distributions on the device."""
    if contract.output != "log_probs":
        return contract.inputs, contract.outputs
    return (
        [*contract.inputs, TensorSpec(TARGETS, "int64", (BATCH, LENGTH))],
        [*contract.outputs, TensorSpec(NLL, "float32", (BATCH, LENGTH))],
    )


def step_inputs(contract: Contract, *, slots: bool) -> list[TensorSpec]:
    """All that the host sends for one step of a body."""
    sent = [spec for spec in contract.inputs if spec.name not in contract.memory_names]
    return sent + [TensorSpec(SLOTS, "int64", (BATCH, 1))] * slots


def hidden_output(contract: Contract) -> TensorSpec:
    return TensorSpec(HIDDEN, "float32", (BATCH, LENGTH, contract.hidden_width))


def sized(spec: TensorSpec, batch: int, length: int, seats: int) -> tuple[int, ...]:
    sizes = {BATCH: batch, LENGTH: length, SEATS: seats}
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the bundle's weights.bin


@dataclass(frozen=True)
class BodyManifest:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]  # the hidden states, then the new rings or the states for them
    ring_precision: Precision
    ring_segment_len: int  # the longest segment that its rings have room for
    max_streams: int
    tensors: dict[str, StoredTensor]  # the embedding's tables, which are inputs, and the head

    def ring_contract(self, contract: Contract) -> Contract:
        return replace(
            contract, precision=self.ring_precision, max_segment_len=self.ring_segment_len
        )


@dataclass(frozen=True)
class Shapes:
    """One optimisation profile. It takes any size from 1 up, and is tuned for the `opt` ones."""

    opt_batch: int
    max_batch: int
    opt_length: int
    max_length: int


@dataclass(frozen=True)
class EngineManifest:
    graph_id: str
    precision: str
    attention: str  # "native" or "plugin"
    plugin_layers: int
    needs_python: bool
    library: str  # the module's name
    library_version: str
    sm: int | None  # None: any GPU from Ampere on
    profiles: list[Shapes]
    inputs: list[TensorSpec]  # model.engine's; empty if the folder has only a body
    outputs: list[TensorSpec]
    verified: bool
    verification: str  # the GPU and the parity result, or "not verified" and why
    body: BodyManifest | None = None
    plugin_library: bool = False
    in_place: bool = True  # whether model.engine's plugin, if it has one, aliases its rings

    @property
    def file_names(self) -> list[str]:
        whole, body = [PLAN] * bool(self.inputs), [BODY, KERNELS] * (self.body is not None)
        return whole + body + [PLUGIN_LIBRARY] * self.plugin_library


_SINCE_2 = {"body": None, "plugin_library": False, "in_place": True}


class Engine:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is the folder, or a file in it."""
        given = Path(path)
        self.folder = given.parent if os.path.isfile(given) else given  # noqa: PTH113 (never raises)
        named = self.folder == given or given.name in (MANIFEST, PLAN, BODY)
        if not (named and os.path.isfile(self.folder / MANIFEST)):  # noqa: PTH113
            cause = f"has no {MANIFEST} of its own" if os.path.lexists(given) else "doesn't exist"
            raise InputError(
                f"{given} is not an engine: it {cause}; make one with: txl-export build BUNDLE -o DIR"
            )
        self.manifest, listed = _read(self.folder / MANIFEST)
        self.files = {name: check_file(self.folder, name, listed[name], _REMEDY) for name in listed}
        self.file = self.files.get(PLAN) or self.files[BODY]
        self.plugin_library = self.files.get(PLUGIN_LIBRARY)
        # Whether each of model.engine's new_mem_* has to be bound to its input's address.
        self.aliased = self.manifest.attention == "plugin" and self.manifest.in_place
        self.inputs, self.outputs = self.manifest.inputs, self.manifest.outputs
        self.attention, self.verified = self.manifest.attention, self.manifest.verified

    @classmethod
    def seal(cls, folder: Path, manifest: EngineManifest) -> Engine:
        """Write the manifest for the files that are in a folder."""
        fields = {k: v for k, v in asdict(manifest).items() if (k, v) not in _SINCE_2.items()}
        listed = {name: describe_file(folder / name) for name in manifest.file_names}
        version = FORMAT_VERSION if fields.keys() & _SINCE_2.keys() else 1
        write_sealed(folder / MANIFEST, FORMAT, version, {"engine": fields, "files": listed})
        return cls(folder)

    @staticmethod
    def is_engine(folder: Path) -> bool:
        return holds_only(folder, MANIFEST, FORMAT)

    @functools.cached_property
    def max_batch(self) -> int:
        return max(shapes.max_batch for shapes in self.manifest.profiles)

    def whole_file(self) -> Path:
        if PLAN not in self.files:
            raise InputError(f"{self.folder} has only a body engine; build it with --parts whole")
        return self.files[PLAN]

    def check_matches(self, bundle: Bundle) -> None:
        if self.manifest.graph_id != bundle.graph_id:
            raise InputError(
                f"the engine in {self.folder} was built from another bundle than {bundle.folder}; "
                f"give that bundle, or {_REMEDY}"
            )

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "engine",
            "path": str(self.folder),
            "file": str(self.file),
            "bytes": self.file.stat().st_size,
            "files": {name: path.stat().st_size for name, path in self.files.items()},
            "max_batch": self.max_batch,
            **asdict(self.manifest),
        }


def _read(path: Path) -> tuple[EngineManifest, dict[str, Any]]:
    document = read_sealed(path, FORMAT, FORMAT_VERSION)
    try:
        fields = document["engine"]
        fields["profiles"] = [Shapes(**shapes) for shapes in fields["profiles"]]
        if body := fields.get("body"):
            tensors = {
                k: StoredTensor(t["dtype"], tuple(t["shape"]), t["offset"])
                for k, t in body["tensors"].items()
            }
            fields["body"] = BodyManifest(**body | _specs(body) | {"tensors": tensors})
        manifest = EngineManifest(**fields | _specs(fields))
        listed = {
            name: {key: document["files"][name][key] for key in ("bytes", "sha256")}
            for name in (manifest.file_names if manifest.body else [PLAN, *manifest.file_names])
        }
        return manifest, listed
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is malformed ({error!r}); {_REMEDY}") from error


def _specs(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        side: [TensorSpec(s["name"], s["dtype"], tuple(s["shape"])) for s in fields[side]]
        for side in ("inputs", "outputs")
    }

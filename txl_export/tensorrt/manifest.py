"""An engine folder: engine.json, which says what was built from what and for what, and its files.

model.engine is the whole model, for any program. body.engine ends at the hidden states, and with
kernels.bin is what our own backend runs. A folder has either or both.
"""

from __future__ import annotations

import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from txl_export.backends.cuda.pool import TARGETS, hidden_output, step_inputs
from txl_export.backends.cuda.weights import padded, ring_contract
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.contract import BATCH, LENGTH, NEW, TensorSpec
from txl_export.bundle.integrity import check_file, describe_file
from txl_export.bundle.manifest import holds_only, read_sealed, write_sealed
from txl_export.bundle.weights import Weights
from txl_export.errors import InputError
from txl_export.storage import Location

FORMAT, FORMAT_VERSION = "txl-export engine", 3
MANIFEST, PLAN = "engine.json", "model.engine"
BODY, KERNELS, PLUGIN_LIBRARY = "body.engine", "kernels.bin", "libtxl_plugin.so"
NLL, STATES = "nll", "new_states"
STREAMS = "streams"  # the first axis of a plugin body's rings: all that its pool has room for
REBUILD = "build it again: txl-export build BUNDLE -o DIR --force"


def whole_io(contract: Contract) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Returns model.onnx's tensors and losses, with which scoring downloads no distribution."""
    if contract.output != "log_probs":
        return contract.inputs, contract.outputs
    return (
        [*contract.inputs, TensorSpec(TARGETS, "int64", (BATCH, LENGTH))],
        [*contract.outputs, TensorSpec(NLL, "float32", (BATCH, LENGTH))],
    )


def sized(spec: TensorSpec, batch: int, length: int, streams: int) -> tuple[int, ...]:
    sizes = {BATCH: batch, LENGTH: length, STREAMS: streams}
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)


class BodyLayout:
    """What a body engine takes and gives.

    With slots, the plugin reads and writes any stream's rings. Otherwise a batch's rings lie side
    by side, and the engine only reads them: it gives the new states, which the backend writes.
    """

    def __init__(self, contract: Contract, weights: Weights, attention: str) -> None:
        self.contract = own = ring_contract(contract)
        self.has_slots, dtype = attention == "plugin", own.memory_dtype
        self.capacity = own.capacity if self.has_slots else self.read_only_capacity(own)
        # The embedding's tables are inputs, so that the head can share them.
        self.tables = {k: w for k, w in weights.shared.items() if k.startswith("embed_table_")}
        tables = [
            TensorSpec(k, "int8" if w.scales else dtype, (w.shape[0], padded(w.shape[1])))
            for k, w in self.tables.items()
        ]
        shape: tuple[int | str, ...]
        shape = STREAMS if self.has_slots else BATCH, *own.memory_shape(self.capacity)
        rings = [TensorSpec(name, dtype, shape) for name in own.memory_names]
        self.step_inputs = step_inputs(own, slots=self.has_slots)
        self.inputs = [*self.step_inputs, *rings, *tables]
        if self.has_slots:
            written = [replace(ring, name=NEW + ring.name) for ring in rings]
        else:
            states = len(rings), BATCH, LENGTH, math.prod(own.memory_shape(1))
            written = [TensorSpec(STATES, dtype, states)]
        self.outputs = [hidden_output(own), *written]

    @staticmethod
    def read_only_capacity(contract: Contract) -> int:
        """TensorRT's attention may copy a ring to pad it, unless its size is a multiple of 8."""
        return contract.capacity + -contract.capacity % 8


@dataclass(frozen=True)
class Shapes:
    """One optimisation profile. It takes any batch from 1 up, and is tuned for the `opt` sizes."""

    opt_batch: int
    max_batch: int
    opt_length: int
    max_length: int
    min_length: int = 1


@dataclass(frozen=True)
class EngineManifest:
    graph_id: str
    precision: str
    attention: str  # "native" or "plugin"
    plugin_layers: int
    needs_python: bool
    library: str  # the module's name
    library_version: str
    sm: int | None  # None: any of TensorRT-RTX's GPUs from Ampere on
    profiles: list[Shapes]
    verified: bool
    verification: str  # the GPU and the parity result, or "not verified" and why
    inputs: list[TensorSpec] = field(default_factory=list)  # model.engine's, if the folder has it
    outputs: list[TensorSpec] = field(default_factory=list)
    body: bool = False
    max_streams: int | None = None  # in a body's pool, where the plugin limits them
    plugin_library: bool = False
    aliased: bool = False  # whether each of model.engine's new_mem_* needs its input's address

    @property
    def file_names(self) -> list[str]:
        whole, body = [PLAN] * bool(self.inputs), [BODY, KERNELS] * self.body
        return whole + body + [PLUGIN_LIBRARY] * self.plugin_library


class Engine:
    """An engine folder, whose files have been checked. `path` is the folder, or a file in it."""

    def __init__(self, path: Location) -> None:
        given = Path(path)
        self.folder = given.parent if os.path.isfile(given) else given  # noqa: PTH113 (never raises)
        named = self.folder == given or given.name in (MANIFEST, PLAN, BODY)
        if not (named and os.path.isfile(self.folder / MANIFEST)):  # noqa: PTH113
            cause = f"has no {MANIFEST} of its own" if os.path.lexists(given) else "doesn't exist"
            raise InputError(
                f"{given} is not an engine: it {cause}; make one with: txl-export build BUNDLE -o DIR"
            )
        self.manifest, listed = _read(self.folder / MANIFEST)
        self.files = {name: check_file(self.folder, name, listed[name], REBUILD) for name in listed}
        self.file = self.files.get(PLAN) or self.files[BODY]
        self.plugin_library = self.files.get(PLUGIN_LIBRARY)
        self.inputs, self.outputs = self.manifest.inputs, self.manifest.outputs
        self.attention, self.verified = self.manifest.attention, self.manifest.verified
        self.max_batch = self.manifest.profiles[0].max_batch

    @classmethod
    def seal(cls, folder: Path, manifest: EngineManifest) -> Engine:
        """Writes the manifest for the files that are in a folder."""
        listed = {name: describe_file(folder / name) for name in manifest.file_names}
        content = {"engine": asdict(manifest), "files": listed}
        write_sealed(folder / MANIFEST, FORMAT, FORMAT_VERSION, content)
        return cls(folder)

    @staticmethod
    def is_engine(folder: Path) -> bool:
        return holds_only(folder, MANIFEST, FORMAT)

    def whole_file(self) -> Path:
        if PLAN not in self.files:
            raise InputError(f"{self.folder} has only a body engine; build it with --parts whole")
        return self.files[PLAN]

    def check_matches(self, bundle: Bundle) -> None:
        if self.manifest.graph_id != bundle.graph_id:
            raise InputError(
                f"the engine in {self.folder} was built from another bundle than {bundle.folder}; "
                f"give that bundle, or {REBUILD}"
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
    if document["version"] < FORMAT_VERSION:
        raise InputError(f"the engine in {path.parent} is from an earlier release; {REBUILD}")
    try:
        fields = document["engine"]
        general, *others = (Shapes(**shapes) for shapes in fields["profiles"])
        for side in ("inputs", "outputs"):
            fields[side] = [
                TensorSpec(s["name"], s["dtype"], tuple(s["shape"])) for s in fields[side]
            ]
        manifest = EngineManifest(**fields | {"profiles": [general, *others]})
        listed = {
            name: {key: document["files"][name][key] for key in ("bytes", "sha256")}
            for name in (manifest.file_names if manifest.body else [PLAN, *manifest.file_names])
        }
        return manifest, listed
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is malformed ({error!r}); {REBUILD}") from error

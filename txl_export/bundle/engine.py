"""An engine folder: model.engine, and engine.json to say what it was built from and for."""

from __future__ import annotations

import functools
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from txl_export.bundle.contract import BATCH, LENGTH, Contract, TensorSpec
from txl_export.bundle.folder import Bundle
from txl_export.bundle.integrity import check_file, describe_file
from txl_export.bundle.manifest import holds_only, read_sealed, write_sealed
from txl_export.errors import InputError

FORMAT = "txl-export engine"
FORMAT_VERSION = 1
MANIFEST, PLAN = "engine.json", "model.engine"
TARGETS, NLL = "targets", "nll"

_REMEDY = "build the engine again"


def engine_io(contract: Contract) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The contract's tensors, and losses, so that scoring leaves the distributions on the device."""
    if contract.output != "log_probs":
        return contract.inputs, contract.outputs
    return (
        [*contract.inputs, TensorSpec(TARGETS, "int64", (BATCH, LENGTH))],
        [*contract.outputs, TensorSpec(NLL, "float32", (BATCH, LENGTH))],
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
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    verified: bool
    verification: str  # the GPU and the parity result, or "not verified" and why


class Engine:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is the folder, or either file in it."""
        given = Path(path)
        self.folder = given.parent if os.path.isfile(given) else given  # noqa: PTH113 (never raises)
        named = self.folder == given or given.name in (MANIFEST, PLAN)
        if not (named and os.path.isfile(self.folder / MANIFEST)):  # noqa: PTH113
            cause = f"has no {MANIFEST} of its own" if os.path.lexists(given) else "doesn't exist"
            raise InputError(
                f"{given} is not an engine: it {cause}; make one with: txl-export build BUNDLE -o DIR"
            )
        self.manifest, listed = _read(self.folder / MANIFEST)
        self.file = check_file(self.folder, PLAN, listed, _REMEDY)
        self.inputs, self.outputs = self.manifest.inputs, self.manifest.outputs
        self.attention, self.verified = self.manifest.attention, self.manifest.verified

    @classmethod
    def seal(cls, folder: Path, manifest: EngineManifest) -> Engine:
        """Write the manifest for the plan that is in a folder."""
        content = {"engine": asdict(manifest), "files": {PLAN: describe_file(folder / PLAN)}}
        write_sealed(folder / MANIFEST, FORMAT, FORMAT_VERSION, content)
        return cls(folder)

    @staticmethod
    def is_engine(folder: Path) -> bool:
        return holds_only(folder, MANIFEST, FORMAT)

    @functools.cached_property
    def max_batch(self) -> int:
        return max(shapes.max_batch for shapes in self.manifest.profiles)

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
            "max_batch": self.max_batch,
            **asdict(self.manifest),
        }


def _read(path: Path) -> tuple[EngineManifest, dict[str, Any]]:
    document = read_sealed(path, FORMAT, FORMAT_VERSION)
    try:
        fields = document["engine"]
        fields["profiles"] = [Shapes(**shapes) for shapes in fields["profiles"]]
        for side in ("inputs", "outputs"):
            fields[side] = [
                TensorSpec(s["name"], s["dtype"], tuple(s["shape"])) for s in fields[side]
            ]
        listed = {key: document["files"][PLAN][key] for key in ("bytes", "sha256")}
        return EngineManifest(**fields), listed
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is malformed ({error!r}); {_REMEDY}") from error

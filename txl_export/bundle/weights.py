"""A bundle's folded weights, by the names that `export.folding` gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from txl_export.bundle import files
from txl_export.bundle.contract import Contract
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.folder import Bundle
from txl_export.bundle.tensorfile import TensorEntry, read_entries
from txl_export.model.config import INT4_BLOCK
from txl_export.optional import require

SCALES = "_scales"


@dataclass(frozen=True)
class Weight:
    """A stored tensor. Matrices are [inputs, outputs], and vocabulary tables [ids, width].

    int8 has a scale for each output, or each id. int4 is stored as uint8 [blocks, 32 * outputs]:
    row by row, low nibble first, with the inputs padded to whole blocks. Its scales are
    [blocks, outputs].
    """

    data: TensorEntry
    shape: tuple[int, ...]  # before any padding and packing
    scales: TensorEntry | None = None

    @property
    def is_int4(self) -> bool:
        return self.data.dtype == "uint8"

    @property
    def dtype(self) -> str:
        """The type that it stands for."""
        return "float32" if self.scales else self.data.dtype


@dataclass(frozen=True)
class Weights:
    shared: dict[str, Weight]  # those outside the layers; tied ones are equal
    layers: list[dict[str, Weight]]

    @classmethod
    def of(cls, bundle: Bundle) -> Weights:
        path = bundle.path(files.WEIGHTS)
        if bundle.manifest.version < 3:
            return cls.named(bundle.contract, _listed_in_graph(bundle.path(files.MODEL), path))
        return cls.read(bundle.contract, path)

    @classmethod
    def read(cls, contract: Contract, path: Path) -> Weights:
        return cls.named(contract, read_entries(path, "export the bundle again")[0])

    @classmethod
    def named(cls, contract: Contract, entries: Mapping[str, TensorEntry]) -> Weights:
        config = contract.config
        inputs = {"output": config.d_attention, "contract": config.d_inner}
        scopes: dict[str, dict[str, Weight]] = {}
        for path, entry in entries.items():
            scope, slash, name = path.rpartition("/")
            if name.endswith(SCALES):
                continue
            scales, shape = entries.get(path + SCALES), entry.shape
            if scales and entry.dtype == "uint8":
                shape = inputs.get(name, config.d_model), scales.shape[1]
            scopes.setdefault(scope + slash, {})[name] = Weight(entry, shape, scales)
        shared = scopes.get("", {})
        shared |= {name: shared[first] for name, first in ties(contract).items()}
        return cls(shared, [scopes[files.layer_scope(i)] for i in range(config.n_layers)])


def ties(contract: Contract) -> dict[str, str]:
    """Returns the names that aren't stored, each with the name of the tensor that it shares."""
    config, clusters = contract.config, range(len(contract.config.clusters))
    owners: dict[str, tuple[str, int]] = {}
    for i in clusters if contract.input == "tokens" else ():
        owners[f"embed_table_{i}"] = "table", i
        if config.embed_projections[config.table_of(i)]:
            owners[f"embed_projection_{i}"] = "projection", config.table_of(i)
    for i in clusters if contract.output == "log_probs" else ():
        if config.tie_weights:
            owners[f"head_table_{i}"] = "table", i
        if config.output_projections[i] == "tied":
            owners[f"head_projection_{i}"] = "projection", config.table_of(i)
    firsts = {owner: name for name, owner in reversed(owners.items())}
    return {name: firsts[owner] for name, owner in owners.items() if firsts[owner] != name}


def _listed_in_graph(graph: Path, path: Path) -> dict[str, TensorEntry]:
    """Before format 3, weights.bin had no header, and only the graphs said what it holds."""
    ir = require("onnx_ir", "reading a bundle of an earlier release", "onnx onnx-ir")
    names, entries = {dtype.onnx: name for name, dtype in DTYPES.items()}, {}
    for value in ir.load(graph).graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            dtype, shape = names.get(tensor.dtype, "uint8"), tuple(tensor.shape)
            if tensor.dtype == ir.DataType.INT4:
                shape = shape[0] // INT4_BLOCK, shape[1] * INT4_BLOCK // 2
            entries[tensor.name] = TensorEntry(tensor.name, dtype, shape, path, tensor.offset)
    return entries

"""Writes a model's folded weights in the chosen precision, and the files that run them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from txl_export.bundle import Contract, files
from txl_export.bundle.contract import Target
from txl_export.bundle.dtypes import DTYPES
from txl_export.bundle.tensorfile import write_tensors
from txl_export.bundle.weights import SCALES, Weights, ties
from txl_export.errors import InputError
from txl_export.export import folding
from txl_export.export.fused import write_fused
from txl_export.model.reference import TransformerXL, quantization

_LAYER_MATRICES = ("project", "key", "value", "output", "expand", "contract")
_ALWAYS_FP32 = ("_norm_scale", "_norm_shift", "output_bias", "_gate_branch_bias")
_DENSE_ENDS = ("input_", "output_")  # fp32 too: they are small, and meet values of any size


def write_model(
    model: TransformerXL, contract: Contract, fingerprint: str, folder: Path, target: Target = "all"
) -> None:
    """The graphs and fused.bin hold the same rounded weights, so they compute the same function."""
    weights = write_weights(model, contract, folder / files.WEIGHTS)
    if target != "onnx" and contract.memory == "kv":
        write_fused(contract, weights, contract.state_id(fingerprint), folder / files.FUSED)
    if target == "cpu":
        (folder / files.WEIGHTS).unlink()
    else:
        from txl_export.export.graphs import write_graphs  # only this needs onnx

        write_graphs(contract, weights, folder)


def write_weights(model: TransformerXL, contract: Contract, path: Path) -> Weights:
    write_tensors(path, ((name, _array(x)) for name, x in stored_tensors(model, contract)), {})
    return Weights.read(contract, path)


def stored_tensors(model: TransformerXL, contract: Contract) -> Iterator[tuple[str, Tensor]]:
    """Yields each layer as it is folded, so that export never holds a second copy of the model."""
    for scope, tensors in _folded(model, contract):
        for name, tensor in tensors.items():
            parts = _rounded(contract, scope, name, tensor.detach())
            yield from zip((scope + name, scope + name + SCALES), parts, strict=False)


def _folded(model: TransformerXL, contract: Contract) -> Iterator[tuple[str, folding.Tensors]]:
    shared = folding.fold_embedding(model) if contract.input == "tokens" else {}
    if contract.output == "log_probs":
        shared |= folding.fold_head(model)
    for name in ties(contract):
        del shared[name]
    yield "", shared | folding.fold_ends(model)
    for index in range(contract.config.n_layers):
        yield files.layer_scope(index), folding.fold_layer(model, index, contract)


def _rounded(contract: Contract, scope: str, name: str, tensor: Tensor) -> tuple[Tensor, ...]:
    """Returns the tensor as it is stored, and then its scales if it has any."""
    is_table = "_table_" in name and len(tensor) >= quantization.SMALLEST_QUANTIZED_TABLE
    if contract.precision == "int4" and name in _LAYER_MATRICES:
        packed, scales = quantization.to_int4(tensor)
        return packed.view(len(scales), -1), scales
    if contract.precision in ("int8", "int4") and (is_table or name in _LAYER_MATRICES):
        # Tables stay at 8 bits: each row is all that the model knows about a word.
        return quantization.to_int8(tensor, inputs_axis=1 if is_table else 0)
    if name.endswith(_ALWAYS_FP32) or name.startswith(_DENSE_ENDS):
        return (tensor,)
    narrowed = tensor.to(getattr(torch, contract.memory_dtype))
    if contract.precision == "fp16" and not narrowed.isfinite().all():
        raise InputError(
            f"{scope}{name} has values beyond fp16's range; use --precision bf16 or fp32"
        )
    return (narrowed,)


def _array(tensor: Tensor) -> NDArray[Any]:
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)

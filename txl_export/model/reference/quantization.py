"""Symmetric round-to-nearest weights, with no calibration data."""

import torch
from torch import Tensor
from torch.nn import functional as F

from txl_export.model.config import INT4_BLOCK

# x86 without VNNI adds two uint8 x int8 products in 16 bits: 2 * 255 * 64 is the most that fits.
INT8_LIMIT = 64
SMALLEST_QUANTIZED_TABLE = 1024  # rows; a smaller one costs accuracy and saves nothing
_INT4_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)
_TINY = 1e-12


def to_int8(matrix: Tensor, inputs_axis: int) -> tuple[Tensor, Tensor]:
    """Integers of the matrix's shape, and a scale for each output."""
    scales = matrix.abs().amax(inputs_axis, keepdim=True).clamp(min=_TINY) / INT8_LIMIT
    return (matrix / scales).round_().to(torch.int8), scales.flatten()


def to_int4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Packed integers for [inputs padded to whole blocks, outputs], and scales [blocks, outputs]."""
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % INT4_BLOCK))
    blocks = padded.contiguous().unflatten(0, (-1, INT4_BLOCK))
    peak = blocks.abs().amax(1, keepdim=True).clamp(min=_TINY)

    def rounded(scales: Tensor) -> Tensor:
        return (blocks / scales).round_().clamp_(-8, 7)

    # With 16 levels, clipping a block's largest weight often serves the other 63 better.
    candidates = torch.stack([peak * clip / 7 for clip in _INT4_CLIPS])
    errors = torch.stack(
        [(rounded(s) * s - blocks).square_().sum(1, keepdim=True) for s in candidates]
    )
    scales = candidates.gather(0, errors.argmin(0, keepdim=True))[0]
    nibbles = rounded(scales).to(torch.int8).view(torch.uint8).flatten() & 0xF
    return nibbles[0::2] | nibbles[1::2] << 4, scales[:, 0]

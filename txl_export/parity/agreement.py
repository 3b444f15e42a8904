"""The verdict on the user's own outputs, or what was assumed without them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from txl_export.backends import Backend
from txl_export.bundle import Contract
from txl_export.bundle.memory import Floats
from txl_export.model import ModelConfig
from txl_export.parity.against import OWN_TOLERANCE, OwnOutputs
from txl_export.parity.report import Agreement, as_flags

if TYPE_CHECKING:
    from txl_export.checkpoints import Checkpoint


def judge_reference(
    checkpoint: Checkpoint, contract: Contract, own: OwnOutputs, *, search: bool = True
) -> Agreement:
    """In fp32, whatever the bundle's precision, so that rounding can't hide a wrong setting."""
    from txl_export.parity.live import as_backend
    from txl_export.parity.search import search_settings

    config = checkpoint.config
    contract = replace(
        contract, config=config, max_segment_len=max(config.segment_len, own.segment_len)
    )
    got = own.run(as_backend(checkpoint.model(), contract))
    errors, tolerance = own.errors(got), (own.tolerance or OWN_TOLERANCE) * own.scale
    agreement = Agreement(
        own.name, own.kind, "the reference", "largest", float(errors.max()), tolerance,
        int(own.known.any(-1).sum()), _gap(config, own),
    )  # fmt: skip
    if agreement.passed or not search:
        return agreement
    if slip := _slip_in_recording(own, got, tolerance):
        return replace(agreement, remedy=slip)
    row = int(errors.max(axis=(1, 2)).argmax())
    if found := search_settings(checkpoint, contract, own, tolerance, row):
        remedy = f"they match if you export with {', or with '.join(map(as_flags, found))}"
    else:
        position = int((errors[row].max(axis=-1) > tolerance).argmax())
        remedy = (
            f"no setting that was tried matches, and row {row} first misses at position {position}; "
            "check that both have the same weights and segment length, and that your code ran in "
            "eval mode and in float32"
        )
    return replace(agreement, remedy=remedy, settings=found)


def judge_backend(backend: Backend, own: OwnOutputs, tolerance: float, *, alone: bool) -> Agreement:
    """By parity's own measure and tolerance. `alone`: the reference couldn't be judged first."""
    backend.contract.check_segment_len(own.segment_len)
    errors = own.errors(own.run(backend))[own.known]
    exact = own.tolerance or OWN_TOLERANCE
    gap = _gap(backend.contract.config, own)
    if alone and tolerance > exact:
        gap = "rounding this coarse can hide a wrong setting, so check again with --checkpoint"
    remedy = (
        "to search for the setting, run this with torch and --checkpoint"
        if alone
        else "the reference matches, so try another backend or a higher precision"
    )
    spread = max(own.scale, float(own.values[own.known].std()))
    return Agreement(
        own.name, own.kind, backend.name, "RMS", math.sqrt(np.square(errors, dtype=np.float64).mean()),
        max(tolerance, exact) * spread, int(own.known.any(-1).sum()), gap, remedy,
    )  # fmt: skip


def assumptions(config: ModelConfig) -> str:
    """The settings that no weight shows, but for the lengths."""
    names = ["activation", "pre_norm", "norm_eps", "zero_start"]
    names += ["scale_embeddings"] * bool(config.vocab_size)
    names += ["inclusive_window"] * config.same_length
    names += ["reversed_clusters"] * (len(config.cutoffs) > 1)
    names += [name for name in ("attention_relu", "feed_forward_relu") if getattr(config, name)]
    return as_flags({name: getattr(config, name) for name in names}).replace("--set ", "")


UNCHECKED = (
    "that your own code uses these settings and lengths, since parity's reference shares them; "
    "--against FILE.npz checks that"
)


def _gap(config: ModelConfig, own: OwnOutputs) -> str | None:
    needed = config.mem_len + 2 * own.segment_len
    if config.mem_len and own.length - own.segment_len <= config.mem_len:
        return (
            f"rows this short don't check the whole memory, so record {needed + 1:,} tokens or more"
        )
    return None


def _slip_in_recording(own: OwnOutputs, got: Floats, tolerance: float) -> str | None:
    if own.targets is None:
        return None
    theirs = own.values
    slips = {
        "its nll holds log-probabilities; negate them": (got, -theirs),
        "its nll is in bits; multiply it by ln 2": (got, theirs * math.log(2)),
        "it has the same losses in another order; give the adaptive softmax keep_order=True, and "
        "store them row by row": (np.sort(got, axis=None), np.sort(theirs, axis=None)),
    }
    return next((s for s, (a, b) in slips.items() if np.abs(a - b).max() <= tolerance), None)

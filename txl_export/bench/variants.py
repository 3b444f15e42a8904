"""The other models that a benchmark needs: the bundle in another form, and the eager baseline."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from txl_export.backends import Backend
from txl_export.backends.source import load_source
from txl_export.bench.plan import Location
from txl_export.bundle import Bundle
from txl_export.bundle.contract import Precision
from txl_export.errors import InputError
from txl_export.progress import StageProgress


@contextmanager
def variant_of(
    bundle: Bundle,
    precision: Precision,
    mem_len: int,
    checkpoint: Location | None,
    progress: StageProgress,
) -> Iterator[Bundle]:
    contract = bundle.contract
    if (precision, mem_len) == (contract.precision, contract.config.mem_len):
        yield bundle
        return
    source = dataclasses.replace(load_source(bundle, checkpoint), tokenizer=bundle.tokenizer)
    from txl_export.workflows.export import export_bundle

    with tempfile.TemporaryDirectory(prefix="txl-bench-") as folder:
        yield export_bundle(
            source, folder, mem_len=mem_len, precision=precision, max_segment_len=contract.max_segment_len,
            memory=contract.memory, input_kind=contract.input, output_kind=contract.output, progress=progress,
            tolerance=bundle.manifest.tolerance if precision == contract.precision else None,
        ).bundle  # fmt: skip


def eager_rival(
    bundle: Bundle, rival: Backend, threads: int, checkpoint: Location | None, notes: list[str]
) -> Backend:
    """Eager PyTorch on the rival's kind of device: fp32 on a CPU, and the rival's float type on a GPU."""
    import torch

    from txl_export.backends.eager import EagerBackend
    from txl_export.checkpoints import random_checkpoint

    try:
        source = load_source(bundle, checkpoint)
    except InputError:
        if checkpoint:
            raise
        source = random_checkpoint(bundle.contract.config)
        notes.append(
            "The checkpoint isn't here, so eager ran on random weights of the same shapes."
        )
    if not rival.on_gpu:
        return EagerBackend(source.model(), bundle.contract, threads)
    return EagerBackend(
        source.model(),
        bundle.contract,
        threads,
        "cuda",
        getattr(torch, bundle.contract.memory_dtype),
    )

"""Bundles of tiny models, written once for the whole run."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from tests.tiny import tiny_checkpoint
from txl_export.workflows.export import export_bundle

_ROOT = tempfile.TemporaryDirectory(prefix="txl-tests-")


def scratch_folder():
    return Path(tempfile.mkdtemp(dir=_ROOT.name))


@functools.cache
def tiny_bundle(
    memory="kv",
    precision="fp32",
    max_segment_len=8,
    input_kind="tokens",
    output_kind="log_probs",
    **config,
):
    """A read-only bundle and its checkpoint."""
    checkpoint = tiny_checkpoint(**config)
    kinds = {"input_kind": input_kind, "output_kind": output_kind}
    result = export_bundle(
        checkpoint,
        scratch_folder(),
        max_segment_len=max_segment_len,
        memory=memory,
        precision=precision,
        **kinds,
    )
    return result.bundle, checkpoint


@functools.cache
def demo_bundle(precision="fp32"):
    return export_bundle("demo", scratch_folder(), precision=precision).bundle


class Rows:
    """A batch of streams that steps a backend's pool directly. `start` is a count, or memories."""

    def __init__(self, backend, start=1):
        self.pool = backend.pool
        self.slots = [
            self.pool.take(m) for m in ([None] * start if isinstance(start, int) else start)
        ]

    def step(self, ids, targets=None):
        ids, targets = np.array(ids), None if targets is None else np.array(targets)
        return self.pool.step(self.slots, ids, np.full(len(ids), ids.shape[1]), targets)

    def memory(self, row):
        return self.pool.memory(self.slots[row])

"""Bundles of tiny models, written once for the whole run."""

import functools
import tempfile
from pathlib import Path

from tests.tiny import tiny_checkpoint
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.manifest import Source
from txl_export.export.graphs import write_graphs

_ROOT = tempfile.TemporaryDirectory(prefix="txl-tests-")


@functools.cache
def tiny_bundle(memory="kv", precision="fp32", max_segment_len=8, **config):
    """A read-only bundle and its checkpoint. Each new shape or precision costs a trace of 3 s."""
    checkpoint = tiny_checkpoint(**config)
    contract = Contract(checkpoint.config, max_segment_len, memory, precision)
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    write_graphs(checkpoint.model(), contract, folder)
    source = Source("txl-export", "tiny", checkpoint.fingerprint(), "evaluation")
    return Bundle.seal(folder, contract, source), checkpoint

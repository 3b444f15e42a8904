"""Bundles of tiny models, written once for the whole run."""

import functools
import tempfile
from pathlib import Path

from tests.tiny import tiny_checkpoint
from txl_export.export import export_bundle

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

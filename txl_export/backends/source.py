"""Finds the checkpoint that a bundle was exported from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from txl_export.bundle import Bundle
from txl_export.errors import InputError
from txl_export.model import weight_table
from txl_export.optional import require
from txl_export.storage import Location

if TYPE_CHECKING:
    from txl_export.checkpoints import Checkpoint


def load_source(bundle: Bundle, location: Location | None = None) -> Checkpoint:
    """The bundle's checkpoint, at its lengths: from `location`, or from where export found it."""
    require("torch", "the eager reference")
    from txl_export.checkpoints import load_checkpoint

    source = bundle.manifest.source
    options = source.options
    try:
        checkpoint = load_checkpoint(
            location or source.location,
            config=options.get("config") or None,
            overrides=options.get("overrides"),
            name_map=options.get("name_map"),
            with_tokenizer=False,
        )
    except InputError as error:
        if location:
            raise
        raise InputError(
            f"the bundle's checkpoint can't be loaded from {source.location}; give it with --checkpoint"
        ) from error
    if checkpoint.fingerprint() != source.fingerprint:
        raise InputError(
            f"{checkpoint.source} doesn't hold the weights that this bundle was exported from; "
            "give the right one with --checkpoint"
        )
    return at_lengths_of(bundle, checkpoint)


def at_lengths_of(bundle: Bundle, checkpoint: Checkpoint) -> Checkpoint:
    """The lengths come from the bundle, but conventions from the checkpoint, so that both are checked."""
    config = bundle.contract.config
    if weight_table(checkpoint.config) != weight_table(config):
        raise InputError(
            f"{checkpoint.source} has other weights than this bundle's model; give the checkpoint "
            "that it was exported from"
        )
    lengths = config.segment_len, config.mem_len, config.clamp_len, config.same_length
    return checkpoint.with_config(checkpoint.config.with_lengths(*lengths))

"""Holds the reference to the user's own code, before export writes anything."""

from dataclasses import replace

from torch import nn

from txl_export.bundle import Contract
from txl_export.checkpoints import Checkpoint
from txl_export.errors import CheckError
from txl_export.model import ModelConfig
from txl_export.parity.against import OwnOutputs
from txl_export.parity.agreement import Agreement, judge_reference
from txl_export.parity.modules import record_module


def check_outputs(
    checkpoint: Checkpoint, contract: Contract, own: OwnOutputs, preferred: ModelConfig
) -> tuple[Agreement, ModelConfig]:
    """Returns the agreement at the preferred lengths or else at the checkpoint's, and which it is."""
    if preferred != checkpoint.config:
        agreement = judge_reference(checkpoint.with_config(preferred), contract, own, search=False)
        if agreement.passed:
            return agreement, preferred
    agreement = judge_reference(checkpoint, contract, own)
    if not agreement.passed:
        is_live = agreement.settings and own.name.endswith(" module")
        python = f" (in Python, add {agreement.settings[0]} to overrides)" if is_live else ""
        raise CheckError(f"nothing was written, because {agreement.summary}{python}")
    return agreement, checkpoint.config


def check_module(
    module: nn.Module, checkpoint: Checkpoint, exported: ModelConfig, tolerance: float | None
) -> Agreement | str:
    """Returns the agreement, or a note on why the module couldn't be called.

    A module runs at its own lengths, which need not be those that are exported.
    """
    itself = checkpoint.with_config(exported) if checkpoint.lengths == "unknown" else checkpoint
    contract = Contract.default(itself.config)
    if not checkpoint.has_head:
        contract = replace(contract, output="hidden")
    try:
        own = record_module(module, contract, checkpoint.task.get("pooling", "last"))
    except Exception as error:  # it is the user's code, which may raise anything
        return (
            f"The module was not checked against its own outputs: calling it gave {error!r:.200}."
        )
    return check_outputs(itself, contract, replace(own, tolerance=tolerance), exported)[0]

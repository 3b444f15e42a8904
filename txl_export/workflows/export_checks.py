"""What export checks before it writes: the reference against the user's code, then each backend."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from torch import nn

from txl_export.bundle import Bundle, Contract
from txl_export.checkpoints import Checkpoint
from txl_export.errors import CheckError
from txl_export.model import ModelConfig
from txl_export.parity import ParityReport, check_parity
from txl_export.parity.against import OwnOutputs
from txl_export.parity.agreement import Agreement, judge_reference
from txl_export.parity.coverage import cpu_backends
from txl_export.parity.modules import record_module
from txl_export.parity.scenario import TURNOVERS, Scenario
from txl_export.progress import StageProgress
from txl_export.streams.registry import open_backend

_FULL_CHECK_FLOPS = 3e12  # about half a minute of the reference on a small CPU
_FULL_CHECK_SCORES = 3e8  # likewise for attention, which dominates in a narrow model


def check_file(checkpoint: Checkpoint, contract: Contract, own: OwnOutputs) -> Agreement:
    agreement = judge_reference(checkpoint.with_config(contract.config), contract, own)
    if not agreement.passed:
        raise CheckError(f"nothing was written, because {agreement.summary}")
    return agreement


def check_module(
    module: nn.Module, checkpoint: Checkpoint, exported: ModelConfig, tolerance: float | None,
) -> Agreement | str:  # fmt: skip
    """The agreement, or a note on why the module couldn't be called.

    A module runs at its own lengths, which need not be those that are exported.
    """
    as_exported = checkpoint.with_config(exported)
    itself = as_exported if checkpoint.lengths == "unknown" else checkpoint
    contract = Contract.default(itself.config)
    if not checkpoint.has_head:
        contract = replace(contract, output="hidden")
    try:
        own = record_module(module, contract, checkpoint.task.get("pooling", "last"))
    except Exception as error:  # it is the user's code, which may raise anything
        return (
            f"The module was not checked against its own outputs: calling it failed with "
            f"{error!r:.200}. Record them yourself, and give against=."
        )
    own = replace(own, tolerance=tolerance)
    if itself.config != exported:
        agreement = judge_reference(as_exported, contract, own, search=False)
        if agreement.passed:
            return agreement
    agreement = judge_reference(itself, contract, own)
    if not agreement.passed:
        python = (
            f" (in Python, add {agreement.settings[0]} to overrides)" if agreement.settings else ""
        )
        raise CheckError(f"nothing was written, because {agreement.summary}{python}")
    return agreement


def recorded_scenario(contract: Contract) -> Scenario:
    """Each step costs in proportion to the memory, so a large model or a long memory gets one turn."""
    config = contract.config
    states = config.n_layers * contract.capacity * TURNOVERS * config.mem_len
    flops = 6 * states * config.d_model * config.d_attention / contract.max_segment_len
    if flops <= _FULL_CHECK_FLOPS and states * config.n_heads <= _FULL_CHECK_SCORES:
        return Scenario.make(contract)
    return Scenario.make(contract, turnovers=1, ragged_segments=4)


def check_backends(bundle: Bundle, progress: StageProgress) -> list[ParityReport]:
    reports = []
    for name, entry in cpu_backends(bundle).items():
        report = check_parity(
            bundle, open_backend(bundle, name), reference="recorded",
            progress=functools.partial(progress, f"Checking {entry}"),
        )  # fmt: skip
        if not report.passed:
            raise CheckError(f"{entry} {report.summary}, so nothing was written; {_remedy(report)}")
        reports.append(report)
    return reports


def _remedy(report: ParityReport) -> str:
    assert report.failure is not None
    if not math.isfinite(report.failure.error):
        if report.precision == "fp16":
            return "its values overflow fp16, so use --precision bf16 or fp32"
        return "check the checkpoint for weights that are far too large"
    accept = "accept the error with a higher --tolerance"
    return accept if report.precision == "fp32" else f"choose a higher --precision, or {accept}"

"""From a checkpoint to a checked bundle."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from safetensors.torch import save
from torch import nn

from txl_export import limits
from txl_export.backends.cpu.backend import why_unavailable
from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle import contract as graph
from txl_export.bundle.manifest import Source
from txl_export.checkpoints import Checkpoint, load_checkpoint
from txl_export.checkpoints.contents import unwrapped
from txl_export.checkpoints.presets import evaluation_lengths
from txl_export.errors import CheckError, InputError, UnavailableError
from txl_export.export.weights import write_model
from txl_export.parity import ParityReport, check_parity
from txl_export.parity.agreement import Agreement, assumptions
from txl_export.parity.check import check_tolerance, read_own
from txl_export.parity.live import record
from txl_export.parity.scenario import TURNOVERS, Scenario
from txl_export.progress import StageProgress, no_stages
from txl_export.storage import Location
from txl_export.storage.atomic import new_folder
from txl_export.storage.jsonfile import write_json
from txl_export.tasks.task import HEAD_FILE
from txl_export.workflows.export_checks import check_module, check_outputs

# What the result says once for all of its reports, or leaves to `parity`.
_NOT_IN_REPORTS = ("segments", "against", "assumed", "notes", "others")
_FULL_CHECK_FLOPS = 3e12  # about half a minute of the reference on a small CPU
_FULL_CHECK_SCORES = 3e8  # likewise for attention, which dominates in a narrow model
_FLAGS = {
    "mem_len": "--mem-len N",
    "pre_norm": "--set pre_norm=true|false",
    "activation": "--set activation=relu|gelu|gelu_tanh",
}


@dataclass(frozen=True)
class ExportResult:
    """The bundle, the checks that it passed, and notes on how the checkpoint was read."""

    bundle: Bundle
    parity: list[ParityReport]  # one for each form of the bundle that this machine runs
    notes: list[str]
    against: Agreement | None = None  # the reference, beside the user's file or module

    @property
    def assumed(self) -> str | None:
        """The settings that nothing checked against the user's own code."""
        return None if self.against else assumptions(self.bundle.contract.config)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `export --json` prints."""
        reports = [
            {k: v for k, v in report.to_dict().items() if k not in _NOT_IN_REPORTS}
            for report in self.parity
        ]
        return self.bundle.describe() | {
            "parity": reports,
            "notes": self.notes,
            "against": [self.against.to_dict()] if self.against else [],
            "assumed": self.assumed,
        }


def export_bundle(
    checkpoint: Checkpoint | nn.Module | Location,
    output: Location,
    *,
    mem_len: int | None = None,
    clamp_len: int | None = None,
    same_length: bool | None = None,
    segment_len: int | None = None,
    max_segment_len: int | None = None,
    max_length: int | None = None,
    memory: graph.MemoryForm = "kv",
    precision: graph.Precision = "fp32",
    target: graph.Target = "all",
    input_kind: graph.InputKind = "tokens",
    output_kind: graph.OutputKind | None = None,
    vocab: Location | None = None,
    corpus: str | None = None,
    config: Location | None = None,
    overrides: Mapping[str, object] | None = None,
    name_map: Location | Mapping[str, Any] | None = None,
    with_tokenizer: bool = True,
    against: Location | None = None,
    tolerance: float | None = None,
    force: bool = False,
    progress: StageProgress = no_stages,
) -> ExportResult:
    """Writes a bundle, and puts it at `output` only once it has passed parity.

    Lengths that aren't given are those of the model's own evaluation. The model also has to give
    what the .npz file `against` holds. Without one, a live module is called, and the model has to
    give what that does. The other arguments are the flags of `txl-export export`.
    """
    limits.check_choice("the target", target, get_args(graph.Target))
    if target == "cpu" and memory != "kv":
        raise InputError(
            "the fused backend keeps keys and values; drop --memory, or use --for onnx"
        )
    if tolerance is not None:
        check_tolerance(tolerance)
    if max_length is not None:
        limits.check_range("max_length", max_length, 1, limits.MAX_SEGMENT_LEN)
    reading: dict[str, Any] = {"vocab": vocab or None, "corpus": corpus, "config": config or None}
    reading |= {"overrides": overrides, "name_map": name_map}
    if isinstance(checkpoint, Checkpoint) and any(reading.values()):
        raise InputError(
            f"this checkpoint is loaded already; give {', '.join(reading)} to load_checkpoint"
        )
    lengths: dict[str, Any] = {"segment_len": segment_len, "mem_len": mem_len}
    lengths |= {"clamp_len": clamp_len, "same_length": same_length}
    lengths = {name: value for name, value in lengths.items() if value is not None}
    module = checkpoint if isinstance(checkpoint, nn.Module) else None

    with new_folder(Path(output), force=force, is_ours=Bundle.is_bundle) as draft:
        progress("Reading the checkpoint", 0, 1)
        if isinstance(checkpoint, Checkpoint):
            checkpoint.check()
            checkpoint = checkpoint if with_tokenizer else replace(checkpoint, tokenizer=None)
        else:
            reading |= {"with_tokenizer": with_tokenizer, "check": lambda c: replace(c, **lengths)}
            checkpoint = load_checkpoint(checkpoint, **reading)
        task = checkpoint.task | ({"max_length": max_length} if max_length else {})
        defaults = evaluation_lengths(checkpoint, lengths)
        if checkpoint.lengths == "unknown" and "mem_len" not in defaults | lengths:
            raise _unrecorded(["mem_len", *checkpoint.guessed])
        exported = replace(checkpoint.config, **defaults | lengths)
        if segment_len is None and 0 < (max_segment_len or 0) < exported.segment_len:
            exported = exported.with_lengths(segment_len=max_segment_len)
        longest = Contract.default(exported).max_segment_len
        if not exported.same_length:  # so a document has to fit in one segment
            longest = max(longest, min(task.get("max_length", 0), limits.MAX_SEGMENT_LEN))
        longest = longest if max_segment_len is None else max_segment_len
        ends = _ends(checkpoint, input_kind, output_kind)
        contract = Contract(exported, longest, memory, precision, *ends)

        progress("Comparing with your code", 0, 1)
        agreement, notes = None, list(checkpoint.notes)
        if against is not None:
            own = read_own(against, contract, tolerance)
            # The user's code may have run at the lengths of training, and those are then meant.
            known = exported if checkpoint.lengths == "unknown" else checkpoint.config
            checkpoint = replace(checkpoint, config=replace(known, **lengths))
            agreement, matched = check_outputs(checkpoint, contract, own, exported)
            defaults = defaults if matched == exported else {}
            contract = replace(contract, config=matched.with_lengths(exported.segment_len))
            if max_segment_len is None:  # so that parity can take the same file
                contract = replace(contract, max_segment_len=max(longest, own.segment_len))
        elif module is not None:
            exactness = tolerance if precision == "fp32" else None
            found = check_module(unwrapped(module), checkpoint, exported, exactness)
            if isinstance(found, Agreement):
                agreement = found
            else:
                notes.append(found)
        if checkpoint.guessed and not agreement:
            raise _unrecorded(checkpoint.guessed)

        notes += _notes(checkpoint, contract, with_tokenizer, target)
        origin: str = "evaluation" if defaults else checkpoint.lengths
        origin = "given" if "mem_len" in lengths else origin
        facts = checkpoint.family, checkpoint.source, checkpoint.fingerprint(), origin
        source = Source(*facts, checkpoint.random_weights, checkpoint.options)
        _write(checkpoint, contract, source, target, draft, progress)
        del checkpoint  # so that the reference and the runtime are never in memory together
        sealed = Bundle.seal(draft, contract, source, tolerance, task)
        if files.FUSED in sealed.manifest.files and (cause := why_unavailable(sealed)):
            if target == "cpu":
                raise UnavailableError(f"nothing here can check a bundle --for cpu: {cause}")
            notes.append(f"{files.FUSED} was written but not run: {cause}")
        reports = _check_backends(sealed, progress)
    return ExportResult(Bundle(output), reports, notes, agreement)


def _unrecorded(names: Sequence[str]) -> InputError:
    flags = " and ".join(_FLAGS.get(name, f"--set {name}=VALUE") for name in names)
    check = ", or have its settings checked --against your own outputs" * (names[-1] != "mem_len")
    return InputError(f"this checkpoint doesn't record {' or '.join(names)}; give {flags}{check}")


def _ends(
    checkpoint: Checkpoint, input_kind: graph.InputKind, output_kind: graph.OutputKind | None
) -> tuple[graph.InputKind, graph.OutputKind, tuple[str, ...]]:
    """Returns what the graph takes and gives, and which of a tokenizer's outputs it takes."""
    has_head = checkpoint.has_head and checkpoint.config.predicts_tokens
    if output_kind == "log_probs" and not has_head:
        raise InputError("this checkpoint has no language-model head; give --output-kind hidden")
    config, names = checkpoint.config, tuple[str, ...]()
    input_kind = input_kind if config.vocab_size else "embeddings"
    if checkpoint.family == "xlnet" and input_kind == "tokens":
        typed = config.token_types and checkpoint.task.get("token_types", True)
        names = (graph.INPUT_IDS, graph.ATTENTION_MASK, graph.TOKEN_TYPE_IDS)[: 2 + typed]
    return input_kind, output_kind or ("log_probs" if has_head else "hidden"), names


def _notes(
    checkpoint: Checkpoint, contract: Contract, with_tokenizer: bool, target: str
) -> list[str]:
    notes, has_graph = [], target != "cpu"
    on_host = checkpoint.host_weights or checkpoint.task.get("steps")
    if not (checkpoint.has_head or contract.config.output_widths or on_host):
        notes.append("With no language-model head, the bundle gives hidden states.")
    if on_host and has_graph:
        notes.append("model.onnx ends at the hidden states; run, serve and Predictor add the head.")
    if checkpoint.random_weights:
        notes.append("The weights are random: timings are real, and predictions mean nothing.")
    if with_tokenizer and checkpoint.tokenizer is None and contract.input == "tokens":
        notes.append("No vocabulary was found, so the bundle takes ids only; --vocab adds one.")
    if contract.precision == "bf16" and has_graph:
        notes.append(
            "model.onnx itself was not run: bf16 products need a GPU. The same graph was checked "
            "with bf16 values and fp32 arithmetic."
        )
    return notes


def _write(
    checkpoint: Checkpoint,
    contract: Contract,
    source: Source,
    target: graph.Target,
    folder: Path,
    progress: StageProgress,
) -> None:
    config = contract.config
    scores = 4 * config.n_heads * contract.max_segment_len * contract.capacity
    copies = 2 if contract.precision in ("int8", "int4") else 1  # the second has rounded weights
    # Parity runs two rows, and holds a few copies of their state and of one layer's scores.
    needed = 4 * copies * config.n_parameters + 8 * (contract.state_bytes + scores)
    limits.check_fits("exporting at these lengths", needed, "lower --mem-len or --max-segment-len")
    model = checkpoint.with_config(config).model()
    progress("Writing the model", 0, 1)
    write_model(model, contract, source.fingerprint, folder, target)
    if checkpoint.tokenizer is not None:
        write_json(folder / files.VOCABULARY, checkpoint.tokenizer.to_dict())
    if checkpoint.host_weights:
        (folder / HEAD_FILE).write_bytes(save(checkpoint.host_weights))
    running = partial(progress, "Running the reference")
    record(model, contract, recorded_scenario(contract), running).save(folder / files.RECORDING)


def recorded_scenario(contract: Contract) -> Scenario:
    """Each step costs in proportion to the memory, so a large model or a long memory fills it once."""
    config = contract.config
    states = config.n_layers * contract.capacity * TURNOVERS * config.mem_len
    flops = 6 * states * config.d_model * config.d_attention / contract.max_segment_len
    if flops <= _FULL_CHECK_FLOPS and states * config.n_heads <= _FULL_CHECK_SCORES:
        return Scenario.make(contract)
    return Scenario.make(contract, turnovers=1, ragged_segments=4)


def _check_backends(bundle: Bundle, progress: StageProgress) -> list[ParityReport]:
    report = check_parity(bundle, reference="recorded", progress=partial(progress, "Checking"))
    if report.failure is None:
        return [replace(report, others=[]), *report.others]
    remedy = "choose a higher --precision, or " * (report.precision != "fp32")
    remedy += "accept the error with a higher --tolerance"
    if not math.isfinite(report.failure.error):
        remedy = "check the checkpoint for weights that are far too large"
        if report.precision == "fp16":
            remedy = "its values overflow fp16, so use --precision bf16 or fp32"
    raise CheckError(f"{report.files[0]} {report.summary}, so nothing was written; {remedy}")

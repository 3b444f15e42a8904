"""From a checkpoint to a checked bundle."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export import limits
from txl_export.backends import open_backend
from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle.contract import InputKind, MemoryForm, OutputKind, Precision
from txl_export.bundle.manifest import Source
from txl_export.checkpoints import UNKNOWN_LENGTHS_HINT, Checkpoint, load_checkpoint
from txl_export.errors import CheckError, InputError
from txl_export.export.graphs import write_graphs
from txl_export.parity import ParityReport, check_parity
from txl_export.parity.check import check_tolerance
from txl_export.parity.recording import Recording
from txl_export.parity.scenario import TURNOVERS, Scenario
from txl_export.progress import StageProgress, no_stages
from txl_export.storage.atomic import new_folder
from txl_export.storage.jsonfile import write_json

_FULL_CHECK_FLOPS = 3e12  # about half a minute of the reference on a small CPU


@dataclass(frozen=True)
class ExportResult:
    bundle: Bundle
    parity: list[ParityReport]  # for the graphs in parts, then for model.onnx
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        reports = [
            {k: v for k, v in report.to_dict().items() if k != "segments"} for report in self.parity
        ]
        return self.bundle.describe() | {"parity": reports, "notes": self.notes}


def export_bundle(
    checkpoint: Checkpoint | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    mem_len: int | None = None,
    clamp_len: int | None = None,
    same_length: bool | None = None,
    segment_len: int | None = None,
    max_segment_len: int | None = None,
    memory: MemoryForm = "kv",
    precision: Precision = "fp32",
    input_kind: InputKind = "tokens",
    output_kind: OutputKind | None = None,
    vocab: str | os.PathLike[str] | None = None,
    corpus: str | None = None,
    config: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    tolerance: float | None = None,
    force: bool = False,
    progress: StageProgress = no_stages,
) -> ExportResult:
    """Write a bundle, and put it at `output` only once it has passed parity."""
    if tolerance is not None:
        check_tolerance(tolerance)
    if isinstance(checkpoint, Checkpoint) and (vocab or corpus or config or overrides):
        raise InputError(
            "this checkpoint is loaded already; give vocab, corpus, config and overrides to load_checkpoint"
        )
    with new_folder(Path(output), force=force, is_ours=Bundle.is_bundle) as draft:
        progress("Reading the checkpoint", 0, 1)
        if not isinstance(checkpoint, Checkpoint):
            words, config_file = (Path(path) if path else None for path in (vocab, config))
            checkpoint = load_checkpoint(
                checkpoint, vocab=words, config=config_file, overrides=overrides, corpus=corpus
            )
        origin = checkpoint.lengths if mem_len is None else "given"
        if origin == "unknown":
            raise InputError(UNKNOWN_LENGTHS_HINT)
        lengths = checkpoint.config.with_lengths(segment_len, mem_len, clamp_len, same_length)
        if max_segment_len is None:
            max_segment_len = Contract.default(lengths).max_segment_len
        elif segment_len is None and 0 < max_segment_len < lengths.segment_len:
            lengths = lengths.with_lengths(segment_len=max_segment_len)
        has_head = checkpoint.has_head and lengths.predicts_tokens
        if not lengths.vocab_size:
            input_kind = "embeddings"  # the only kind that it has
        if output_kind == "log_probs" and not has_head:
            raise InputError(
                "this checkpoint has no language-model head; give --output-kind hidden"
            )
        output_kind = output_kind or ("log_probs" if has_head else "hidden")
        contract = Contract(lengths, max_segment_len, memory, precision, input_kind, output_kind)
        _check_size(contract)

        source = Source(
            checkpoint.family, checkpoint.source, checkpoint.fingerprint(), origin, checkpoint.random_weights,
            checkpoint.options,
        )  # fmt: skip
        notes = [*checkpoint.notes, *_notes(checkpoint, contract, origin)]
        gave_only_memory = mem_len is not None and clamp_len is None and same_length is None
        if checkpoint.lengths == "training" and gave_only_memory:
            notes.append(
                "The clamp and same_length are still as in training. Published results set both: "
                "see --clamp-len and --same-length."
            )
        _write(checkpoint.with_config(lengths), contract, draft, progress)
        task = getattr(checkpoint, "task", None)
        del checkpoint  # so that the reference and the runtime are never in memory together
        reports = _check(Bundle.seal(draft, contract, source, tolerance, task), progress)
    return ExportResult(Bundle(output), reports, notes)


def _check_size(contract: Contract) -> None:
    config = contract.config
    scores = 4 * config.n_heads * contract.max_segment_len * contract.capacity
    # Parity runs two rows, and holds a few copies of their state and of one layer's scores.
    needed = 4 * config.n_parameters + 8 * (contract.state_bytes + scores)
    limits.check_fits("exporting at these lengths", needed, "lower --mem-len or --max-segment-len")


def _notes(checkpoint: Checkpoint, contract: Contract, origin: str) -> list[str]:
    notes = {
        "With no language-model head, the bundle gives hidden states.": not (
            checkpoint.has_head or contract.config.output_widths
        ),
        "The weights are random: timings are real, and predictions mean nothing.": checkpoint.random_weights,
        "These are only the checkpoint's training lengths. Published results use a longer memory: "
        "see --mem-len, --clamp-len and --same-length.": origin == "training",
        "No vocabulary was found, so the bundle takes ids only; --vocab adds one.": (
            checkpoint.tokenizer is None and contract.input == "tokens"
        ),
        "model.onnx itself was not run: bf16 products need a GPU. The same graph was checked with "
        "bf16 values and fp32 arithmetic.": contract.precision == "bf16",
    }
    return [note for note, applies in notes.items() if applies]


def _write(
    checkpoint: Checkpoint,
    contract: Contract,
    folder: Path,
    progress: StageProgress,
) -> None:
    model = checkpoint.model()
    progress("Writing the graphs", 0, 1)
    write_graphs(model, contract, folder)
    if checkpoint.tokenizer is not None:
        write_json(folder / files.VOCABULARY, checkpoint.tokenizer.to_dict())
    recording = Recording.make(
        model, contract, _scenario(contract), lambda *at: progress("Running the reference", *at)
    )
    recording.save(folder / files.RECORDING)


def _scenario(contract: Contract) -> Scenario:
    """The reference projects its whole memory on every step, so a large model gets one turn of it."""
    config = contract.config
    step = 6 * config.n_layers * contract.capacity * config.d_model * config.d_attention
    if step * TURNOVERS * config.mem_len / contract.max_segment_len <= _FULL_CHECK_FLOPS:
        return Scenario.make(contract)
    return Scenario.make(contract, turnovers=1, ragged_segments=4)


def _check(bundle: Bundle, progress: StageProgress) -> list[ParityReport]:
    reports = []
    graphs = {"onnxruntime": files.BODY, "onnxruntime-whole": files.MODEL}
    if bundle.contract.precision == "bf16":
        del graphs["onnxruntime-whole"]
    for name, graph in graphs.items():
        report = check_parity(
            bundle, open_backend(bundle, name), reference="recorded",
            progress=functools.partial(progress, f"Checking {graph}"),
        )  # fmt: skip
        if not report.passed:
            raise CheckError(
                f"{graph} {report.summary}, so nothing was written; "
                "choose a higher --precision, or accept the error with --tolerance"
            )
        reports.append(report)
    return reports

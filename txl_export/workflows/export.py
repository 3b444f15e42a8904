"""From a checkpoint to a checked bundle."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from torch import nn

from txl_export import limits
from txl_export.backends.cpu.backend import why_unavailable
from txl_export.bundle import Bundle, Contract, files
from txl_export.bundle.contract import (
    ATTENTION_MASK,
    INPUT_IDS,
    TOKEN_TYPE_IDS,
    InputKind,
    MemoryForm,
    OutputKind,
    Precision,
    Target,
)
from txl_export.bundle.manifest import Source
from txl_export.checkpoints import UNKNOWN_LENGTHS_HINT, Checkpoint, load_checkpoint
from txl_export.checkpoints.live import unwrapped
from txl_export.errors import InputError
from txl_export.export.weights import write_model
from txl_export.model import ModelConfig
from txl_export.parity import ParityReport
from txl_export.parity.agreement import Agreement, assumptions
from txl_export.parity.check import check_tolerance, read_own
from txl_export.parity.recording import Recording
from txl_export.progress import StageProgress, no_stages
from txl_export.storage.atomic import new_folder
from txl_export.storage.jsonfile import write_json
from txl_export.workflows import export_checks as verification

Location = str | os.PathLike[str]

# What the result says once for all of its reports, or leaves to `parity`.
_NOT_IN_REPORTS = ("segments", "against", "assumed", "notes")


@dataclass(frozen=True)
class ExportResult:
    bundle: Bundle
    parity: list[ParityReport]  # for the graphs in parts, then model.onnx, then the fused backend
    notes: list[str]
    against: Agreement | None = None  # the reference, beside the user's file or module

    @property
    def assumed(self) -> str | None:
        """The settings that nothing checked against the user's own code."""
        return None if self.against else assumptions(self.bundle.contract.config)

    def to_dict(self) -> dict[str, Any]:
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
    memory: MemoryForm = "kv",
    precision: Precision = "fp32",
    target: Target = "all",
    input_kind: InputKind = "tokens",
    output_kind: OutputKind | None = None,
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
    """Write a bundle, and put it at `output` only once it has passed parity.

    The model also has to give what the .npz file `against` holds. Without one, a live module is
    called, and the model has to give what that does.
    """
    limits.check_choice("the target", target, get_args(Target))
    if target == "cpu" and memory != "kv":
        raise InputError(
            "the fused backend keeps keys and values; drop --memory, or use --for onnx"
        )
    if tolerance is not None:
        check_tolerance(tolerance)
    if isinstance(checkpoint, Checkpoint) and (vocab or corpus or config or overrides or name_map):
        raise InputError(
            "this checkpoint is loaded already; give vocab, corpus, config, overrides and name_map "
            "to load_checkpoint"
        )
    module = checkpoint if isinstance(checkpoint, nn.Module) else None

    def at_lengths(model: ModelConfig) -> ModelConfig:
        return model.with_lengths(segment_len, mem_len, clamp_len, same_length)

    with new_folder(Path(output), force=force, is_ours=Bundle.is_bundle) as draft:
        progress("Reading the checkpoint", 0, 1)
        if isinstance(checkpoint, Checkpoint):
            checkpoint.check()
            checkpoint = checkpoint if with_tokenizer else replace(checkpoint, tokenizer=None)
        else:
            checkpoint = load_checkpoint(
                checkpoint, vocab=vocab or None, config=config or None, overrides=overrides,
                corpus=corpus, name_map=name_map, with_tokenizer=with_tokenizer, check=at_lengths,
            )  # fmt: skip
        origin = checkpoint.lengths if mem_len is None else "given"
        if origin == "unknown":
            raise InputError(UNKNOWN_LENGTHS_HINT)
        lengths, longest = at_lengths(checkpoint.config), max_segment_len
        if longest is None:
            longest = Contract.default(lengths).max_segment_len
        elif segment_len is None and 0 < longest < lengths.segment_len:
            lengths = lengths.with_lengths(segment_len=longest)
        kinds = _kinds(checkpoint, input_kind, output_kind)
        contract = Contract(lengths, longest, memory, precision, *kinds)
        contract = replace(contract, tokenizer_inputs=_tokenizer_inputs(checkpoint, contract))
        own = None if against is None else read_own(against, contract, tolerance)
        if own and max_segment_len is None:  # so that parity can take the same file
            contract = replace(contract, max_segment_len=max(longest, own.segment_len))
        _check_size(contract)

        notes = [*checkpoint.notes, *_notes(checkpoint, contract, origin, with_tokenizer)]
        gave_only_memory = mem_len is not None and clamp_len is None and same_length is None
        if checkpoint.lengths == "training" and gave_only_memory:
            notes.append(
                "The clamp and same_length are still as in training. Published results set both: "
                "see --clamp-len and --same-length."
            )
        progress("Comparing with your code", 0, 1)
        agreement = None
        if own:
            agreement = verification.check_file(checkpoint, contract, own)
        elif module is not None:
            exactness = tolerance if precision == "fp32" else None
            found = verification.check_module(unwrapped(module), checkpoint, lengths, exactness)
            if isinstance(found, Agreement):
                agreement = found
            else:
                notes.append(found)

        source = Source(
            checkpoint.family, checkpoint.source, checkpoint.fingerprint(), origin, checkpoint.random_weights,
            checkpoint.options,
        )  # fmt: skip
        _write(checkpoint.with_config(lengths), contract, source, target, draft, progress)
        task = checkpoint.task
        del checkpoint  # so that the reference and the runtime are never in memory together
        sealed = Bundle.seal(draft, contract, source, tolerance, task)
        reports = verification.check_backends(sealed, progress)
        if files.FUSED in sealed.manifest.files and (cause := why_unavailable(sealed)):
            notes.append(f"{files.FUSED} was written but not run: {cause}")
    return ExportResult(Bundle(output), reports, notes, agreement)


def _kinds(
    checkpoint: Checkpoint, input_kind: InputKind, output_kind: OutputKind | None
) -> tuple[InputKind, OutputKind]:
    has_head = checkpoint.has_head and checkpoint.config.predicts_tokens
    if output_kind == "log_probs" and not has_head:
        raise InputError("this checkpoint has no language-model head; give --output-kind hidden")
    return (
        input_kind if checkpoint.config.vocab_size else "embeddings",
        output_kind or ("log_probs" if has_head else "hidden"),
    )


def _tokenizer_inputs(checkpoint: Checkpoint, contract: Contract) -> tuple[str, ...]:
    if checkpoint.family != "xlnet" or contract.input != "tokens":
        return ()
    return (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS)[: 2 + contract.config.token_types]


def _check_size(contract: Contract) -> None:
    config = contract.config
    scores = 4 * config.n_heads * contract.max_segment_len * contract.capacity
    copies = 2 if contract.precision in ("int8", "int4") else 1  # the second has rounded weights
    # Parity runs two rows, and holds a few copies of their state and of one layer's scores.
    needed = 4 * copies * config.n_parameters + 8 * (contract.state_bytes + scores)
    limits.check_fits("exporting at these lengths", needed, "lower --mem-len or --max-segment-len")


def _notes(
    checkpoint: Checkpoint, contract: Contract, origin: str, with_tokenizer: bool
) -> list[str]:
    notes = {
        "With no language-model head, the bundle gives hidden states.": not (
            checkpoint.has_head or contract.config.output_widths
        ),
        "The weights are random: timings are real, and predictions mean nothing.": checkpoint.random_weights,
        "These are only the checkpoint's training lengths. Published results use a longer memory: "
        "see --mem-len, --clamp-len and --same-length.": origin == "training"
        and checkpoint.has_head,
        "No vocabulary was found, so the bundle takes ids only; --vocab adds one.": (
            with_tokenizer and checkpoint.tokenizer is None and contract.input == "tokens"
        ),
        "model.onnx itself was not run: bf16 products need a GPU. The same graph was checked with "
        "bf16 values and fp32 arithmetic.": contract.precision == "bf16",
    }
    return [note for note, applies in notes.items() if applies]


def _write(
    checkpoint: Checkpoint,
    contract: Contract,
    source: Source,
    target: Target,
    folder: Path,
    progress: StageProgress,
) -> None:
    model = checkpoint.model()
    progress("Writing the graphs", 0, 1)
    write_model(model, contract, source.fingerprint, folder, target)
    if checkpoint.tokenizer is not None:
        write_json(folder / files.VOCABULARY, checkpoint.tokenizer.to_dict())
    scenario = verification.recorded_scenario(contract)
    recording = Recording.make(
        model, contract, scenario, functools.partial(progress, "Running the reference")
    )
    recording.save(folder / files.RECORDING)

"""What all streams of one loaded model share, and how their pieces become its inputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from txl_export.backends import Backend
from txl_export.backends.validation import check_inputs
from txl_export.bundle import Bundle
from txl_export.bundle.integrity import digest_of
from txl_export.errors import InputError
from txl_export.streams.vocabulary import Vocabulary
from txl_export.text import ByteTokenizer
from txl_export.text.tokenizer import HeldText

Piece = str | bytes | ArrayLike  # text, ids [n], or embeddings [n, width]

NOTHING_HELD = HeldText()

_BLOCK = 2**14  # characters


class Encoded(NamedTuple):
    inputs: NDArray[Any]  # checked ids or embeddings
    held: HeldText  # the end of the text, which may be half a word
    unknown: int = 0
    characters: int | None = None


@dataclass(frozen=True, eq=False)
class Runner:
    bundle: Bundle
    backend: Backend
    segment_len: int

    @property
    def model_id(self) -> str:
        """All that decides what a memory means. Saved states hold it, so its recipe is fixed."""
        contract = self.backend.contract
        config = contract.config
        window = [
            config.mem_len,
            config.clamp_len,
            config.same_length,
            config.inclusive_window,
            config.zero_start,
        ]
        # These change the function without changing a weight.
        layout = [config.pre_norm, config.norm_eps, config.cutoffs, config.reversed_clusters]
        form = [contract.memory, contract.precision, contract.output]
        options = [config.options()] if config.options() else []  # release 1 had none
        return digest_of([self.bundle.manifest.source.fingerprint, window, layout, form, *options])

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.bundle.require_tokenizer())

    def check_predicts(self) -> None:
        contract = self.backend.contract
        if contract.output == "log_probs":
            return
        if self.bundle.manifest.source.family == "xlnet":
            raise InputError(
                "XLNet generates with two-stream attention, which is not supported; "
                "use txl-export run for its labels or embeddings"
            )
        again = ", or export it without --output-kind hidden" * contract.config.predicts_tokens
        raise InputError(f"this bundle gives hidden states only; use txl-export run{again}")

    def check_language_model(self) -> None:
        self.check_predicts()
        if self.backend.contract.input != "tokens":
            raise InputError(
                "embeddings name no token; use next_log_probs, or export without --input-kind"
            )

    def encode(
        self, piece: Piece, raw: bool | None, held: HeldText = NOTHING_HELD,
        *, flush: bool = True, most: int | None = None,
    ) -> Encoded:  # fmt: skip
        """The inputs for a piece that follows some held text.

        A caller that refuses more than `most` tokens gets only the start of a longer text, quickly.
        """
        text = as_text(piece)
        if text is None:
            inputs = check_inputs(self.backend.contract, piece, ("n",))
            if not held.text:
                return Encoded(inputs, held)
            before = self.encode("", raw, held)
            return Encoded(np.concatenate([before.inputs, inputs]), before.held, before.unknown)
        if self.backend.contract.input != "tokens":
            raise InputError("this model takes embeddings, not text; give a row of floats for each")
        tokenizer = self.bundle.require_tokenizer()
        if isinstance(text, bytes) and not isinstance(tokenizer, ByteTokenizer):
            raise InputError(
                "only a byte model's stream takes bytes; decode them to a string first"
            )
        encoder = tokenizer.encoder(raw=raw)
        encoder.resume(held)
        parts, count = [], 0
        for start in range(0, len(text) or 1, _BLOCK):
            parts.append(encoder.feed(text[start : start + _BLOCK]))
            count += len(parts[-1])
            if most is not None and count > most:
                break
        if flush:
            parts.append(encoder.finish(end_line=False))
        return Encoded(np.concatenate(parts), encoder.held(), encoder.unknown, encoder.characters)


def as_text(piece: object) -> str | bytes | None:
    """None for ids and embeddings."""
    if isinstance(piece, os.PathLike):
        raise InputError(
            f"{os.fspath(piece)} is a path, not text; read it first, as with read_text or read_bytes"
        )
    if isinstance(piece, memoryview) and isinstance(piece.obj, bytes | bytearray):
        return piece.tobytes()
    if isinstance(piece, bytearray):
        return bytes(piece)
    return piece if isinstance(piece, str | bytes) else None


def check_many(pieces: object, name: str) -> None:
    """Python would loop over a text's characters, a dict's keys, and a set in any order."""
    if as_text(pieces) is not None:
        raise InputError(f"the {name} are one text; put it in a list")
    if isinstance(pieces, Mapping):
        raise InputError(f"the {name} are a dict; give a list, such as of its values")
    if isinstance(pieces, set | frozenset) or not isinstance(pieces, Iterable):
        raise InputError(f"the {name} are of type {type(pieces).__name__}; give a list")

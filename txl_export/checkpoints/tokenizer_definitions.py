"""The slow tokenizers of transformers, in the terms of a tokenizer.json.

Each also gives "specials": the tokens that its class keeps whole unless told of others.
"""

import base64
import struct
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from txl_export import limits
from txl_export.checkpoints.contents import read_checked_json
from txl_export.checkpoints.formats.protos import number, parse
from txl_export.checkpoints.vocabulary_files import read_lines, read_merges
from txl_export.errors import InputError

Json = dict[str, Any]

# Field numbers of SentencePiece's ModelProto, and of the messages in it.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE = 1, 2
_MODEL_TYPE, _UNKNOWN_ID, _UNIGRAM = 3, 40, 1
_CHARACTER_MAP = 2


def word_pieces(path: Path, settings: Json) -> Json:
    """BERT's vocab.txt, in which a token's id is its line's number."""
    words = [line.strip(" \t") for line in read_lines(path)]
    ids = {word: i for i, word in enumerate(words) if word}
    start, end = settings.get("cls_token") or "[CLS]", settings.get("sep_token") or "[SEP]"
    return {
        "specials": ["[UNK]", "[PAD]", "[MASK]", start, end],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": settings.get("unk_token") or "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": _template(
            ids,
            [(start, 0), ("A", 0), (end, 0)],
            [(start, 0), ("A", 0), (end, 0), ("B", 1), (end, 1)],
        ),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def byte_pairs(path: Path, settings: Json) -> Json:
    """GPT-2's vocab.json and merges.txt."""
    space = bool(settings.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": False}
    merges = [" ".join(pair) for pair in read_merges(path.with_name("merges.txt"))]
    return {
        "specials": ["<|endoftext|>"],
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": read_checked_json(path), "merges": merges},
        "decoder": byte_level,
    }


def xlnet(path: Path, settings: Json) -> Json:
    """XLNet's spiece.model."""
    pieces, unknown, character_map = _read_unigrams(path)
    steps = [_replace("String", quotes, '"') for quotes in ("``", "''")]
    if not settings.get("keep_accents"):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case"):
        steps.append({"type": "Lowercase"})
    if character_map:
        encoded = base64.b64encode(character_map).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    spaces = {
        "type": "Metaspace",
        "replacement": "▁",
        "add_prefix_space": True,
        "prepend_scheme": "always",
    }
    # XLNet splits a comma from the number before it, so such pieces must never win.
    vocab = [
        [text, score - 100 * (text[-1:] == "," and text[-2:-1].isdigit())] for text, score in pieces
    ]
    first, last = [("A", 0), ("<sep>", 0)], [("<cls>", 2)]
    return {
        "specials": ["<s>", "</s>", "<unk>", "<sep>", "<pad>", "<cls>", "<mask>", "<eop>", "<eod>"],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*steps, _replace("Regex", " {2,}", " ")],
        },
        "pre_tokenizer": spaces,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": vocab},
        "post_processor": _template(
            {text: i for i, (text, _) in enumerate(pieces)},
            [*first, *last],
            [*first, ("B", 1), ("<sep>", 1), *last],
        ),
        "decoder": spaces,
    }


def _read_unigrams(path: Path) -> tuple[list[tuple[str, float]], int, bytes]:
    """The pieces with their scores, the unknown piece's id, and the compiled normaliser."""
    wrong = InputError(f"{path} is not a SentencePiece model; download or copy it again")
    if path.stat().st_size > limits.MAX_WORD_LIST_BYTES:
        raise wrong
    try:
        model = parse(path.read_bytes())
        pieces = [
            (
                piece[_TEXT][0].decode(),
                struct.unpack("<f", struct.pack("<I", number(piece, _SCORE)))[0],
            )
            for piece in map(parse, model[_PIECES])
        ]
        trainer, normalizer = parse(model[_TRAINER][0]), parse(model[_NORMALIZER][0])
        is_unigram = number(trainer, _MODEL_TYPE, _UNIGRAM) == _UNIGRAM
        found = pieces, number(trainer, _UNKNOWN_ID), b"".join(normalizer[_CHARACTER_MAP])
    except (AttributeError, DecodeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise wrong from error
    if not is_unigram:
        raise InputError(f"{path} is not a unigram model; save the tokenizer.json of its tokenizer")
    return found


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _template(ids: dict[str, int], *forms: list[tuple[str, int]]) -> Json | None:
    """What surrounds one text, "A", and what a pair, "A" and "B". Each part has a token type."""
    specials = {name for form in forms for name, _ in form} - {"A", "B"}
    if specials - ids.keys():
        return None
    single, pair = (
        [
            {"SpecialToken" if n in specials else "Sequence": {"id": n, "type_id": t}}
            for n, t in form
        ]
        for form in forms
    )
    tokens = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in sorted(specials)}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}

"""What might come next: single tokens, or the whole of a half-typed word. No cursor changes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.streams.beams import branch
from txl_export.streams.cursor import Cursor
from txl_export.streams.generation import top_of
from txl_export.streams.stepping import check_finite, read_pieces, released
from txl_export.text import WordTokenizer

MAX_SUGGESTIONS = 1_000

_LETTERS = r"[\w']"
_LETTER_BYTES = re.compile(rb"[\w'\x80-\xff]+")
_LONGEST_WORD = 48  # tokens
_FEWEST_BEAMS, _MOST_BEAMS = 8, 32


@dataclass(frozen=True)
class Suggestion:
    text: str
    log_prob: float
    id: int | None = None  # None for a word that the model spells out


def next_tokens(cursor: Cursor, k: int) -> list[Suggestion]:
    limits.check_range("k", k, 1, MAX_SUGGESTIONS)
    vocabulary = cursor.runner.vocabulary
    found = (
        Suggestion(vocabulary.name(token), log_prob, token)
        for token, log_prob in top_of(released(cursor).distribution(), k + 1)
    )
    return [each for each in found if each.text != vocabulary.unknown][:k]


def complete_word(cursor: Cursor, typed: str, k: int) -> list[Suggestion]:
    """The half-typed word is the end of the cursor's text, followed by `typed`."""
    limits.check_range("k", k, 1, MAX_SUGGESTIONS)
    if not isinstance(typed, str):
        raise InputError(f"what was typed is {typed!r:.40}; give a string")
    cursor.check_whole()
    vocabulary = cursor.runner.vocabulary
    tokenizer, text = vocabulary.tokenizer, cursor.held.text + typed
    if isinstance(tokenizer, WordTokenizer):
        word = r"\w*" if (tokenizer.raw if cursor.raw is None else cursor.raw) else r"\S*"
        length = _run(word, text[::-1])
    elif vocabulary.lists_words:  # an event's name may hold spaces, and its encoder knows which
        length = len(cursor.encode(typed, flush=False).held.text.lstrip())
    else:
        length = _run(f"{_LETTERS}*{' ?' * vocabulary.joins_spaces}", text[::-1])
    before, prefix = text[: len(text) - length], text[len(text) - length :]
    if before:
        cursor = cursor.fork()
        held = cursor.held._replace(text="")
        read_pieces([cursor], [cursor.runner.encode(before, cursor.raw, held)])
    prefix = prefix.lower() if getattr(tokenizer, "lower_case", False) else prefix
    return (_listed_words if vocabulary.lists_words else _spelt_words)(cursor, prefix, k)


def _listed_words(cursor: Cursor, prefix: str, k: int) -> list[Suggestion]:
    """Clusters are tried from the likeliest, until none can hold a better word."""
    vocabulary, distribution = cursor.runner.vocabulary, cursor.distribution()
    marks, names = {vocabulary.unknown, *vocabulary.marks}, vocabulary.names
    found: list[Suggestion] = []
    for index, total in sorted({0: 0.0, **distribution.totals}.items(), key=lambda pair: -pair[1]):
        if len(found) == k and total < found[-1].log_prob:
            break
        ids = distribution.clusters[index]
        listed = enumerate(names[ids.start : ids.stop])
        places = np.array([at for at, n in listed if n.startswith(prefix) and n not in marks], int)
        if len(places):
            log_probs = check_finite(distribution.cluster(index)[places])
            for at in np.argsort(-log_probs, kind="stable")[:k]:
                token = ids[places[at]]
                found.append(Suggestion(names[token], float(log_probs[at]), token))
            found = sorted(found, key=lambda each: -each.log_prob)[:k]
    return found


def _spelt_words(cursor: Cursor, prefix: str, k: int) -> list[Suggestion]:
    """A beam search over spellings. A word's probability includes that of its ending there."""
    vocabulary = cursor.runner.vocabulary
    pieces, wanted = vocabulary.pieces, prefix.encode(errors="replace")
    letters = np.array([bool(_LETTER_BYTES.fullmatch(piece)) for piece in pieces])
    endings = np.array([not _LETTER_BYTES.match(piece) for piece in pieces])
    read = b"".join(pieces[token] for token in cursor.recent if token < len(pieces))
    before = read.decode(errors="replace")[::-1]
    # A byte model holds nothing back, so it may have read the word's start already.
    start = "" if prefix.startswith(" ") else before[: _run(f"{_LETTERS}*", before)][::-1]
    width = min(max(2 * k, _FEWEST_BEAMS), _MOST_BEAMS)
    words: dict[str, float] = {}
    cursors, beams = [cursor.fork()], [(0.0, b"")]
    for _ in range(_LONGEST_WORD):
        children: list[tuple[float, int, int]] = []
        for parent, (score, spelt) in enumerate(beams):
            log_probs = check_finite(cursors[parent].distribution().log_probs()[: len(pieces)])
            if rest := wanted[len(spelt) :]:
                allowed = np.array([_spells(piece, rest) for piece in pieces])
            else:
                allowed = letters
                text = start + spelt.decode(errors="replace").lstrip()
                if (word := text[: _run(f"{_LETTERS}*", text)]) and endings.any():
                    ended = score + float(np.logaddexp.reduce(log_probs[endings]))
                    words[word] = float(np.logaddexp(words.get(word, -math.inf), ended))
            tokens = np.flatnonzero(allowed)
            best = tokens[np.argsort(-log_probs[tokens], kind="stable")[:width]].tolist()
            children += [(score + float(log_probs[token]), parent, token) for token in best]
        bar = sorted(words.values())[-k] if len(words) >= k else -math.inf
        children = [child for child in sorted(children, reverse=True)[:width] if child[0] > bar]
        beams = [(score, beams[parent][1] + pieces[token]) for score, parent, token in children]
        cursors = branch(cursors, [child[1] for child in children], [c[2] for c in children])
    ranked = sorted(words.items(), key=lambda pair: -pair[1])[:k]
    return [Suggestion(word, log_prob) for word, log_prob in ranked]


def _spells(piece: bytes, rest: bytes) -> bool:
    """Whether a token can come next, when `rest` of the prefix has still to be spelt."""
    if len(piece) <= len(rest):
        return bool(piece) and rest.startswith(piece)
    return piece.startswith(rest) and bool(_LETTER_BYTES.fullmatch(piece[len(rest) :]))


def _run(pattern: str, text: str) -> int:
    """The length of the match at the start of a text."""
    match = re.match(pattern, text)
    return match.end() if match else 0

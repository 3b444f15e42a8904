"""What might come next: single tokens, or the rest of a half-typed word. No cursor changes."""

import math
import re
from dataclasses import dataclass

import numpy as np

from txl_export import limits
from txl_export.errors import InputError
from txl_export.streams.cursor import Cursor, branch, read_pieces
from txl_export.streams.generation import top_of
from txl_export.streams.segments import check_finite
from txl_export.text import Tokenizer, WordTokenizer
from txl_export.text.words import JOINERS

MAX_SUGGESTIONS = 1_000

_CURLY = "\u2019"
_WORD = rf"(\w[\w'{_CURLY}]*)?"
_WORD_BACKWARDS = rf"([\w'{_CURLY}]*\w)?"
_LETTER_BYTES = re.compile(rb"[\w'\x80-\xff]+")
_LONGEST_WORD = 48  # tokens
_FEWEST_BEAMS, _MOST_BEAMS = 8, 32


@dataclass(frozen=True)
class Suggestion:
    """A token or a word that may come next. A word that the model spells out has no id."""

    text: str
    log_prob: float
    id: int | None = None


def next_tokens(cursor: Cursor, k: int) -> list[Suggestion]:
    limits.check_range("k", k, 1, MAX_SUGGESTIONS)
    tokenizer, written = cursor.model.tokenizer, {} if cursor.raw is False else JOINERS
    top = top_of(cursor.released().distribution(), k + 1)
    named = ((tokenizer.token_of(i), p, i) for i, p in top if i != tokenizer.unknown)
    return [Suggestion(written.get(name, name), p, i) for name, p, i in named][:k]


def complete_word(cursor: Cursor, typed: str, k: int) -> list[Suggestion]:
    """Returns words for the half-typed one that ends the held text and `typed`."""
    limits.check_range("k", k, 1, MAX_SUGGESTIONS)
    if not isinstance(typed, str):
        raise InputError(f"what was typed is {typed!r:.40}; give a string")
    tokenizer, text, stem = cursor.model.tokenizer, cursor.held.text + typed, ""
    if isinstance(tokenizer, WordTokenizer):
        before, stem, prefix = _half_typed(tokenizer, text, cursor.raw)
    else:
        if tokenizer.lists_words:  # an event's name may hold spaces, and its encoder knows which
            prefix = cursor.encode(typed, flush=False).held.text.lstrip()
        else:
            joins_spaces = any(p[:1] == b" " and p.strip() for p in tokenizer.pieces)
            prefix = _end(_WORD_BACKWARDS + " ?" * joins_spaces, text)
        before = text.removesuffix(prefix)
    if before or cursor.held.text:
        cursor = cursor.fork()
        cursor.held = cursor.held._replace(text="")
        read_pieces([cursor], [cursor.encode(before)])
    cursor = cursor.released()
    if not tokenizer.lists_words:
        return _spelt_words(cursor, prefix, k)
    found = _listed_words(cursor, prefix, k) or _listed_words(cursor, prefix.lower(), k)
    return [Suggestion(stem + each.text, each.log_prob, each.id) for each in found]


def _half_typed(tokenizer: WordTokenizer, text: str, raw: bool | None) -> tuple[str, str, str]:
    """Returns the text to read, the part of the word that is in it, and a token's beginning."""
    run = _end(r"\S*", text)
    begins_a_token = re.search(r"\w", run) and any(n.startswith(run) for n in tokenizer.names)
    if raw is False or begins_a_token:
        return text.removesuffix(run), "", run
    word = _end(_WORD_BACKWARDS, text)
    before, straight = text.removesuffix(word), word.replace(_CURLY, "'")
    if re.search(r"\w-\Z", before[-2:]) and "@-@" in tokenizer.ids:
        before = f"{before[:-1]} @-@ "
    # The vocabulary has "didn" and "'t" or, in the Penn Treebank, "did" and "n't".
    ending = re.search(r"(\Bn)?'t?\Z|'\w*\Z" if "n't" in tokenizer.ids else r"'\w*\Z", straight)
    stem = word[: ending.start()] if ending else ""
    return before + stem, stem, straight[len(stem) :]


def _listed_words(cursor: Cursor, prefix: str, k: int) -> list[Suggestion]:
    """Tries clusters from the likeliest, until none can hold a better word."""
    tokenizer, distribution = cursor.model.tokenizer, cursor.distribution()
    names, lower, capital = tokenizer.names, prefix.lower(), _capital(tokenizer, prefix)
    marks = {tokenizer.line_start, tokenizer.line_end, *JOINERS}
    found: list[Suggestion] = []
    for index, total in sorted({0: 0.0, **distribution.totals}.items(), key=lambda pair: -pair[1]):
        if len(found) == k and total < found[-1].log_prob:
            break
        ids = distribution.clusters[index]
        tokens = [i for i in ids if names[i].lower().startswith(lower)]
        tokens = [i for i in tokens if names[i].startswith(capital) and names[i] not in marks]
        if tokens := [i for i in tokens if i != tokenizer.unknown]:
            log_probs = check_finite(distribution.cluster(index)[np.array(tokens) - ids.start])
            for at in np.argsort(-log_probs, kind="stable")[:k]:
                found.append(Suggestion(names[tokens[at]], float(log_probs[at]), tokens[at]))
            found = sorted(found, key=lambda each: -each.log_prob)[:k]
    return found


def _spelt_words(cursor: Cursor, prefix: str, k: int) -> list[Suggestion]:
    """Searches spellings with beams. A word's probability includes that of its ending there."""
    tokenizer = cursor.model.tokenizer
    pieces, capital = tokenizer.pieces, _capital(tokenizer, prefix).encode()
    # The model may know either apostrophe.
    forms = prefix.replace(_CURLY, "'"), prefix.replace("'", _CURLY)
    wanted = {form.encode().lower() for form in (*forms, prefix.lower())}
    letters = np.array([bool(_LETTER_BYTES.fullmatch(piece)) for piece in pieces])
    endings = np.array([not _LETTER_BYTES.match(piece) for piece in pieces])
    # A byte model holds nothing back, so it may have read the word's start already.
    read = b"".join(pieces[token] for token in cursor.recent).decode(errors="replace")
    start = "" if prefix.startswith(" ") else _end(_WORD_BACKWARDS, read)
    apostrophe = _CURLY if _CURLY in start + prefix else "'"
    width = min(max(2 * k, _FEWEST_BEAMS), _MOST_BEAMS)
    words: dict[str, float] = {}
    cursors, beams = [cursor.fork()], [(0.0, b"")]
    for _ in range(_LONGEST_WORD):
        children: list[tuple[float, int, int]] = []
        for parent, (score, spelt) in enumerate(beams):
            log_probs, allowed = check_finite(cursors[parent].distribution().log_probs()), letters
            if not spelt.lower().startswith(tuple(wanted)):
                allowed = np.array([_spells(spelt, piece, wanted, capital) for piece in pieces])
            elif word := re.match(_WORD, start + spelt.decode(errors="replace").lstrip())[0]:  # type: ignore[index]
                word = re.sub(f"['{_CURLY}]", apostrophe, word)
                ended = score + float(np.logaddexp.reduce(log_probs[endings], initial=-np.inf))
                words[word] = float(np.logaddexp(words.get(word, -math.inf), ended))
            tokens = np.flatnonzero(allowed)
            best = tokens[np.argsort(-log_probs[tokens], kind="stable")[:width]].tolist()
            children += [(score + float(log_probs[token]), parent, token) for token in best]
        bar = sorted(words.values())[-k] if len(words) >= k else -math.inf
        children = [child for child in sorted(children, reverse=True)[:width] if child[0] > bar]
        beams = [(score, beams[parent][1] + pieces[token]) for score, parent, token in children]
        cursors = branch(cursors, [child[1] for child in children], [c[2] for c in children])
    ranked = sorted(words.items(), key=lambda pair: -pair[1])[:k]
    return [Suggestion(word, log_prob) for word, log_prob in ranked if log_prob > -math.inf]


def _capital(tokenizer: Tokenizer, prefix: str) -> str:
    """Returns the part of a prefix that must match exactly: a capital typed on purpose."""
    word = prefix.lstrip()
    on_purpose = word[:1].isupper() and not word[1:].isupper() and not tokenizer.lower_case
    return prefix[: len(prefix) - len(word) + 1] if on_purpose else ""


def _spells(spelt: bytes, piece: bytes, wanted: set[bytes], capital: bytes) -> bool:
    """Says whether a piece leads on to a wanted prefix, or through it and on with letters."""
    lower, start = (spelt + piece).lower(), (spelt + piece)[: len(capital)]
    return bool(piece and capital.startswith(start)) and any(
        prefix.startswith(lower)
        or (lower.startswith(prefix) and bool(_LETTER_BYTES.fullmatch(lower[len(prefix) :])))
        for prefix in wanted
    )


def _end(backwards: str, text: str) -> str:
    """Returns the end of a text, by a pattern that is written backwards and may match nothing."""
    return re.match(backwards, text[::-1])[0][::-1]  # type: ignore[index]

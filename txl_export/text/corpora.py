"""How the authors' and NVIDIA's scripts cut each corpus into tokens."""

from collections.abc import Sequence

from txl_export.errors import InputError
from txl_export.text.characters import CharacterTokenizer
from txl_export.text.raw_bytes import ByteTokenizer
from txl_export.text.tokenizer import Tokenizer
from txl_export.text.words import WordTokenizer

CORPORA = ("wt103", "wt2", "ptb", "lm1b", "enwik8", "text8")

_END_OF_LINE, _SENTENCE = "<eos>", "<S>"
_DECIMAL_BYTES = frozenset(map(str, range(256)))


def check_corpus(name: str) -> str:
    if name not in CORPORA:
        raise InputError(f"there is no corpus {name!r}; choose from {', '.join(CORPORA)}")
    return name


def guess_corpus(symbols: Sequence[str], recorded: object = None) -> str | None:
    """The corpus that a file records or, failing that, the one that its symbols show."""
    if recorded in CORPORA:
        return str(recorded)
    if _END_OF_LINE in symbols:
        return "wt103"
    if _SENTENCE in symbols:
        return "lm1b"
    if _DECIMAL_BYTES.issuperset(symbols):
        return "enwik8"
    return "text8" if all(len(symbol) == 1 for symbol in symbols) else None


def line_marks(symbols: Sequence[str], end_of_line: str) -> tuple[str | None, str | None]:
    """The tokens before and after each line, for a word vocabulary of no known corpus."""
    if end_of_line != _SENTENCE and end_of_line in symbols:
        return None, end_of_line
    return (_SENTENCE, _SENTENCE) if _SENTENCE in symbols else (None, None)


def corpus_tokenizer(
    symbols: Sequence[str], corpus: str, lower_case: bool | None = None, unknown: str | None = None
) -> Tokenizer:
    """`lower_case` and `unknown` default to the corpus's own."""
    if lower_case is None:
        lower_case = corpus in ("ptb", "text8")
    if check_corpus(corpus) == "enwik8":
        if not _DECIMAL_BYTES.issuperset(symbols):
            raise _misfit(corpus, "its tokens aren't all numbers from 0 to 255")
        return ByteTokenizer([int(symbol) for symbol in symbols], drop_newlines=True)
    if corpus == "text8":
        if sum(len(symbol) == 1 for symbol in symbols) <= len(symbols) / 2:
            raise _misfit(corpus, "its tokens aren't single characters")
        return CharacterTokenizer(symbols, unknown=unknown, lower_case=lower_case)
    start, end = (_SENTENCE, _SENTENCE) if corpus == "lm1b" else (None, _END_OF_LINE)
    if end not in symbols:
        raise _misfit(corpus, f"it has no {end}")
    return WordTokenizer(
        symbols, unknown=unknown, line_start=start, line_end=end, lower_case=lower_case
    )


def _misfit(corpus: str, reason: str) -> InputError:
    return InputError(f"the vocabulary isn't one for {corpus}: {reason}; give the right --corpus")

"""A small tokenizer of each kind."""

import string

from txl_export.text import BytePairTokenizer, ByteTokenizer, WordTokenizer
from txl_export.text.corpora import corpus_tokenizer
from txl_export.text.hugging_face import BYTE_OF

WORDS = ["The", "the", "cat", "café", "well", "known", "'s", "1", "000", "5", ".", ",", '"']
WIKITEXT = ["<eos>", "<unk>", *WORDS, "@-@", "@,@", "@.@"]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ")]
PAIR_SYMBOLS = [*BYTE_OF, *map("".join, MERGES), "<|endoftext|>"]

TOKENIZERS = {
    "wt103": corpus_tokenizer(WIKITEXT, "wt103"),
    "ptb": corpus_tokenizer(["<eos>", "<unk>", *WORDS], "ptb"),
    "lm1b": corpus_tokenizer(["<S>", "<UNK>", *WORDS], "lm1b"),
    "moses": WordTokenizer(WIKITEXT, line_end="<eos>", raw=True),
    "pairs": BytePairTokenizer(PAIR_SYMBOLS, MERGES, padding=3),
    "text8": corpus_tokenizer(["_", *string.ascii_lowercase, "?"], "text8", unknown="?"),
    "enwik8": corpus_tokenizer([str(b) for b in range(255, -1, -1) if b != 10], "enwik8"),
    "bytes": ByteTokenizer(),
}


def encode_pieces(tokenizer, pieces, **options):
    """The ids, the number of unknown words and the number of characters."""
    encoder = tokenizer.encoder(**options)
    ids = [i for piece in pieces for i in encoder.feed(piece).tolist()] + encoder.finish().tolist()
    return ids, encoder.unknown, encoder.characters

"""Text to ids and back, as each model's training data was prepared."""

from txl_export.text.byte_pairs import BytePairTokenizer
from txl_export.text.characters import CharacterTokenizer
from txl_export.text.corpora import CORPORA
from txl_export.text.events import EventTokenizer
from txl_export.text.files import TextFile
from txl_export.text.hugging_face import HuggingFaceTokenizer
from txl_export.text.raw_bytes import ByteTokenizer
from txl_export.text.stored import tokenizer_from_dict
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer
from txl_export.text.words import WordTokenizer

__all__ = [
    "CORPORA",
    "BytePairTokenizer",
    "ByteTokenizer",
    "CharacterTokenizer",
    "Decoder",
    "Encoder",
    "EventTokenizer",
    "HuggingFaceTokenizer",
    "TextFile",
    "Tokenizer",
    "WordTokenizer",
    "tokenizer_from_dict",
]

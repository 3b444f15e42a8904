"""Text to ids and back, as each model's training data was prepared."""

from txl_export.text.raw_bytes import ByteTokenizer
from txl_export.text.stored import tokenizer_from_dict
from txl_export.text.tokenizer import Decoder, Encoder, Tokenizer

__all__ = ["ByteTokenizer", "Decoder", "Encoder", "Tokenizer", "tokenizer_from_dict"]

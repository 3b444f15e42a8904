"""Tiny loaded models that read text, one for each way of spelling it."""

import functools

from tests.bundles import scratch_folder
from tests.tiny import tiny_checkpoint
from txl_export import export_bundle, load
from txl_export.text import BytePairTokenizer, ByteTokenizer, EventTokenizer, WordTokenizer
from txl_export.text.hugging_face import END_OF_TEXT

WORDS = ["<eos>", "<unk>", "the", "cat", "car", ",", *(f"w{i}" for i in range(42)), "cab", "cart"]
PROSE = "<eos> <unk> , . ( @-@ I didn 't well known Paris U.S."
_PAIRS = [["Ġ", "a"], ["Ġa", "b"], ["a", "b"]]
TOKENIZERS = {
    "words": WordTokenizer(WORDS, line_end="<eos>"),
    "prose": WordTokenizer(PROSE.split(), line_end="<eos>"),
    "bytes": ByteTokenizer(b"ab ."),
    "pairs": BytePairTokenizer([END_OF_TEXT, "a", "b", "Ġ", ".", *map("".join, _PAIRS)], _PAIRS),
    "events": EventTokenizer(["Bar", "Note On_1", "Note On_2", "Note Off_1"]),
}


@functools.cache
def text_model(kind="words", backend=None, **config):
    tokenizer = TOKENIZERS[kind]
    clusters = {"cutoffs": (10, 30), "div_val": 2} if kind == "words" else {}
    checkpoint = tiny_checkpoint(
        0, tokenizer, vocab_size=tokenizer.vocab_size, **clusters, **config
    )
    target = "onnx" if backend == "onnxruntime" else "cpu"
    bundle = export_bundle(checkpoint, scratch_folder(), max_segment_len=8, target=target).bundle
    return load(bundle, backend, threads=1)


def after(model, piece):
    stream = model.stream()
    stream.feed(piece)
    return stream

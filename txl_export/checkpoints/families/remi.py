"""YatingMusic/remi and slSeanWU/jazz_transformer: the authors' TensorFlow model, ported to Keras."""

import re

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import authors_tensorflow
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.vocabulary import EVENT_FILES, choose_tokenizer, find_vocabulary

NAME = "remi"

# The port gave the second feed-forward layer a ReLU, and took Keras's epsilon. Both projects fix
# the lengths in their code.
_SETTINGS = authors_tensorflow.CONVENTIONS | {
    "feed_forward_relu": True,
    "norm_eps": 1e-3,
    "segment_len": 512,
    "mem_len": 512,
}
_SCOPES = authors_tensorflow.Scopes("normal_embed/", "normal_softmax/")


def recognises(contents: Contents) -> bool:
    return contents.has(_SCOPES.embedding) and contents.has("layer_0/rel_attn/layer_normalization")


def load(contents: Contents, options: Options) -> Checkpoint:
    norms = {
        "attention_norm": _norms(contents, "rel_attn"),
        "feed_forward_norm": _norms(contents, "ff"),
    }
    parts = {**authors_tensorflow.PARTS, **{part: names for part, names in norms.items() if names}}
    config, weights = authors_tensorflow.read_model(
        contents, _SETTINGS | options.settings, parts, _SCOPES
    )
    # The Jazz Transformer keeps its events in pickles/, beside ckpt/.
    places = (contents.folder, contents.folder.parent / "pickles")
    found = (find_vocabulary(place, EVENT_FILES, nearby=False) for place in places)
    tokenizer = choose_tokenizer(config, options, next(filter(None, found), None))
    return Checkpoint(config, weights, NAME, str(contents.path), "evaluation", tokenizer)


def _norms(contents: Contents, scope: str) -> list[str]:
    """Keras numbers its layers as they are made, so each has a name of its own."""
    pattern = re.compile(rf"(layer_(\d{{1,3}})/{scope}/layer_normalization(_\d+)?)/gamma")
    matches = filter(None, map(pattern.fullmatch, contents.tensors))
    return [match[1] for match in sorted(matches, key=lambda match: int(match[2]))]

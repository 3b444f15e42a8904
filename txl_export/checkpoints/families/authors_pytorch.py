"""kimiyoung/transformer-xl, pytorch/: a model pickled whole, or its bare state dict."""

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.recorded import describe
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import training_tokenizer

NAME = "authors-pytorch"

CONVENTIONS = {"reversed_clusters": True}


def recognises(contents: Contents) -> bool:
    return contents.has("word_emb.") or contents.has("layers.0.dec_attn.")


def load(contents: Contents, options: Options) -> Checkpoint:
    settings, lengths = describe(contents, options, CONVENTIONS)
    config, weights = read_model(Claims(contents), Layout(), settings)
    tokenizer = training_tokenizer(config, options, contents.folder)
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)

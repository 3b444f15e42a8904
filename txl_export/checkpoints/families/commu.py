"""POZAlabs/ComMU-code: the authors' PyTorch model, with a fixed list of music events."""

from txl_export.checkpoints import commu_events
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import authors_pytorch
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import choose_tokenizer

NAME = "commu"

# As it generates. Its checkpoints record no settings.
_SETTINGS = {
    **authors_pytorch.CONVENTIONS,
    "segment_len": 128,
    "mem_len": 4146,
    "same_length": True,
}


def recognises(contents: Contents) -> bool:
    """Only its vocabulary's class gives it away. Without that, --corpus commu gives the events."""
    vocab, bias = contents.extras.get("vocab"), contents.tensors.get("crit.out_layers.0.bias")
    is_its_class = isinstance(vocab, Record) and vocab.name.endswith(".BaseVocab")
    return is_its_class and bias is not None and bias.shape == (len(commu_events.events()),)


def load(contents: Contents, options: Options) -> Checkpoint:
    config, weights = read_model(Claims(contents), Layout(), _SETTINGS | options.settings)
    tokenizer = choose_tokenizer(config, options, commu_events.vocabulary())
    return Checkpoint(config, weights, NAME, str(contents.path), "evaluation", tokenizer)

"""POZAlabs/ComMU-code: the authors' PyTorch model, with a fixed list of music events."""

from txl_export.checkpoints import commu_events
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.families import authors_pytorch
from txl_export.checkpoints.formats.pickles import Record
from txl_export.checkpoints.recorded import describe
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import choose_tokenizer

NAME = "commu"

# Its checkpoints record no settings. The memory is the one that it generates with. The other lengths
# stay those of the authors' family, which read these files first: a change would alter users' scores.
_DEFAULTS = {**authors_pytorch.CONVENTIONS, "pre_norm": False, "mem_len": 4146}


def recognises(contents: Contents) -> bool:
    """Only its vocabulary's class gives it away. Without that, --corpus commu gives the events."""
    vocab, bias = contents.extras.get("vocab"), contents.tensors.get("crit.out_layers.0.bias")
    is_its_class = isinstance(vocab, Record) and vocab.name.endswith(".BaseVocab")
    return is_its_class and bias is not None and bias.shape == (len(commu_events.events()),)


def load(contents: Contents, options: Options) -> Checkpoint:
    settings, lengths = describe(contents, options, _DEFAULTS)
    config, weights = read_model(Claims(contents), Layout(), settings)
    tokenizer = choose_tokenizer(config, options, commu_events.vocabulary())
    lengths = "evaluation" if lengths == "unknown" else lengths
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)

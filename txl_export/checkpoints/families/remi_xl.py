"""YatingMusic/compound-word-transformer, remi-xl: the paper's layer between plain, untied ends."""

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.recorded import describe
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import EVENT_FILES, choose_tokenizer, find_vocabulary

NAME = "remi-xl"

# Its config.yml, for a file that has lost its "model_setting".
_DEFAULTS = {"pre_norm": True, "same_length": True}
_LAYOUT = Layout("", "word_emb.lut.weight", "linear_proj.weight", "linear_proj.bias")


def recognises(contents: Contents) -> bool:
    return contents.has("word_emb.lut.") and contents.has("linear_proj.")


def load(contents: Contents, options: Options) -> Checkpoint:
    settings, lengths = describe(contents, options, _DEFAULTS)
    # Its model keeps these settings and makes no use of them.
    settings = {k: v for k, v in settings.items() if k not in ("d_embed", "div_val")}
    config, weights = read_model(Claims(contents), _LAYOUT, settings)
    tokenizer = choose_tokenizer(config, options, find_vocabulary(contents.folder, EVENT_FILES))
    # It generates with the lengths that it trained with.
    lengths = "evaluation" if lengths == "training" else lengths
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)

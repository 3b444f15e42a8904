"""NVIDIA/DeepLearningExamples: a training state that holds the config and the vocabulary too."""

from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import Contents
from txl_export.checkpoints.recorded import describe
from txl_export.checkpoints.settings import Options
from txl_export.checkpoints.torch_layout import Layout, read_model
from txl_export.checkpoints.vocabulary import choose_tokenizer, training_tokenizer
from txl_export.checkpoints.vocabulary_files import pickled_vocabulary

NAME = "nvidia"

_SINCE_2020 = Layout(
    output_table="crit.out_layers_weights.*",
    output_bias="crit.out_layers_biases.*",
    omits_tied=True,
)


def recognises(contents: Contents) -> bool:
    if contents.has("crit.out_layers_biases."):
        return True
    return "model_config" in contents.extras and contents.has("word_emb.emb_layers.")


def load(contents: Contents, options: Options) -> Checkpoint:
    # The release that renamed the head's tensors also widened the same_length window by one.
    is_old = contents.has("crit.out_layers.")
    conventions = {"reversed_clusters": True, "inclusive_window": not is_old}
    settings, lengths = describe(contents, options, conventions)
    config, weights = read_model(Claims(contents), Layout() if is_old else _SINCE_2020, settings)
    if contents.extras.get("vocab") is not None and options.with_tokenizer and not options.vocab:
        own = pickled_vocabulary(contents.path, contents.extras)
        tokenizer = choose_tokenizer(config, options, own)
    else:
        tokenizer = training_tokenizer(config, options, contents.folder)
    if is_old:
        options.notes.append(
            "This is NVIDIA's layout from before February 2020, with its narrower window."
        )
    return Checkpoint(config, weights, NAME, str(contents.path), lengths, tokenizer)

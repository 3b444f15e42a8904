"""Holds the reference to transformers' own live modules. It runs in that library's environment."""

import torch
import transformers as hf

from txl_export import CheckError, load_checkpoint
from txl_export.workflows.export_checks import check_module

SIZES = {"vocab_size": 50, "d_model": 32, "n_head": 2, "d_inner": 40, "n_layer": 2}


def modules():
    adaptive = {"cutoffs": [20, 30], "div_val": 2, "d_embed": 32, "d_head": 16}
    paper = hf.TransfoXLConfig(**SIZES, **adaptive, mem_len=10, clamp_len=7)
    yield from (hf.TransfoXLLMHeadModel(paper), hf.TransfoXLModel(paper))
    yield hf.XLNetModel(hf.XLNetConfig(**SIZES))  # whose memory has no bound
    yield hf.XLNetForQuestionAnsweringSimple(hf.XLNetConfig(**SIZES, mem_len=12))
    for pooling in "last", "first":
        yield hf.XLNetForSequenceClassification(
            hf.XLNetConfig(**SIZES, mem_len=12, summary_type=pooling)
        )


def checked(module, **overrides):
    checkpoint = load_checkpoint(module, overrides=overrides)
    try:
        return str(check_module(module, checkpoint, checkpoint.config, None).passed)
    except CheckError as error:
        return str(error)


if __name__ == "__main__":
    torch.manual_seed(0)
    for module in modules():
        for name, parameter in module.named_parameters():
            parameter.data = 0.2 * torch.randn(parameter.shape) + name.endswith("norm.weight")
        assert checked(module) == "True", checked(module)
        assert "--set pre_norm=false" in checked(module, pre_norm=True), type(module)

"""Exports tiny random models of published architectures, in a Python that has transformers.

python published.py FOLDER NAME...
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def padded(batch, length):
    return (torch.arange(length) < torch.linspace(length, length / 2, batch)[:, None]).long()


def parakeet():
    encoder = SIZES | {"num_mel_bins": 16, "subsampling_conv_channels": 4, "num_key_value_heads": 2}
    config = hf.ParakeetCTCConfig(
        vocab_size=9, pad_token_id=8, encoder_config=encoder, attn_implementation="eager"
    )
    return hf.ParakeetForCTC(config), lambda b, n: {
        "input_features": torch.randn(b, 8 * n, 16),
        "attention_mask": padded(b, 8 * n),
    }


def conformer():
    convolutions = {
        "conv_dim": (8,),
        "conv_kernel": (4,),
        "conv_stride": (2,),
        "conv_depthwise_kernel_size": 3,
    }
    config = hf.Wav2Vec2ConformerConfig(
        **SIZES,
        **convolutions,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        max_source_positions=500,
        attn_implementation="eager",
    )
    return hf.Wav2Vec2ConformerModel(config), lambda b, n: {
        "input_values": torch.randn(b, 2 * n + 2),
        "attention_mask": padded(b, 2 * n + 2),
    }


def xlnet():
    config = hf.XLNetConfig(
        vocab_size=50, d_model=16, n_layer=2, n_head=2, d_inner=16, use_mems_eval=False
    )
    return hf.XLNetModel(config), lambda b, n: {
        "input_ids": torch.randint(50, (b, n)),
        "attention_mask": padded(b, n).flip(1).float(),
        "token_type_ids": torch.randint(3, (b, n)),
    }


def transformer_xl():
    config = hf.TransfoXLConfig(
        50,
        [],
        d_model=16,
        d_embed=16,
        n_head=2,
        d_head=8,
        d_inner=16,
        div_val=1,
        n_layer=2,
        mem_len=6,
        clamp_len=9,
        same_length=False,
    )
    return hf.TransfoXLModel(config), lambda b, n: {
        "input_ids": torch.randint(50, (b, n)),
        "mems": torch.randn(2, 6, b, 16),
    }


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        given = dict(zip(self.names, inputs, strict=True))
        return self.model(**given | ({"mems": list(given["mems"])} if "mems" in given else {}))[0]


def export(name, folder):
    torch.manual_seed(0)
    model, inputs_for = globals()[name]()
    for parameter in model.parameters():  # large enough for every term to matter
        parameter.data += 0.2 * torch.randn_like(parameter)
    for index, size in enumerate([(2, 11), (3, 7), (1, 40), (2, 401)]):
        arrays = {key: value.numpy() for key, value in inputs_for(*size).items()}
        np.savez(folder / f"{name}-{index}.npz", **arrays)
    sample = inputs_for(2, 11)
    axes = {key: {2: "batch"} if key == "mems" else {0: "batch", 1: "length"} for key in sample}
    free = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]
    exporters = {
        "script": {"dynamo": False, "dynamic_axes": axes, "opset_version": 17},
        "dynamo": {"dynamo": True, "dynamic_shapes": (tuple(free),), "verbose": False},
    }
    if name == "transformer_xl":  # it branches on its mask, which torch.export refuses
        del exporters["dynamo"]
    for exporter, options in exporters.items():
        torch.onnx.export(
            ByPosition(model, list(sample)).eval(),
            tuple(sample.values()),
            folder / f"{name}-{exporter}.onnx",
            input_names=list(sample),
            output_names=["output"],
            **options,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]))

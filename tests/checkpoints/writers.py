"""Writes a tiny checkpoint as each PyTorch family would have saved it."""

import argparse
import json
import sys
import types
import warnings
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

AUTHORS = {"reversed_clusters": True}
NVIDIA = {"reversed_clusters": True, "inclusive_window": True}
HUGGING_FACE = {"zero_start": True}

ADAPTIVE = {"cutoffs": (10, 25), "div_val": 2, "output_projections": ("own", "tied", "tied")}
SHAPES = {
    "plain": {},
    "untied": {"tie_weights": False, "pre_norm": True, "n_heads": 3, "d_head": 7},
    "one-table": {"cutoffs": (10, 25)},
    "projected": {"cutoffs": (10, 25), "d_embed": 12, "output_projections": ("own", "tied", "own")},
    "adaptive": ADAPTIVE,
    "adaptive-untied": {"cutoffs": (10, 25), "div_val": 3, "tie_weights": False},
}
WORDS = ["<eos>", "<unk>", "the", "The", "cat", ".", *(f"w{i}" for i in range(44))]

_RENAMES = {
    "embedding.projections.": "word_emb.emb_projs.",
    "softmax.projections.": "crit.out_projs.",
    "softmax.cluster": "crit.cluster",
    "attention.position": "dec_attn.r_net",
    "attention.output": "dec_attn.o_net",
    "feed_forward.expand": "pos_ff.CoreNet.0",
    "feed_forward.contract": "pos_ff.CoreNet.3",
    "feed_forward.norm": "pos_ff.layer_norm",
    ".norm.": ".dec_attn.layer_norm.",
    "inv_freq": "pos_emb.inv_freq",
}


def assert_same(loaded, original):
    assert loaded.config == original.config
    assert loaded.weights.keys() == original.weights.keys()
    for name, tensor in loaded.weights.items():
        assert tensor.dtype == torch.float32
        assert tensor.is_contiguous()
        assert torch.equal(tensor, original.weights[name]), name


def authors_state(checkpoint):
    config, weights = checkpoint.config, checkpoint.weights
    state = {
        name.replace(ours, theirs): tensor
        for name, tensor in weights.items()
        for ours, theirs in _RENAMES.items()
        if ours in name and not (ours == ".norm." and "feed_forward" in name)
    }
    for i in range(config.n_layers):
        parts = [weights[f"layers.{i}.attention.{part}.weight"] for part in ("query", "key_value")]
        state[f"layers.{i}.dec_attn.qkv_net.weight"] = torch.cat(parts)
    for i in range(len(config.tables)):
        table = state[f"word_emb.emb_layers.{i}.weight"] = weights[f"embedding.tables.{i}"]
        state[f"crit.out_layers.{i}.weight"] = weights.get(f"softmax.tables.{i}", table)
        state[f"crit.out_layers.{i}.bias"] = weights[f"softmax.biases.{i}"]
    for i, kind in enumerate(config.output_projections):
        if kind == "tied":
            state[f"crit.out_projs.{i}"] = state[f"word_emb.emb_projs.{config.table_of(i)}"]
    return state | {"r_w_bias": weights["content_bias"][0], "r_r_bias": weights["position_bias"][0]}


def upstream_config(config):
    same_name = ("d_model", "d_embed", "d_head", "d_inner", "div_val", "mem_len", "clamp_len")
    return {name: getattr(config, name) for name in same_name} | {
        "n_token": config.vocab_size,
        "n_layer": config.n_layers,
        "n_head": config.n_heads,
        "cutoffs": list(config.cutoffs),
        "tie_weight": config.tie_weights,
        "tie_projs": [kind == "tied" for kind in config.output_projections],
        "pre_lnorm": config.pre_norm,
        "tgt_len": config.segment_len,
        "same_length": config.same_length,
        "ext_len": 0,
        "attn_type": 0,
        "sample_softmax": -1,
        "dropout": 0.1,
    }


@contextmanager
def lost_source(module="mem_transformer"):
    """Makes classes that can be pickled now, and can't be imported afterwards."""
    source = types.ModuleType(module)

    def make(name, base=object, **attributes):
        if not hasattr(source, name):
            setattr(source, name, type(name, (base,), {"__module__": module}))
        instance = getattr(source, name)()
        vars(instance).update(attributes)
        return instance

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setitem(sys.modules, module, source)
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")
        yield make


def write_module(path, checkpoint, *, zipped=False, edit=lambda model: model, **attributes):
    config = checkpoint.config
    recorded = upstream_config(config) | attributes
    for name in ("cutoffs", "div_val", "pre_lnorm", "tie_weight", "tie_projs", "d_inner"):
        del recorded[name]  # the authors' top module keeps none of these
    with lost_source() as make:
        model, parameters = make("MemTransformerLM", nn.Module, **recorded), {}
        for name, tensor in authors_state(checkpoint).items():
            *parents, leaf = name.split(".")
            module = model
            for parent in parents:
                if parent not in module._modules:
                    module.add_module(parent, make("Part", nn.Module))
                module = module._modules[parent]
            if leaf == "inv_freq":
                module.register_buffer(leaf, tensor)
            else:
                module._parameters[leaf] = parameters.setdefault(id(tensor), nn.Parameter(tensor))
        model.word_emb.cutoffs = [*config.cutoffs, config.vocab_size]
        model.word_emb.div_val = config.div_val
        for layer in model.layers.children():
            layer.dec_attn.pre_lnorm = config.pre_norm
            layer.pos_ff.CoreNet.add_module("1", nn.ReLU())
        torch.save(edit(model), path, _use_new_zipfile_serialization=zipped)
    return path


def write_corpus(path, symbols=WORDS, dataset="wt103", *, lower_case=False, n_tokens=10):
    with lost_source("data_utils") as make:
        vocab = make("Vocab", idx2sym=symbols, lower_case=lower_case, delimiter=None)
        corpus = make("Corpus", dataset=dataset, vocab=vocab, train=torch.arange(n_tokens))
        torch.save(corpus, path, _use_new_zipfile_serialization=False)
    return path


def nvidia_state(checkpoint):
    config, state = checkpoint.config, authors_state(checkpoint)
    for i in range(len(config.tables)):
        state[f"crit.out_layers_biases.{i}"] = state.pop(f"crit.out_layers.{i}.bias")
        table = state.pop(f"crit.out_layers.{i}.weight")
        if not config.tie_weights:
            state[f"crit.out_layers_weights.{i}"] = table
        if config.embed_projections[i]:
            state[f"crit.shared_out_projs.{i}"] = state[f"word_emb.emb_projs.{i}"]
    for i, kind in enumerate(config.output_projections):
        if kind == "tied":
            del state[f"crit.out_projs.{i}"]
    return state


def write_nvidia(path, checkpoint, *, state=nvidia_state, dataset="wt103", gpt2=None):
    with lost_source("vocabulary") as make:
        vocab = make("Vocab", idx2sym=WORDS, lower_case=dataset == "ptb")
        if gpt2:
            vocab = make("OpenAIVocab", tokenizer=make("GPT2Tokenizer", **gpt2))
        saved = {
            "args": argparse.Namespace(dataset=dataset, work_dir=path.parent),
            "model_config": upstream_config(checkpoint.config) | {"dtype": None},
            "model_state": state(checkpoint),
            "optimizer_state": {"state": {0: {"exp_avg": torch.ones(3)}}},
            "rng_states": [torch.get_rng_state()[:16].clone()],
            "vocab": vocab,
        }
        torch.save(saved, path)
    return path


def write_hugging_face(folder, checkpoint, *, safe=True, shards=1, head=True, **changes):
    config, state = checkpoint.config, authors_state(checkpoint)
    for ours, theirs in (("content_bias", "r_w_bias"), ("position_bias", "r_r_bias")):
        shared = state.pop(theirs) if config.untied_biases else state[theirs]
        for i in range(config.n_layers):
            bias = checkpoint.weights[ours][i] if config.untied_biases else shared
            state[f"layers.{i}.dec_attn.{theirs}"] = bias
    body = {name: t for name, t in state.items() if not name.startswith("crit.")}
    if head:
        crit = {name: t for name, t in state.items() if name not in body}
        body = {f"transformer.{name}": t for name, t in body.items()} | crit
    if safe:  # a tied tensor is kept under its first name only
        first = {id(t): name for name, t in reversed(body.items())}
        body = {name: body[name].clone() for name in first.values()}
    save, stem, suffix = (
        (save_file, "model", "safetensors") if safe else (torch.save, "pytorch_model", "bin")
    )
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"{stem}-{i + 1:05d}-of-{shards:05d}.{suffix}" for i in range(shards)]
    files = files if shards > 1 else [f"{stem}.{suffix}"]
    shard_of = {name: files[i % shards] for i, name in enumerate(body)}
    for file in files:
        save({name: t for name, t in body.items() if shard_of[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    recorded = upstream_config(config) | {
        "model_type": "transfo-xl",
        "untie_r": config.untied_biases,
        "layer_norm_epsilon": config.norm_eps,
        "tie_word_embeddings": config.tie_weights,
    }
    (folder / "config.json").write_text(json.dumps(recorded | changes))
    return folder

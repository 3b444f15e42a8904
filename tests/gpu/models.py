"""Tiny models of every kind, and a way to hold a GPU backend to ONNX Runtime on the CPU."""

import functools
import os
from dataclasses import replace
from unittest import mock

import numpy as np

from tests.bundles import scratch_folder
from tests.fused.running import tame_checkpoint
from tests.tiny import AGENT, FORK, XLNET
from txl_export import export_bundle
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.contract import ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS
from txl_export.bundle.manifest import Source
from txl_export.export.weights import write_model
from txl_export.machine.onnx_runtime import load_onnxruntime
from txl_export.streams.registry import open_backend

# `make test-kernels` sets this, and adds the cases that take too long for every run.
EVERY_CASE = bool(os.environ.get("TXL_EVERY_KERNEL"))

_TOKENIZER = {"tokenizer_inputs": (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS)}
MODELS = {
    "plain": {},
    "tails": {"vocab_size": 300, "cutoffs": (150, 170)},
    # Projections of two widths, and a cluster that has none.
    "projected": {
        "vocab_size": 61,
        "cutoffs": (11, 30),
        "div_val": 2,
        "embed_projections": (False, True, True),
        "output_projections": ("none", "tied", "own"),
    },
    # Tables that are large enough to be quantized, and sizes that all need padding.
    "odd": {
        "vocab_size": 2100,
        "cutoffs": (1025, 1030),
        "d_model": 50,
        "d_inner": 70,
        "n_layers": 1,
    },
    # At these sizes TensorRT treats the products as it does a real model's. A ring has room for 19.
    "wide": {
        "vocab_size": 9000,
        "cutoffs": (4001,),
        "n_layers": 1,
        "d_model": 128,
        "d_head": 64,
        "d_inner": 150,
        "same_length": False,
    },
    "heads of 41": {"d_head": 41, "pre_norm": True, "zero_start": True, "same_length": False},
    "fork": FORK,
    "two norms": {"final_norm": True},
    "hidden memory": {"memory": "hidden", "d_model": 34},
    "pre-norm hidden memory": FORK | {"memory": "hidden", "zero_start": True},
    "vectors": {"input": "embeddings", "output": "hidden", "d_model": 34},
    "agent": AGENT,
    "xlnet": XLNET | _TOKENIZER,
    "xlnet without memory": XLNET | _TOKENIZER | {"mem_len": 0},
    "xlnet without types": XLNET | {"mem_len": 0, "tokenizer_inputs": (INPUT_IDS, ATTENTION_MASK)},
    "xlnet with hidden memory": XLNET | {"memory": "hidden"},
}
# In nats, and on hidden states of about 1. int8 and int4 are held to the same rounded weights.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 2e-1, "int8": 2e-2, "int4": 2e-2}


def cases(quick, every):
    """The cases of every run, and then the others if they are asked for."""
    return list(dict.fromkeys([*quick, *every] if EVERY_CASE else quick))


@functools.cache
def checkpoint_of(model):
    choices = ("memory", "input", "output", "tokenizer_inputs")
    return tame_checkpoint(**{k: v for k, v in MODELS[model].items() if k not in choices})


@functools.cache
def bundle_of(model="plain", precision="fp32"):
    checkpoint, folder = checkpoint_of(model), scratch_folder()
    if model == "plain":  # with the recording that parity needs
        return export_bundle(
            checkpoint, folder, max_segment_len=8, precision=precision, target="onnx"
        ).bundle
    contract = replace(Contract.default(checkpoint.config), max_segment_len=8, precision=precision)
    contract = replace(contract, **{k: v for k, v in MODELS[model].items() if k in vars(contract)})
    write_model(checkpoint.model(), contract, checkpoint.fingerprint(), folder, "onnx")
    source = Source("txl-export", "tiny", checkpoint.fingerprint(), "given")
    return Bundle.seal(folder, contract, source)


def on_the_cpu(bundle):
    """Left to itself, ONNX Runtime would round a quantized model's activations to int8 too."""
    if bundle.contract.precision not in ("int8", "int4"):
        return open_backend(bundle, "onnxruntime", threads=1)
    options = load_onnxruntime().SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    with mock.patch("onnxruntime.SessionOptions", return_value=options):
        return open_backend(bundle, "onnxruntime-whole", threads=1)


def assert_follows_the_cpu(backend, bundle, lengths=(8, 7, 1, 8), streams=3, seed=0):
    """Steps ragged batches whose members change, with a fork and a restore half way."""
    contract, random = bundle.contract, np.random.default_rng(seed)
    cpu, atol = on_the_cpu(bundle), TOLERANCES[contract.precision]
    pools = backend.pool, cpu.pool
    reads_all = EVERY_CASE or contract.precision == "fp32"  # it takes a kernel of its own
    slots = [[pool.take() for _ in range(streams)] for pool in pools]
    for step, length in enumerate(lengths):
        if step == len(lengths) // 2:
            for pool, own in zip(pools, slots, strict=True):
                own[0], own[-1] = pool.fork(own[1]), pool.take(pool.memory(own[0]))
        rows = random.permutation(streams)[: max(2, streams - step % 2)].tolist()
        shape, valid = (len(rows), length), random.integers(0, length + 1, len(rows))
        valid[rows.index(1) if 1 in rows else 0] = valid[0] = length
        segment, targets = random.integers(0, max(contract.config.vocab_size, 1), (2, *shape))
        if contract.input == "embeddings":
            segment = random.normal(size=(*shape, contract.input_width)).astype(np.float32)
        types = random.integers(0, 2, shape) if contract.takes_token_types else None
        got, wanted = (
            pool.step([own[row] for row in rows], segment, valid, targets, types)
            for pool, own in zip(pools, slots, strict=True)
        )
        real = np.arange(length) < valid[:, None]
        reads = [lambda p, real=real: p.hidden()[real]] * (
            backend.gives_hidden and cpu.gives_hidden
        )
        if contract.output == "log_probs":
            reads.append(lambda p: p.nll())
        if contract.output == "log_probs" and step == len(lengths) - 1 and reads_all:
            reads.append(lambda p: p.log_probs(0, slice(None, None, -2)))
        for read in reads:
            np.testing.assert_allclose(read(got), read(wanted), rtol=0, atol=atol, equal_nan=False)
    for row in range(streams):
        got, wanted = (pool.memory(own[row]) for pool, own in zip(pools, slots, strict=True))
        assert got.seen == wanted.seen
        np.testing.assert_allclose(got.tensors, wanted.tensors, rtol=0, atol=atol, equal_nan=False)

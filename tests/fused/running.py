"""Models that reach every branch of the kernels, and a way to run them beside the reference."""

import functools

import numpy as np
import torch

from tests.bundles import scratch_folder
from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint
from txl_export import Bundle
from txl_export.backends.cpu.backend import FusedBackend
from txl_export.backends.cpu.binding import instruction_sets
from txl_export.bundle import Contract
from txl_export.bundle.manifest import Source
from txl_export.export.weights import write_model

INSTRUCTION_SETS = instruction_sets()
LONGEST = 29
# Relative errors that each format's rounding explains: a few times 2^-11, 2^-8 and 1/255.
ROUNDING = {"fp32": 1e-5, "fp16": 3e-3, "bf16": 3e-2, "int8": 3e-2}
SHAPES = {
    "paper": {"d_model": 64, "d_head": 64, "d_inner": 130, "mem_len": 100, "clamp_len": 70},
    "odd": {
        "d_model": 50,
        "d_head": 41,
        "n_heads": 3,
        "d_inner": 70,
        "pre_norm": True,
        "mem_len": 37,
        "clamp_len": -1,
        "same_length": False,
        "zero_start": True,
        "vocab_size": 2300,
        "cutoffs": (1100, 1200),
        "div_val": 2,
    },
    "deep-products": {"d_inner": 4200, "n_layers": 1, "n_heads": 1, "d_head": 80},
    "fork": FORK,
    "xlnet": XLNET,
    "agent": AGENT,
}


def tame_checkpoint(**config):
    """Wide layers get smaller weights, so that they don't amplify rounding."""
    checkpoint = tiny_checkpoint(**config)
    for tensor in checkpoint.weights.values():
        if tensor.ndim == 2:
            tensor *= min(1, (16 / tensor.shape[1]) ** 0.5)
    return checkpoint


def unchecked_bundle(checkpoint, precision="fp32", max_segment_len=LONGEST):
    """Without export's own parity check, which would hide a fault from the test that is after it."""
    folder, default = scratch_folder(), Contract.default(checkpoint.config)
    contract = Contract(
        checkpoint.config, max_segment_len, "kv", precision, default.input, default.output
    )
    write_model(checkpoint.model(), contract, checkpoint.fingerprint(), folder)
    return Bundle.seal(
        folder, contract, Source("txl-export", "tiny", checkpoint.fingerprint(), "given")
    )


@functools.cache
def shaped(shape, precision="fp32"):
    checkpoint = tame_checkpoint(**SHAPES[shape])
    return unchecked_bundle(checkpoint, precision), checkpoint


def pieces_for(contract, lengths, seed=0):
    """(inputs, token types) for segments of these lengths."""
    random, config = np.random.default_rng(seed), contract.config
    return [
        (
            random.integers(config.vocab_size, size=n)
            if contract.input == "tokens"
            else random.standard_normal((n, contract.input_width), np.float32),
            random.integers(3, size=n) if config.token_types else None,
        )
        for n in lengths
    ]


def long_stream(contract):
    """Every tile height, and enough tokens to wrap the ring."""
    return pieces_for(contract, [*range(1, 8), LONGEST, 13, 1, LONGEST, LONGEST, 1, 1, LONGEST])


@torch.no_grad()
def reference_states(model, pieces):
    memory, states = None, []
    for inputs, types in pieces:
        types = None if types is None else torch.tensor(types)[None]
        hidden, memory = model(torch.tensor(inputs)[None], memory, types)
        states.append(hidden[0].numpy())
    return np.concatenate(states)


@functools.cache
def truth(shape):
    bundle, checkpoint = shaped(shape)
    return reference_states(checkpoint.model(), long_stream(bundle.contract))


def step_rows(pool, slots, pieces):
    """One ragged step. Gives each row's hidden states."""
    lengths = np.array([len(inputs) for inputs, _ in pieces])

    def stacked(parts):
        rows = np.zeros((len(parts), max(1, lengths.max()), *parts[0].shape[1:]), parts[0].dtype)
        for row, part in zip(rows, parts, strict=True):
            row[: len(part)] = part
        return rows

    inputs, types = zip(*pieces, strict=True)
    types = None if types[0] is None else stacked(types)
    hidden = pool.step(slots, stacked(inputs), lengths, None, types).hidden()
    return [row[:n] for row, n in zip(hidden, lengths, strict=True)]


def fused_states(bundle, pieces, threads=1, memory=None, instruction_set=None):
    pool = FusedBackend(bundle, threads, memory, instruction_set).pool
    slot = pool.take()
    return np.concatenate([step_rows(pool, [slot], [piece])[0] for piece in pieces])


def relative_error(got, wanted):
    return np.sqrt(np.square(got - wanted).mean() / wanted.var())

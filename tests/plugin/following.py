"""Holds a GPU backend's pool and head to ONNX Runtime's on the CPU."""

import numpy as np

from txl_export.streams.registry import open_backend

# Three clusters with projections of two widths, and one that isn't a multiple of anything.
ADAPTIVE = {"vocab_size": 61, "cutoffs": (11, 30), "div_val": 2, "d_embed": 24}


def assert_follows_the_cpu(backend, bundle, lengths, streams=3, seed=0, atol=1e-4):
    """Ragged batches whose members change, with a fork and a restore half way."""
    contract, random = bundle.contract, np.random.default_rng(seed)
    pools = backend.pool, open_backend(bundle, "onnxruntime", threads=1).pool
    slots = [[pool.take() for _ in range(streams)] for pool in pools]
    for turn, length in enumerate(lengths):
        if turn == len(lengths) // 2:
            for pool, own in zip(pools, slots, strict=True):
                own[0], own[-1] = pool.fork(own[1]), pool.take(pool.memory(own[0]))
        rows = random.permutation(streams)[: random.integers(2, streams + 1)].tolist()
        shape, valid = (len(rows), length), random.integers(0, length + 1, len(rows))
        valid[0] = length
        segment, targets = random.integers(0, max(contract.config.vocab_size, 1), (2, *shape))
        if contract.input == "embeddings":
            segment = random.normal(size=(*shape, contract.input_width)).astype(np.float32)
        types = random.integers(0, 2, shape) if contract.config.token_types else None
        got, wanted = (
            pool.step([own[row] for row in rows], segment, valid, targets, types)
            for pool, own in zip(pools, slots, strict=True)
        )
        real = np.arange(length) < valid[:, None]
        reads = [lambda p, real=real: p.hidden()[real]] * backend.gives_hidden
        if contract.output == "log_probs":
            reads.append(lambda p: p.nll())
        if contract.output == "log_probs" and turn == len(lengths) - 1:
            reads.append(lambda p: p.log_probs(0, slice(None, None, -2)))
            reads.append(lambda p: p.next_token(0).log_probs())
        for read in reads:
            np.testing.assert_allclose(read(got), read(wanted), rtol=0, atol=atol)
    for row in range(streams):
        got, wanted = (pool.memory(own[row]) for pool, own in zip(pools, slots, strict=True))
        assert got.seen == wanted.seen
        np.testing.assert_allclose(got.tensors, wanted.tensors, rtol=0, atol=atol)

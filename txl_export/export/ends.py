"""The deployment form of what comes before the first layer and after the last."""

from txl_export.export.addresses import Addresses
from txl_export.export.deployment import activate, norm
from txl_export.export.symbol import FLOAT, Symbol, Symbols, concat, where
from txl_export.model import Dense, ModelConfig


def first_values(config: ModelConfig, segment: Symbol, at: Addresses, w: Symbols) -> Symbol:
    """[batch * length, d_model], from ids or from vectors."""
    if segment.dtype != FLOAT:
        return _embed(config, segment, at, w).reshape(-1, config.d_model)
    rows = where(at.valid.unsqueeze(2), segment, 0.0).reshape(-1, config.input_width)
    return _chain(rows, config.input_layers, w, "input")


def last_values(config: ModelConfig, x: Symbol, w: Symbols) -> Symbol:
    """[batch * length, hidden_width], from the last layer's output."""
    x = norm(config, x, w, "final") if config.final_norm else x
    return _chain(x, config.output_layers, w, "output")


def cluster(index: int, hidden: Symbol, w: Symbols) -> Symbol:
    """Log-probabilities within a cluster, for [rows, d_model]. The head ends with the tails' totals."""
    hidden = hidden.to(w[f"head_table_{index}"].dtype)
    if f"head_projection_{index}" in w:
        hidden = hidden @ w[f"head_projection_{index}"]
    logits = hidden.op("Gemm", w[f"head_table_{index}"], w[f"head_bias_{index}"], transB=1)
    if index == 0 and "tails_table" in w:
        tails = hidden.op("Gemm", w["tails_table"], w["tails_bias"], transB=1)
        logits = concat([logits, tails], axis=-1)
    return logits.to(FLOAT).op("LogSoftmax", axis=-1)


def cluster_width(config: ModelConfig, index: int) -> int:
    return len(config.clusters[index]) + (0 if index else len(config.cutoffs))


def distribution(config: ModelConfig, rows: Symbol, at: Addresses, w: Symbols) -> Symbol:
    """Log-probabilities of the whole vocabulary, [batch, length, vocab_size], for [rows, d_model]."""
    # The parts are reshaped, not the whole: a runtime copies a reshape that is a graph's output.
    head, *tails = (
        cluster(i, rows, w).reshape(at.batch, at.length, cluster_width(config, i))
        for i in range(len(config.clusters))
    )
    if not tails:
        return head
    shortlist = config.cutoffs[0]
    tails = [tail + head.slice(2, shortlist + i, shortlist + i + 1) for i, tail in enumerate(tails)]
    return concat([head.slice(2, 0, shortlist), *tails], axis=-1)


def _embed(config: ModelConfig, tokens: Symbol, at: Addresses, w: Symbols) -> Symbol:
    # ONNX wraps a negative index. Send it past the end instead, where a runtime reports it.
    tokens = where(at.valid, where(tokens < 0, tokens.like(config.vocab_size), tokens), 0)
    embedded = []
    for i, ids in enumerate(config.clusters):
        offsets = tokens.op("Clip", ids.start, *([ids.stop - 1] if i < len(config.cutoffs) else []))
        rows = w[f"embed_table_{i}"].op("Gather", offsets - ids.start if i else offsets, axis=0)
        if f"embed_projection_{i}" in w:
            rows = rows.reshape(-1, config.width_of(i)) @ w[f"embed_projection_{i}"].transpose(1, 0)
            rows = rows.reshape(at.batch, at.length, config.d_model)
        embedded.append(rows.to(FLOAT))
    chosen = embedded[0]
    for cutoff, rows in zip(config.cutoffs, embedded[1:], strict=True):
        chosen = where((tokens >= cutoff).unsqueeze(2), rows, chosen)
    return chosen * config.d_model**0.5 if config.scale_embeddings else chosen


def _chain(rows: Symbol, layers: list[Dense], w: Symbols, end: str) -> Symbol:
    side = layers[-1].side if len(layers) > 1 else 0
    x = rows.slice(1, 0, layers[0].inputs) if side else rows
    for i, dense in enumerate(layers):
        if side and dense.side:
            x = concat([x, rows.slice(1, layers[0].inputs, layers[0].inputs + side)], axis=1)
        x = activate(x @ w[f"{end}_{i}"] + w[f"{end}_{i}_bias"], dense.activation)
    return x

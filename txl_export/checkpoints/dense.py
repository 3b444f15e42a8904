"""The dense layers that a map puts in place of the embedding or the softmax."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from txl_export.checkpoints.claims import Claims, Plan, Reader, joined
from txl_export.checkpoints.name_map import Step
from txl_export.checkpoints.settings import Settings
from txl_export.model import Dense, ModelConfig


def sizes(claims: Claims, settings: Settings) -> Settings:
    names, found = claims.name_map, Settings()
    for end, steps in (("input", names.inputs), ("output", names.outputs)):
        if steps:
            found[f"{end}_widths"] = [sum(_widths(claims, step)) for step in steps]
            found[f"{end}_activations"] = [step.activation for step in steps]
    if names.inputs is not None:
        found |= {"vocab_size": 0, "cutoffs": []}
    if names.inputs:
        first = claims.shape_of(claims.weight_of(names.inputs[0].layers[0]), rank=2)[1]
        side = settings.get("side_inputs", 0) if len(names.inputs) > 1 else 0
        found["d_input"] = first + side if isinstance(side, int) else first
    if names.outputs and names.output_names:
        found["output_names"] = list(names.output_names)
        found["output_sizes"] = _widths(claims, names.outputs[-1])
    return found


def claim(claims: Claims, config: ModelConfig) -> Plan:
    names = claims.name_map
    inputs = _claim_chain(claims, "inputs", names.inputs or (), config.input_layers)
    return inputs | _claim_chain(claims, "outputs", names.outputs or (), config.output_layers)


def _claim_chain(claims: Claims, end: str, steps: Sequence[Step], layers: list[Dense]) -> Plan:
    plan: Plan = {}
    for i, (step, dense) in enumerate(zip(steps, layers, strict=False)):
        widths = _widths(claims, step)
        apart = step.continues_branches
        sources = _widths(claims, steps[i - 1]) if apart else [dense.inputs] * len(widths)
        weights, biases = [], list[Reader]()
        for layer, width, source in zip(step.layers, widths, sources, strict=True):
            weights.append(claims.claim(claims.weight_of(layer), shape=(width, source)))
            bias = claims.bias_of(layer)
            has_bias = bias in claims
            biases.append(
                claims.claim(bias, shape=[width]) if has_bias else partial(torch.zeros, width)
            )
        whole = partial(_diagonal, weights) if apart else joined(weights, dense.outputs, -1)
        plan |= {f"{end}.{i}.weight": whole, f"{end}.{i}.bias": joined(biases, -1)}
    return plan


def _diagonal(blocks: list[Reader]) -> Tensor:
    return torch.block_diag(*(read() for read in blocks))


def _widths(claims: Claims, step: Step) -> list[int]:
    return [claims.shape_of(claims.weight_of(layer), rank=2)[0] for layer in step.layers]

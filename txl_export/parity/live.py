"""The PyTorch reference, run side by side with a backend."""

import functools
from collections.abc import Iterator

import torch

from txl_export.backends import Prediction
from txl_export.backends.eager import EagerBackend
from txl_export.bundle import Contract, Memory
from txl_export.bundle.memory import Floats, Ints
from txl_export.model.reference import TransformerXL
from txl_export.model.reference.model import Layer
from txl_export.parity.expected import Expected, by_layer
from txl_export.parity.scenario import Scenario


def as_backend(model: TransformerXL, contract: Contract) -> EagerBackend:
    return EagerBackend(model, contract, torch.get_num_threads())


@torch.inference_mode()
def in_form(model: TransformerXL, contract: Contract, memory: Memory) -> Memory:
    """The reference's hidden-state memory, as the contract's form holds it."""
    if contract.memory == "hidden":
        return memory
    config, tensors = model.config, []
    for layer, states in zip(model.layers, memory.tensors, strict=True):
        assert isinstance(layer, Layer)
        hidden = torch.tensor(states)
        if config.pre_norm:
            hidden = layer.norm(hidden) - layer.norm.bias  # measured from a zero state
        projected = layer.attention.key_value(hidden).unflatten(
            1, (2, config.n_heads, config.d_head)
        )
        tensors += list(projected.permute(1, 2, 0, 3).numpy())
    return Memory(memory.seen, tensors)


@torch.inference_mode()
def reference_outputs(
    model: TransformerXL, contract: Contract, prediction: Prediction, row: int, positions: slice
) -> Floats:
    """By the reference's own softmax, so that backends share no code with it."""
    hidden = prediction.hidden()[row, positions]
    if contract.output == "hidden":
        return hidden
    return model.softmax.log_probs(torch.from_numpy(hidden)).numpy()


class LiveSegment(Expected):
    def __init__(
        self,
        model: TransformerXL,
        contract: Contract,
        memories: list[Memory],
        prediction: Prediction,
    ) -> None:
        self.model, self._contract, self._prediction = model, contract, prediction
        self.hidden_memories = memories
        self.nll = prediction.nll() if contract.output == "log_probs" else None

    @functools.cached_property
    def after(self) -> list[Memory]:
        return [in_form(self.model, self._contract, memory) for memory in self.hidden_memories]

    def outputs(self, row: int, positions: slice) -> tuple[Floats, Ints, None]:
        values = reference_outputs(self.model, self._contract, self._prediction, row, positions)
        return values, values.argmax(-1), None

    def memory(self, row: int) -> list[Floats]:
        return self.view(self.after[row])

    def view(self, memory: Memory) -> list[Floats]:
        return by_layer(self._contract, memory)


def run_reference(
    model: TransformerXL, contract: Contract, scenario: Scenario, *, one_step: bool = True
) -> Iterator[LiveSegment]:
    """With `one_step`, each segment also carries the memory that went into it."""
    rows = scenario.lengths.shape[1]
    pool = as_backend(model, contract).pool
    slots, before = [pool.take() for _ in range(rows)], [Memory.fresh(contract)] * rows
    for segment in scenario.segments(contract):
        prediction = segment.feed(slots)
        expected = LiveSegment(model, contract, list(map(pool.memory, slots)), prediction)
        if one_step:
            expected.before, before = before, expected.after
        yield expected

"""Calls the user's live module, as its signature asks, for outputs to hold the reference to."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from txl_export.bundle import Contract
from txl_export.model.reference import TransformerXL
from txl_export.parity.against import OwnOutputs
from txl_export.parity.scenario import Scenario, random_ids

_LONGEST_SEGMENT, _MOST_TOKENS = 64, 8192


def record_module(module: nn.Module, contract: Contract, pooling: str = "last") -> OwnOutputs:
    """Runs one stream, long enough to refill the memory. Whatever the module raises is passed on.

    `pooling` says which position a classifier's one answer for a segment belongs to.
    """
    config = contract.config
    length = min(max(config.segment_len, 2), _LONGEST_SEGMENT)
    count = min(config.mem_len, _MOST_TOKENS) // length + 3
    ids = random_ids(contract, np.random.default_rng(0), count * length + 1)[None]
    (stream,) = Scenario(ids[None], np.array([[count * length]])).segments(contract)
    arrays = stream.inputs, stream.targets, stream.token_types
    parts = ([None] * count if a is None else torch.tensor(a).split(length, 1) for a in arrays)
    with _ready(module) as ready, torch.no_grad():
        call, memory, steps = _Call(ready, contract), None, []
        for inputs, targets, types in zip(*parts, strict=True):
            step, memory = call(inputs, targets, types, memory if config.mem_len else None)
            steps.append(step.float().numpy())
    count_answered = steps[0].shape[1]
    if count_answered < length and pooling not in ("first", "last"):
        raise ValueError(f"it gives only the {pooling} of its positions' outputs")
    values = np.zeros((count, length, steps[0].shape[-1]), np.float32)
    known = np.zeros(values.shape, bool)
    answered = np.s_[:, :count_answered] if pooling == "first" else np.s_[:, -count_answered:]
    values[answered], known[answered] = np.concatenate(steps), True
    shape, types = (1, count * length, -1), stream.token_types if call.types_keyword else None
    given = values.reshape(shape), known.reshape(shape), length, types
    return OwnOutputs(f"the {type(module).__name__} module", stream.inputs, stream.targets, *given)


class _Call:
    """Gives a segment's losses or outputs as [1, positions, width], and the memory."""

    def __init__(self, module: nn.Module, contract: Contract) -> None:
        self._module, self._contract = module, contract
        parameters = inspect.signature(module.forward).parameters
        self._names = list(parameters)
        self._spreads_memory = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        self._takes_targets = self._names[1:2] in (["target"], ["targets"])
        self.types_keyword = min({"token_type_ids", "token_types"} & {*parameters}, default=None)
        self._time_first = self._takes_targets
        if not self._takes_targets and "input_ids" not in parameters:
            self._time_first = self._reads_down_the_first_axis()

    def __call__(self, inputs: Any, targets: Any, types: Any, memory: Any) -> tuple[Tensor, Any]:
        wanted = targets.T if self._time_first and targets is not None else targets
        inputs = inputs.transpose(0, 1) if self._time_first else inputs
        results = self._forward(inputs, wanted, types, memory)
        if self._takes_targets and targets is not None:
            values = results.pop(0).reshape(1, targets.shape[1], 1)
        elif isinstance(self._module, TransformerXL) and targets is not None:
            values = self._module.softmax.nll(results.pop(0), targets)[..., None]
        else:
            values = self._take_outputs(results, inputs.shape[:2])
            if targets is not None:
                values = -values.log_softmax(-1).gather(-1, targets[..., None])
        if self._spreads_memory:
            nested = len(results) == 1 and isinstance(results[0], list | tuple)
            return values, results[0] if nested else results
        memory = results[0] if results else None
        if "use_mems" in self._names and not self._module.config.mem_len:  # type: ignore[union-attr]
            # XLNet's memory then grows without bound, which no bundle's does.
            memory = [states[-self._contract.config.mem_len :] for states in memory or []]
        return values, memory

    def _forward(self, inputs: Tensor, targets: Any, types: Any, memory: Any) -> list[Any]:
        arguments: list[Any] = [inputs, targets] if self._takes_targets else [inputs]
        keywords: dict[str, Any] = {"use_mems": True} if "use_mems" in self._names else {}
        if self.types_keyword and types is not None:
            keywords[self.types_keyword] = types
        if self._spreads_memory:
            arguments += memory or []
        elif name := next((n for n in ("mems", "memory") if n in self._names), None):
            keywords[name] = memory
        else:
            arguments.append(memory)
        result = self._module(*arguments, **keywords)
        return _flattened(result)

    def _take_outputs(self, results: list[Any], leading: torch.Size) -> Tensor:
        """Takes the first results, such as logits and then a value, up to the width that is exported."""
        wanted, parts = self._contract.output_width, list[Tensor]()
        while (width := sum(part.shape[-1] for part in parts)) < wanted and results:
            if not isinstance(part := results.pop(0), Tensor):
                results[:0] = _flattened(part)
            elif part.shape == (1, wanted) and "input_ids" in self._names:
                parts.append(part[None])
            elif part.shape[:2] == leading:
                parts.append(part.reshape(1, leading.numel(), -1))
            else:
                break
        if width != wanted:
            raise ValueError(f"it gives {width} values at each position, not {wanted}")
        return torch.cat(parts, dim=-1)

    def _reads_down_the_first_axis(self) -> bool:
        """In a square input, the first element affects only its own stream's next output."""
        ids = np.zeros((2, 2, 3), np.int64)
        ids[1, 0, 0] = 1
        before, after = (
            self._forward(torch.tensor(segment.inputs), None, None, None)[0]
            for segment in Scenario(ids, np.full((2, 2), 2)).segments(self._contract)
        )
        while not isinstance(before, Tensor):
            before, after = _flattened(before)[0], _flattened(after)[0]
        change = (after - before).abs()
        return bool(change[1, 0].max() > change[0, 1].max())


def _flattened(result: Any) -> list[Any]:
    """Opens one level of a tuple or a mapping."""
    result = result.values() if isinstance(result, Mapping) else result
    return [result] if isinstance(result, Tensor) else list(result)


@contextmanager
def _ready(module: nn.Module) -> Iterator[nn.Module]:
    """Yields it in eval mode, in fp32 and on the CPU. The user's module ends as it began."""
    if any((p.dtype, p.device.type) != (torch.float32, "cpu") for p in module.parameters()):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    with ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
            if "keep_order" in inspect.signature(part.forward).parameters:
                undo.enter_context(part.register_forward_pre_hook(_keep_order, with_kwargs=True))
        yield module.eval()


def _keep_order(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Upstream's adaptive softmax otherwise returns its losses grouped by cluster."""
    return arguments[:2], keywords | {"keep_order": True}

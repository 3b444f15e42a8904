"""What a bundle's manifest says about the meaning of its inputs and outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from txl_export.bundle import Bundle
from txl_export.errors import InputError
from txl_export.limits import check_choice
from txl_export.streams import Model

Pooling = Literal["last", "first", "mean", "max", "none"]
Kind = Literal["embed", "classify", "classify_many", "regress", "tag", "answer", "agent", "other"]


@dataclass(frozen=True)
class Task:
    kind: Kind
    pooling: Pooling  # the one that the model was trained for
    labels: list[str]
    pad_id: int | None
    scaling: NDArray[np.float64] | None  # the mean and deviation of the input's first columns

    @classmethod
    def of(cls, model: Model) -> "Task":
        record, contract = model.bundle.manifest.task, model.bundle.contract
        if not model.backend.gives_hidden:
            raise InputError(
                f"on {model.backend.name}, this bundle gives only probabilities; choose another "
                "backend, or export with --output-kind hidden"
            )
        with reading_task(model.bundle):
            kind = record.get("kind", "other" if contract.config.output_widths else "embed")
            pooling = record.get("pooling", "mean" if kind == "embed" else "none")
            check_choice("kind", kind, get_args(Kind))
            check_choice("pooling", pooling, get_args(Pooling))
            labels = [str(label) for label in record.get("labels", ())]
            named = kind in ("classify", "classify_many", "tag")
            if {"answer": 2}.get(kind, len(labels) if named else 0) not in (
                0,
                contract.hidden_width,
            ):
                raise ValueError("its labels don't fit the outputs")
            scaling = None
            if "input_mean" in record:
                scaling = np.array([record["input_mean"], record["input_deviation"]], np.float64)
                scaling = scaling.reshape(2, contract.input_width - contract.config.side_inputs)
            return cls(kind, pooling, labels, record.get("pad_id"), scaling)

    def scale(self, vectors: NDArray[Any]) -> None:
        """In place, as the inputs were scaled in training."""
        if self.scaling is not None:
            mean, deviation = self.scaling
            vectors[..., : len(mean)] = (vectors[..., : len(mean)] - mean) / deviation


@contextmanager
def reading_task(bundle: Bundle) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the task in the manifest of {bundle.folder} is damaged ({error!s:.60}); "
            "export the bundle again"
        ) from error

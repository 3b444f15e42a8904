"""The adaptive softmax on the device, one cluster at a time. Only the answers come back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from txl_export import limits
from txl_export.backends.cuda.interface import Device, Span
from txl_export.backends.cuda.kernels import routines
from txl_export.backends.cuda.kernels.routines import Routine
from txl_export.bundle.contract import Contract
from txl_export.bundle.memory import Floats, Ints
from txl_export.errors import InputError
from txl_export.tensorrt.manifest import StoredTensor

ROWS_AT_ONCE = 4096
_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Product:
    routine: Routine
    outputs: int
    weights: dict[str, str]  # the stored tensor for each of the routine's parameters


@dataclass(frozen=True)
class Cluster:
    projection: Product | None
    tables: list[Product]  # cluster 0 has a second, for the tails' totals

    @property
    def columns(self) -> int:
        return sum(table.outputs for table in self.tables)


def clusters_of(contract: Contract, tensors: Mapping[str, StoredTensor]) -> list[Cluster]:
    """The products that give each cluster's logits. `tensors` has `export.folding`'s names."""

    def product(table: str, bias: str | None, gathers: bool) -> Product:
        stored = tensors[table]
        outputs, width = stored.shape if bias else stored.shape[::-1]
        routine = routines.project(
            width, stored.dtype, bias and tensors[bias].dtype, gathers=gathers
        )
        names = {"table": table, "scales": f"{table}_scales", "bias": bias}
        return Product(routine, outputs, {k: v for k, v in names.items() if v and v in tensors})

    clusters = []
    for i in range(len(contract.config.clusters) if contract.output == "log_probs" else 0):
        projects = f"head_projection_{i}" in tensors
        tables = [(f"head_table_{i}", f"head_bias_{i}")]
        tables += [("tails_table", "tails_bias")] * (i == 0 and bool(contract.config.cutoffs))
        projection = product(f"head_projection_{i}", None, True) if projects else None
        clusters.append(Cluster(projection, [product(*names, not projects) for names in tables]))
    return clusters


def routines_of(clusters: list[Cluster]) -> list[Routine]:
    products = [p for c in clusters for p in (c.projection, *c.tables) if p is not None]
    return [*(product.routine for product in products), *(routines.SCANS if clusters else ())]


class DeviceHead:
    """`vectors` are indices into `hidden`, which is [any number, width] in float32."""

    def __init__(
        self, device: Device, contract: Contract,
        tensors: Mapping[str, StoredTensor], weights: Mapping[str, Span],
    ) -> None:  # fmt: skip
        self.device, self.width, self.ids = device, contract.hidden_width, contract.config.clusters
        self._clusters, self._weights = clusters_of(contract, tensors), weights
        with device.turn():
            self._asked = device.pinned(4 * 2 * ROWS_AT_ONCE).view(np.int32)
            self._answers = device.pinned(4 * (1 + limits.MAX_CLUSTERS) * ROWS_AT_ONCE).view(
                np.float32
            )
            self._asked_there = device.allocate(self._asked.nbytes)
            self._answers_there = device.allocate(self._answers.nbytes)

    def losses(self, hidden: Span, vectors: Ints, targets: Ints) -> Floats:
        """A tail is computed only for the vectors whose targets are in it."""
        self._check_exists()
        cluster_of = np.searchsorted([ids.stop for ids in self.ids], targets, side="right")
        losses = np.zeros(len(targets), np.float32)
        for index, ids in enumerate(self.ids):
            here = np.flatnonzero((cluster_of == index) | (index == 0))
            columns = targets[here] - ids.start
            if index == 0:
                columns = np.where(cluster_of, len(ids) + cluster_of - 1, columns)
            for run in self.runs(index, len(here)):
                _, summary = self.logits(index, hidden, vectors[here[run]], columns[run], 1)
                losses[here[run]] += summary[:, 0] - summary[:, 1]
        return losses

    def log_probs(self, hidden: Span, vectors: Ints) -> Floats:
        self._check_exists()
        whole = np.empty((len(vectors), self.ids[-1].stop), np.float32)
        totals = np.zeros((len(vectors), len(self.ids)), np.float32)
        for index, ids in enumerate(self.ids):
            for run in self.runs(index, len(vectors)):
                with self.device.turn():
                    logits, summary = self.logits(index, hidden, vectors[run])
                    found = self.device.fetch(logits).reshape(len(summary), -1) - summary
                if index == 0:
                    totals[run, 1:] = found[:, len(ids) :]
                whole[run, ids.start : ids.stop] = found[:, : len(ids)] + totals[run, index, None]
        return whole

    def runs(self, cluster: int, count: int) -> Iterator[slice]:
        """As many vectors at a time as `logits` takes."""
        self._check_exists()
        step = max(1, min(_LOGITS_AT_ONCE // self._clusters[cluster].columns, ROWS_AT_ONCE))
        return (slice(first, first + step) for first in range(0, count, step))

    def logits(
        self, index: int, hidden: Span, vectors: Ints, columns: Ints | int = 0, picked: int = 0
    ) -> tuple[Span, Floats]:
        """A cluster's logits, and for each vector their logsumexp and `picked` from `columns` on."""
        device, cluster, n = self.device, self._clusters[index], len(vectors)
        with device.turn():
            self._asked[:n], self._asked[n : 2 * n] = vectors, columns
            device.upload(self._asked_there, self._asked[: 2 * n])
            if (projection := cluster.projection) is not None:
                projected = device.borrow(4 * n * projection.outputs)
                self._project(projection, hidden, projected, n, projection.outputs)
                hidden = projected
            logits, first = device.borrow(4 * n * cluster.columns), 0
            for table in cluster.tables:
                self._project(table, hidden, logits.part(4 * first), n, cluster.columns)
                first += table.outputs
            summary = self.ask(
                routines.SUMMARIZE, n * (1 + picked), n, logits=logits,
                columns=self._asked_there.part(4 * n), n=cluster.columns, n_picked=picked,
            )  # fmt: skip
        return logits, summary.reshape(n, -1)

    def ask(
        self, routine: Routine, count: int, programs: int = 1, **arguments: Span | float
    ) -> Floats:
        """The first `count` values of a routine's `out`."""
        with self.device.turn():
            self.device.launch(routine, (programs, 1, 1), out=self._answers_there, **arguments)
            self.device.download(self._answers[:count], self._answers_there)
            self.device.wait()
            return self._answers[:count].copy()

    def _project(self, product: Product, vectors: Span, out: Span, n: int, pitch: int) -> None:
        operands = {name: self._weights[stored] for name, stored in product.weights.items()}
        if "rows" in product.routine.pointers:
            operands["rows"] = self._asked_there
        programs = -(-n // routines.ROWS) * -(-product.outputs // routines.COLUMNS)
        self.device.launch(
            product.routine, (programs, 1, 1), vectors=vectors, out=out,
            n_rows=n, n_outputs=product.outputs, pitch=pitch, **operands,
        )  # fmt: skip

    def _check_exists(self) -> None:
        if not self._clusters:
            raise InputError(
                "this bundle gives hidden states and has no vocabulary head; export it without --output-kind hidden"
            )

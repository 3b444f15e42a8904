"""An earlier run's JSON, to hold this run's rows against."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txl_export.bench.row import SETTINGS, Earlier
from txl_export.errors import InputError
from txl_export.storage.jsonfile import read_json


@dataclass(frozen=True)
class Baseline:
    cpu: str
    rows: dict[tuple[Any, ...], Earlier]

    @classmethod
    def read(cls, path: Path, task: str) -> Baseline:
        remedy = "make one with: txl-export bench BUNDLE --json > FILE"
        if path.suffix.lower() in (".csv", ".md"):
            raise InputError(f"{path} is a table, and a baseline is JSON; {remedy}")
        report = read_json(path)
        try:
            machine, earlier_task = report["machine"], report["task"]
            # Reports from before thread counts could be swept give theirs once, with the machine.
            shared = {"threads": machine["threads"], "memory_precision": None}
            rows = {
                _key(shared | row): Earlier(float(row["p50_ms"]), float(row["spread"]))
                for row in report["results"]
            }
            baseline = cls(str(machine["cpu"]), rows)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a report of bench ({error!r}); {remedy}") from error
        if not all(0 < r.p50_ms < math.inf and 0 <= r.spread < math.inf for r in rows.values()):
            raise InputError(f"{path} has a timing that is not a positive number; {remedy}")
        if earlier_task != task:
            raise InputError(
                f"{path} timed the task {earlier_task!r:.20}, not {task!r}; give the same --task"
            )
        return baseline

    def find(self, settings: dict[str, Any]) -> Earlier | None:
        return self.rows.get(_key(settings))


def _key(settings: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(settings[name] for name in SETTINGS)

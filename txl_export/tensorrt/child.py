"""TensorRT works in a child process, because it can abort and a bad kernel spoils a context."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from txl_export.errors import UnavailableError
from txl_export.machine import child
from txl_export.progress import StageProgress
from txl_export.tensorrt.builders import builder_environment

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_in_child(
    function: Callable[[Job, StageProgress], Result],
    job: Job,
    library: str,
    progress: StageProgress,
) -> Result:
    """What `function(job, progress)` returns or raises."""
    try:
        with builder_environment(library) as environment:
            return child.run_in_child(function, job, progress=progress, environment=environment)
    except child.ChildDied as died:
        raise UnavailableError(
            f"TensorRT's process {died}; "
            "check free memory, try --attention native, or run: txl-export doctor"
        ) from None

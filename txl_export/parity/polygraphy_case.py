"""Saves a parity failure so that `polygraphy run` can reproduce it without this package's loop."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from txl_export.backends.cuda.pool import TARGETS
from txl_export.bundle import Bundle, Memory, files
from txl_export.bundle.contract import SEEN
from txl_export.bundle.memory import to_rings
from txl_export.errors import InputError
from txl_export.optional import require
from txl_export.parity import Failure
from txl_export.storage import Location, atomic
from txl_export.tensorrt.libraries import RTX
from txl_export.tensorrt.manifest import Engine
from txl_export.tensorrt.trtexec import why_not_bindable

Tensors = dict[str, NDArray[Any]]

INPUTS, OUTPUTS, SCRIPT = "inputs.json", "reference.json", "load_inputs.py"

# Polygraphy runs a data loader's script before it deserializes, which is when the plugin is needed.
_SCRIPT = '''"""Registers the attention plugin, and gives Polygraphy the failing step."""

import {library}
from polygraphy.json import load_json

{registration}


def load_data():
    return load_json({inputs!r})
'''
_PYTHON_FORM = "from txl_export.tensorrt.plugin import register\n\nregister({library})"
_CPP_FORM = "{library}.get_plugin_registry().load_library({path!r})"


def save_case(
    bundle: Bundle,
    failure: Failure,
    folder: Location,
    engine: Engine | Location | None = None,
) -> str:
    """Writes the step's inputs and the reference's outputs, and returns the command to run."""
    require("polygraphy", "saving a Polygraphy case")
    from polygraphy.comparator import RunResults
    from polygraphy.json import to_json

    folder, contract = Path(folder), bundle.contract
    if contract.memory_dtype == "bfloat16":
        raise InputError("Polygraphy's files can't hold NumPy bf16 memories; reproduce it in fp16")
    memories = failure.memories()
    if len(memories[0].tensors) != len(contract.memory_names):
        raise InputError(
            "eager's memories don't fit this bundle's graph, so Polygraphy can't run its step; "
            "drop --save-failure, or choose another backend"
        )
    built = engine if engine is None or isinstance(engine, Engine) else Engine(engine)
    if built and (gap := why_not_bindable(built)):
        raise InputError(f"Polygraphy can't run this engine: {gap}")
    feeds, expected = _unpadded_steps(bundle, failure, memories)
    if built and any(spec.name == TARGETS for spec in built.inputs):
        for feed in feeds:
            feed[TARGETS] = np.zeros(feed[contract.inputs[0].name].shape[:2], np.int64)

    texts = {INPUTS: to_json(feeds)}
    command = ["polygraphy", "run"]
    if built is None:
        command += [str(bundle.path(files.MODEL)), "--onnxrt"]
    else:
        command += [str(built.whole_file()), "--model-type", "engine", "--trt"]
    if built and (built.manifest.needs_python or built.plugin_library):
        texts[SCRIPT] = _script(built, folder / INPUTS)
        command += ["--data-loader-script", str(folder / SCRIPT)]
    else:
        command += ["--load-inputs", str(folder / INPUTS)]
    if expected:
        results = RunResults()
        results.add(expected, runner_name="reference")
        texts[OUTPUTS] = to_json(results)
        command += ["--load-outputs", str(folder / OUTPUTS), "--check-error-stat", "mean"]
        command += ["--atol", str(failure.tolerance), "--rtol", "0"]

    for name, text in texts.items():
        with atomic.new_file(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")
    for_rtx = built is not None and built.manifest.library == RTX
    return "POLYGRAPHY_USE_TENSORRT_RTX=1 " * for_rtx + shlex.join(command)


def _script(engine: Engine, inputs: Path) -> str:
    library = engine.manifest.library
    if engine.plugin_library:
        registration = _CPP_FORM.format(library=library, path=str(engine.plugin_library.resolve()))
    else:
        registration = _PYTHON_FORM.format(library=library)
    return _SCRIPT.format(library=library, registration=registration, inputs=str(inputs.resolve()))


def _unpadded_steps(
    bundle: Bundle, failure: Failure, memories: list[Memory]
) -> tuple[list[Tensors], list[Tensors]]:
    """Returns inputs and expected outputs, row by row, since Polygraphy would compare padding."""
    contract, expected = bundle.contract, failure.expected()
    feeds, outputs = [], []
    for row in np.flatnonzero(failure.lengths):
        length, memory = failure.lengths[row], memories[row]
        own = row, None, slice(length)
        types = None if failure.token_types is None else failure.token_types[own]
        feeds.append(contract.feed(failure.inputs[own], np.array([length], np.int64), types))
        if contract.states:
            rings = to_rings(contract, [memory], contract.capacity)
            feeds[-1] |= dict(zip(contract.memory_names, rings, strict=True))
            feeds[-1][SEEN] = np.array([[memory.seen]], np.int64)
        outputs.append({name: values[own] for name, values in expected.items()})
    return feeds, outputs if expected else []

"""What a body engine takes and gives, and the kernels that the backend runs around it."""

from __future__ import annotations

import math
from dataclasses import replace

from txl_export import limits
from txl_export.backends.cuda.head import clusters_of, routines_of
from txl_export.backends.cuda.kernels import binary, routines
from txl_export.backends.cuda.weights import stored_tensors
from txl_export.bundle import Bundle
from txl_export.bundle.contract import BATCH, LENGTH, NEW, TensorSpec
from txl_export.bundle.operator import OLDEST_SM
from txl_export.optional import installed
from txl_export.tensorrt.manifest import SEATS, BodyManifest, hidden_output, step_inputs
from txl_export.tensorrt.profiles import MAX_ELEMENTS, BuildProfile


def body_obstacle(sm: int | None) -> str | None:
    if sm is not None and sm < OLDEST_SM:
        return f"the head's kernels need SM {OLDEST_SM} (Ampere) or later, not SM {sm}"
    return None if installed("triton") else "compiling the head's kernels needs Triton"


def describe_body(bundle: Bundle, attention: str, profile: BuildProfile) -> BodyManifest:
    contract, plugin = bundle.contract, attention == "plugin"
    # Nobody else sees a body's rings, so they can have the type of its activations.
    if contract.precision in ("int8", "int4") and contract.memory == "kv":
        contract = replace(contract, precision="fp16")
    if not plugin:  # for any other number of slots, TensorRT may copy a ring to pad it
        roomier = contract.max_segment_len + -contract.capacity % 8
        contract = replace(contract, max_segment_len=min(roomier, limits.MAX_SEGMENT_LEN))
    tensors = {
        name: tensor
        for name, tensor in stored_tensors(bundle).items()
        if name.startswith(("head_", "tails_"))
        or (name.startswith("embed_table_") and len(tensor.shape) == 2)
    }
    tables = [
        TensorSpec(name, t.dtype, t.shape)
        for name, t in tensors.items()
        if name.startswith("embed_")
    ]
    shape = contract.memory_shape(contract.capacity)
    rings = [
        TensorSpec(name, contract.memory_dtype, (SEATS if plugin else BATCH, *shape))
        for name in contract.memory_names
    ]
    if plugin:
        written = [replace(ring, name=NEW + ring.name) for ring in rings]
    else:
        states = len(rings), BATCH, LENGTH, math.prod(shape) // contract.capacity
        written = [TensorSpec("new_states", contract.memory_dtype, states)]
    most = MAX_ELEMENTS // math.prod(shape)
    return BodyManifest(
        inputs=[*step_inputs(contract, slots=plugin), *rings, *tables],
        outputs=[hidden_output(contract), *written],
        ring_precision=contract.precision,
        ring_segment_len=contract.max_segment_len,
        max_streams=min(most, profile.streams) if plugin else most,
        tensors=tensors,
    )


def compiled_routines(bundle: Bundle, body: BodyManifest, attention: str, sm: int | None) -> bytes:
    from txl_export.backends.cuda.kernels.compiler import compile_routine

    needed = routines_of(clusters_of(bundle.contract, body.tensors))
    if attention == "native":
        needed.append(routines.remember(body.ring_contract(bundle.contract)))
    distinct = {routine.key: routine for routine in needed}
    return binary.pack({key: compile_routine(r, sm or OLDEST_SM) for key, r in distinct.items()})

"""The fused graph: its portable body on ONNX Runtime, and the kernel as its attention."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.bundles import scratch_folder, tiny_bundle
from tests.plugin.graphs import cpu_session, fresh_state
from tests.upstream import expected, lengths_of, needs_upstream
from txl_export.bundle import files
from txl_export.bundle.operator import INPUTS, Geometry
from txl_export.checkpoints import load_checkpoint
from txl_export.tensorrt.fusion import Fusion
from txl_export.tensorrt.graph import engine_graph
from txl_export.workflows.export import export_bundle


def test_each_layer_becomes_one_node_and_nothing_else_touches_the_memory():
    bundle, _ = tiny_bundle()
    model = onnx.load_from_string(engine_graph(bundle, Fusion(86)))
    fused = [node for node in model.graph.node if node.op_type == "RelativeAttention"]
    assert [node.output[1:] for node in fused] == [
        ["new_mem_k_00", "new_mem_v_00"],
        ["new_mem_k_01", "new_mem_v_01"],
    ]
    others = [node for node in model.graph.node if node not in fused]
    assert not {node.op_type for node in others} & {"Softmax", "ScatterND"}
    assert not {name for node in others for name in node.input} & {*bundle.contract.memory_names}
    onnx.load_external_data_for_model(model, str(bundle.folder))
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"same_length": False, "clamp_len": -1, "zero_start": True}, 1e-5),
        ({"same_length": False, "mem_len": 0}, 1e-5),
        ({"precision": "fp16"}, 2e-2),
    ],
)
def test_the_portable_body_computes_what_the_plain_graph_does(options, tolerance):
    bundle, _ = tiny_bundle(**options)
    sessions = [cpu_session(bundle, engine_graph(bundle, f)) for f in (None, Fusion(86))]
    random, states = np.random.default_rng(0), [fresh_state(bundle.contract, 3)] * 2
    for length in [8, 1, 5, 8, 8, 3, 8, 8]:
        ids = random.integers(0, 50, (2, 3, length))
        lengths = np.array([[length], [random.integers(length + 1)], [length // 2]])
        step = {"tokens": ids[0], "targets": ids[1], "lengths": lengths}
        plain, fused = (run(step | state) for run, state in zip(sessions, states, strict=True))
        valid = np.arange(length) < lengths
        for name in plain:
            kept = valid if name in ("log_probs", "nll") else ...
            np.testing.assert_allclose(fused[name][kept], plain[name][kept], rtol=0, atol=tolerance)
        states = [{name: out[f"new_{name}"] for name in states[0]} for out in (plain, fused)]


@needs_upstream
@pytest.mark.parametrize("name", ["authors-pt-odd-prenorm", "hf-safetensors"])
def test_a_model_with_the_kernel_as_its_attention_gives_the_upstream_losses(name):
    pytest.importorskip("triton", reason="Triton is not installed")
    from tests.plugin.interpreter import run_interpreted

    path, record = expected(name)
    run = next(run for run in record["runs"] if run["same_length"] and run["clamp_len"] > 0)
    checkpoint = load_checkpoint(path)
    checkpoint = checkpoint.with_config(checkpoint.config.with_lengths(**lengths_of(run)))
    bundle, calls = export_bundle(checkpoint, scratch_folder()).bundle, []

    class RelativeAttention(OpRun):
        op_domain = "txl"

        def _run(self, *inputs, sm, program, in_place, plugin_namespace, plugin_version, **sizes):
            operands = dict(zip(INPUTS, map(torch.tensor, inputs), strict=True))
            operands = {name: tensor.contiguous() for name, tensor in operands.items()}
            calls.append(
                run_interpreted(Geometry(**{k: int(v) for k, v in sizes.items()}), operands, 1)
            )
            return calls[-1].numpy(), operands["key_ring"].numpy(), operands["value_ring"].numpy()

    model = onnx.load_from_string(engine_graph(bundle, Fusion(86, portable=False)))
    onnx.load_external_data_for_model(model, str(bundle.path(files.MODEL).parent))
    evaluator = ReferenceEvaluator(model, new_ops=[RelativeAttention])
    tokens, losses = np.array(record["tokens"][:1]), []
    state = fresh_state(bundle.contract, 1)
    for start in range(0, tokens.shape[1] - 1, run["segment_len"]):
        ids = tokens[:, start : start + run["segment_len"] + 1]
        step = {"tokens": ids[:, :-1], "targets": ids[:, 1:], "lengths": np.array([[ids.size - 1]])}
        outputs = dict(zip(evaluator.output_names, evaluator.run(None, step | state), strict=True))
        state = {name: outputs[f"new_{name}"] for name in state}
        losses.append(outputs["nll"])
    assert len(calls) == len(losses) * checkpoint.config.n_layers
    np.testing.assert_allclose(np.concatenate(losses, 1), run["nll"][:1], rtol=0, atol=1e-4)

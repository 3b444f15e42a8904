"""The native form, which no server without NVIDIA's container can run.

Its config is checked against the client's schema and against the graph itself.
"""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from tests.bundles import scratch_folder, tiny_bundle
from tests.engine.engines import built, copy_of
from tests.install.prerequisites import missing
from tests.serving.harness import assert_same_losses
from tests.tiny import XLNET, tiny_config
from txl_export import InputError, load, package_repository
from txl_export.bundle import Contract
from txl_export.bundle.weights import Weights
from txl_export.serving.repository import Batching, native_config
from txl_export.tensorrt.graph import whole_graph
from txl_export.tensorrt.manifest import Engine
from txl_export.tensorrt.target import builder_installed

TYPES = {
    onnx.TensorProto.FLOAT: schema.TYPE_FP32,
    onnx.TensorProto.FLOAT16: schema.TYPE_FP16,
    onnx.TensorProto.INT64: schema.TYPE_INT64,
}


def packaged(bundle, **options):
    folder = scratch_folder()
    package_repository(bundle, folder, **{"form": "native", **options})
    text = (folder / "txl" / "config.pbtxt").read_text()
    return text_format.Parse(text, schema.ModelConfig()), folder / "txl" / "1"


def forms(values):
    """Types and dimensions as the server states them: without the batch, and -1 for any size."""
    found = {}
    for value in values:
        batch, *axes = value.type.tensor_type.shape.dim
        assert batch.dim_param
        dims = [axis.dim_value or -1 for axis in axes]
        found[value.name] = TYPES[value.type.tensor_type.elem_type], dims
    return found


def assert_describes(config, graph):
    states = config.sequence_batching.state
    for side, name in (("input", "input_name"), ("output", "output_name")):
        declared = [(t.name, (t.data_type, list(t.dims))) for t in getattr(config, side)]
        declared += [(getattr(s, name), (s.data_type, list(s.dims))) for s in states]
        assert sorted(declared) == sorted(forms(getattr(graph, side)).items())
    assert {s.input_name for s in states} == {
        value.name for value in graph.input if value.name.startswith(("seen", "mem_"))
    }
    for state in states:
        (initial,) = state.initial_state
        assert initial.zero_data
        assert (initial.data_type, initial.dims) == (state.data_type, state.dims)
        assert min(state.dims) > 0


@pytest.mark.parametrize(
    "export",
    [
        {},
        {"memory": "hidden"},
        {"precision": "fp16"},
        {"input_kind": "embeddings", "output_kind": "hidden"},
        {"token_types": True, "output_kind": "hidden"},
    ],
    ids=str,
)
def test_the_config_describes_the_onnx_graph(export):
    config, version = packaged(tiny_bundle(**export)[0])
    assert config.backend == "onnxruntime"
    assert_describes(config, onnx.load(version / "model.onnx").graph)


def test_options_reach_the_config():
    options = {"max_batch": 3, "max_streams": 7, "idle_seconds": 9, "threads": 2, "gpu": True}
    config, _ = packaged(tiny_bundle()[0], **options)
    assert config.max_batch_size == 3
    assert config.sequence_batching.oldest.max_candidate_sequences == 7
    assert config.sequence_batching.max_sequence_idle_microseconds == 9_000_000
    assert config.parameters["intra_op_thread_count"].string_value == "2"
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_GPU
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})


def test_the_servers_gpu_pool_is_made_to_hold_every_state():
    bundle = tiny_bundle()[0]
    on_cpu, on_gpu = (
        package_repository(bundle, scratch_folder(), form="native", gpu=gpu, max_streams=10**5)
        for gpu in (False, True)
    )
    assert "--cuda" not in on_cpu["serve_command"]
    size = on_gpu["serve_command"].partition("--cuda-memory-pool-byte-size=0:")[2]
    assert 2 < int(size) / (10**5 * bundle.contract.state_bytes) < 2.1


def test_a_host_that_knows_only_the_config_gets_the_right_losses():
    bundle = tiny_bundle()[0]
    config, version = packaged(bundle)
    session = onnxruntime.InferenceSession(
        version / "model.onnx", providers=["CPUExecutionProvider"]
    )
    states = config.sequence_batching.state
    dtypes = {schema.TYPE_FP32: np.float32, schema.TYPE_INT64: np.int64}
    held = {
        s.input_name: np.zeros([1, *s.initial_state[0].dims], dtypes[s.data_type]) for s in states
    }
    ids, log_probs = np.random.default_rng(0).integers(0, 50, 48), []
    for segment in ids.reshape(8, 1, 6):
        wanted = [config.output[0].name, *sorted(s.output_name for s in states)]
        result, *new = session.run(wanted, {"tokens": segment, "lengths": np.array([[6]]), **held})
        held = dict(zip(sorted(held), new, strict=True))
        log_probs.extend(result[0])
    losses = -np.array(log_probs)[np.arange(47), ids[1:]]
    assert_same_losses(losses, load(bundle).stream().score(ids))


@pytest.mark.parametrize("memory", ["kv", "hidden"])
@pytest.mark.parametrize("n_layers", [12, 101])
def test_states_pair_up_when_the_server_sorts_their_names(memory, n_layers):
    model = dataclasses.replace(tiny_bundle()[0].contract.config, n_layers=n_layers)
    text = native_config("txl", Contract(model, 8, memory), Batching(1, 1, 1), False, 0)
    states = text_format.Parse(text, schema.ModelConfig()).sequence_batching.state
    inputs, outputs = sorted(s.input_name for s in states), sorted(s.output_name for s in states)
    assert len(inputs) == 1 + n_layers * (2 if memory == "kv" else 1)
    assert outputs == [f"new_{name}" for name in inputs]


@pytest.fixture(scope="module")
def engine():
    if not builder_installed():
        missing("no TensorRT builder is installed")
    return built()[1].engine


def relabelled(engine, **changes):
    """The same plan under another manifest, since only TensorRT-RTX builds without a GPU."""
    return copy_of(engine, scratch_folder(), **changes).folder


def test_the_config_describes_the_graph_that_the_engine_was_built_from(engine):
    bundle = built()[0]
    config, version = packaged(bundle, engine=relabelled(engine, library="tensorrt"))
    assert (config.backend, config.max_batch_size) == ("tensorrt", engine.max_batch)
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_GPU
    assert config.instance_group[0].profile == ["0", "1"]
    assert (version / "model.plan").read_bytes() == engine.file.read_bytes()
    assert_describes(
        config, onnx.load_from_string(whole_graph(bundle.contract, Weights.of(bundle))).graph
    )


def test_the_python_form_carries_the_engine(engine):
    config, version = packaged(built()[0], engine=engine.folder, form="python")
    assert config.parameters["backend"].string_value == "tensorrt"
    assert Engine(version / "engine").manifest == engine.manifest


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"library": "tensorrt_rtx"}, {}, "TensorRT-RTX engine"),
        ({"attention": "plugin", "needs_python": True}, {}, "--attention native"),
        ({"attention": "plugin", "library": "tensorrt"}, {}, "memories in place"),
        ({"graph_id": "other"}, {}, "another bundle"),
        ({"library": "tensorrt"}, {"max_batch": 9}, "from 1 to 8"),
        ({"library": "tensorrt"}, {"threads": 2}, "drop --threads"),
    ],
)
def test_an_engine_that_the_server_could_not_run_is_refused(engine, changes, options, message):
    with pytest.raises(InputError, match=message):
        packaged(built()[0], engine=relabelled(engine, **changes), **options)


def test_a_graph_with_no_memory_needs_no_sequences():
    contract = Contract.default(tiny_config(**XLNET, mem_len=0))
    contract = dataclasses.replace(contract, tokenizer_inputs=("input_ids", "attention_mask"))
    text = native_config("txl", contract, Batching(4, 1, 1), False, 0)
    config = text_format.Parse(text, schema.ModelConfig())
    assert config.WhichOneof("scheduling_choice") == "dynamic_batching"
    assert [each.name for each in config.input] == ["input_ids", "attention_mask"]

"""Forks load through a map and settings, and then compute what their own modules compute."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.checkpoints.fork import AGENT_MAP, LANGUAGE_MAP, Agent, Language, randomised
from tests.checkpoints.tensorflow_writer import TENSORFLOW, tensorflow_variables, write_bundle
from tests.checkpoints.writers import (
    AUTHORS,
    HUGGING_FACE,
    NVIDIA,
    assert_same,
    authors_state,
    nvidia_state,
    write_hugging_face,
    write_nvidia,
)
from tests.tiny import AGENT, FORK, XLNET, tiny_checkpoint
from txl_export import export_bundle
from txl_export.checkpoints import load_checkpoint, save_checkpoint
from txl_export.errors import InputError

IDS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
LENGTHS = {"segment_len": 6, "mem_len": 10, "clamp_len": 7, "same_length": True}
UNSEEN = {"activation": "gelu", "norm_eps": 1e-2}  # by a state dict


def in_segments(checkpoint, inputs):
    model, memory, found = checkpoint.model(), None, []
    for segment in inputs.split(5, dim=1):
        values, memory = model(segment, memory)
        found.append(model.softmax.log_probs(values) if checkpoint.has_head else values)
    return torch.cat(found, 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


@pytest.fixture
def fork():
    return randomised(Language())


@pytest.mark.parametrize("form", ["live", "wrapped", "pickled", "state"])
def test_a_language_model_with_every_bias_folded(fork, form, tmp_path):
    source, overrides = fork, UNSEEN if form == "state" else {}
    if form == "wrapped":
        source = nn.DataParallel(nn.ModuleDict({"lm": fork}))
    elif form != "live":
        torch.save(
            {"net": fork if form == "pickled" else fork.state_dict()}, source := tmp_path / "a.pt"
        )
    loaded = load_checkpoint(source, name_map=LANGUAGE_MAP, overrides=overrides)
    assert_close(in_segments(loaded, IDS), fork(IDS))
    assert (loaded.family, loaded.notes) == ("fork", ())


def test_the_map_in_the_manual(fork):
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    names = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert_close(in_segments(load_checkpoint(fork, name_map=names), IDS), fork(IDS))


def test_a_gated_agent_with_vectors_in_and_two_heads(tmp_path):
    agent, observations = randomised(Agent()), torch.linspace(-9, 9, 120).sin().view(2, 12, 5)
    loaded = load_checkpoint(agent, name_map=AGENT_MAP)
    assert_close(in_segments(loaded, observations), agent(observations))
    assert loaded.config.named_outputs == {"logits": slice(0, 3), "value": slice(3, 4)}
    save_checkpoint(loaded, tmp_path / "own")
    assert_same(load_checkpoint(tmp_path / "own"), loaded)


def test_a_tied_head_and_transposed_matrices(fork, tmp_path):
    fork.lm_head.weight = fork.tok.weight
    state = {k: t.t() if ".mlp." in k else t for k, t in fork.state_dict().items()}
    del state["lm_head.weight"]
    torch.save(state, tmp_path / "a.pt")
    names = LANGUAGE_MAP | {"head": "tok", "transposed": ["blocks.*.mlp"]}
    loaded = load_checkpoint(tmp_path / "a.pt", name_map=names, overrides=UNSEEN)
    assert_close(in_segments(loaded, IDS), fork(IDS))
    assert loaded.config.tie_weights


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_map_as_windows_saves_it_is_kept_for_loading_again(fork, tmp_path, encoding):
    (tmp_path / "map.json").write_text(json.dumps(LANGUAGE_MAP, indent=1), encoding, newline="\r\n")
    assert load_checkpoint(fork, name_map=tmp_path / "map.json").options == {
        "name_map": LANGUAGE_MAP
    }


def test_a_live_module_is_copied(fork):
    loaded = load_checkpoint(fork.half(), name_map=LANGUAGE_MAP)
    assert fork.tok.weight.dtype == torch.float16
    again = load_checkpoint(fork.float(), name_map=LANGUAGE_MAP)
    fork.tok.weight.zero_()
    assert_same(again, loaded)


def test_a_tensor_is_refused_until_it_is_ignored_and_then_named(fork):
    fork.critic = nn.Linear(16, 1)
    with pytest.raises(InputError, match=r"unexpected tensor 'critic.bias' and 1 more.*--map"):
        load_checkpoint(fork, name_map=LANGUAGE_MAP)
    loaded = load_checkpoint(fork, name_map=LANGUAGE_MAP | {"ignore": "critic"})
    assert loaded.notes == ("These tensors are not used: 'critic.bias', 'critic.weight'.",)


def test_an_unknown_fork_is_pointed_to_a_map(fork, tmp_path):
    torch.save(fork, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"'blocks\.\*\.bias_u'.*--map") as raised:
        load_checkpoint(tmp_path / "a.pt")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"querry": "a"}, "did you mean query"),
        ({"query": "blocks.0.q"}, r"one \* for the layer"),
        ({"output": "blocks.*.outt"}, r"'blocks\.\*\.outt'.*nearest is 'blocks\.0\.out'"),
        ({"key": None}, "add key"),
        ({"head": None}, "lacks the tensor 'crit"),
        ({"position": "blocks.*.ln1"}, r"'blocks.0.ln1.weight' has shape \[16\]"),
        ({"attention_gate": "blocks.*.q"}, "add feed_forward_gate"),
        ({"outputs": {"a": "lm_head", "b": ["lm_head", "tanh"]}}, "the same activations"),
        ({"outputs": ["lm_head", "silu"]}, "names 'silu'"),
        ({"embedding": 3}, "embedding is 3"),
        ({"sinusoids": True}, "halves"),
        ({"settings": {"pre_nrom": True}}, "did you mean pre_norm"),
    ],
)
def test_a_wrong_map_is_named(fork, changes, message):
    names = {key: value for key, value in (LANGUAGE_MAP | changes).items() if value is not None}
    with pytest.raises(InputError, match=message):
        load_checkpoint(fork, name_map=names)


def without_biases(state):
    return {
        name: tensor for name, tensor in state.items() if "ln" not in name or "bias" not in name
    }


def with_a_gate(state):
    return state | {f"blocks.{i}.mlp.1.weight": torch.ones(24, 16) for i in (0, 1)}


def with_a_fused_gate(state):
    return state | {f"blocks.{i}.mlp.0.weight": torch.ones(48, 16) for i in (0, 1)}


def with_one_head_of_keys(state):
    return {k: t[:8] if k.split(".")[2:3] in (["k"], ["v"]) else t for k, t in state.items()}


@pytest.mark.parametrize("names", [None, LANGUAGE_MAP], ids=["unmapped", "mapped"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_biases, "has RMSNorm"),
        (with_a_gate, "has SwiGLU"),
        (with_a_fused_gate, "has SwiGLU"),
        (with_one_head_of_keys, "has grouped heads"),
    ],
)
def test_a_layer_that_export_cannot_describe_is_named(fork, tmp_path, change, cause, names):
    torch.save(change(fork.state_dict()), tmp_path / "a.pt")
    with pytest.raises(
        InputError, match=rf"{cause} \([^)]*\), which.*txl-export fuse.*docs/fuse.md"
    ):
        load_checkpoint(tmp_path / "a.pt", name_map=names)


def test_a_module_shows_a_norm_that_its_tensors_would_hide(fork):
    fork.ln_f.__class__ = type("MyRMSNorm", (nn.LayerNorm,), {})
    with pytest.raises(InputError, match=r"has RMSNorm.*fuse"):
        load_checkpoint(fork, name_map=LANGUAGE_MAP)


def test_quantised_weights_are_named(fork, tmp_path):
    quantised = torch.ao.quantization.quantize_dynamic(fork, {nn.Linear})
    torch.save(quantised.state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"quantised weights.*--precision int8"):
        load_checkpoint(tmp_path / "a.pt", name_map=LANGUAGE_MAP)


def test_a_fork_needs_its_settings_stated_or_checked(fork, tmp_path):
    torch.save(fork.state_dict(), path := tmp_path / "a.pt")
    options = {"name_map": LANGUAGE_MAP, "target": "cpu", "force": True}
    with pytest.raises(InputError, match=r"doesn't record activation; give --set .*--against"):
        export_bundle(path, tmp_path / "b", **options)
    save_checkpoint(load_checkpoint(path, name_map=LANGUAGE_MAP), tmp_path / "own")
    with pytest.raises(InputError, match="doesn't record activation"):
        export_bundle(tmp_path / "own", tmp_path / "b")
    export_bundle(path, tmp_path / "b", overrides=UNSEEN, **options)

    for block in fork.blocks:
        block.mlp[1] = nn.ReLU()
    losses = -fork(IDS[:, :-1]).gather(-1, IDS[:, 1:, None])[..., 0]
    np.savez(own := tmp_path / "own.npz", ids=IDS, nll=losses, segment_len=11)
    checked = export_bundle(
        path, tmp_path / "b", overrides={"norm_eps": 1e-2}, against=own, **options
    )
    assert checked.against.passed


def write_authors(folder, original, extra):
    torch.save(authors_state(original) | extra, folder / "model.pt")


def write_with_nvidia(folder, original, extra):
    write_nvidia(folder / "model.pt", original, state=lambda c: nvidia_state(c) | extra)


def write_with_hugging_face(folder, original, extra):
    path = write_hugging_face(folder, original, safe=False) / "pytorch_model.bin"
    torch.save(torch.load(path) | extra, path)


def write_with_tensorflow(folder, original, extra):
    names = {"last.weight": "transformer/last/gamma", "last.bias": "transformer/last/beta"}
    write_bundle(folder / "m", tensorflow_variables(original) | {names[k]: extra[k] for k in extra})


@pytest.mark.parametrize(
    ("write", "conventions"),
    [
        (write_authors, AUTHORS),
        (write_with_nvidia, NVIDIA),
        (write_with_hugging_face, HUGGING_FACE),
        (write_with_tensorflow, TENSORFLOW),
    ],
)
def test_options_are_settings_in_every_family(tmp_path, write, conventions):
    options = {"activation": "gelu", "final_norm": True, "scale_embeddings": False}
    options |= {"attention_relu": True, "feed_forward_relu": True}
    original = tiny_checkpoint(**conventions, **options)
    norm = {f"last.{part}": original.weights[f"final_norm.{part}"] for part in ("weight", "bias")}
    plain = {k: t for k, t in original.weights.items() if "final_norm" not in k}
    config = dataclasses.replace(original.config, final_norm=False)
    write(tmp_path, dataclasses.replace(original, config=config, weights=plain), norm)
    with pytest.raises(InputError, match=r"last.*--set final_norm=true"):
        load_checkpoint(tmp_path)
    assert_same(load_checkpoint(tmp_path, overrides=LENGTHS | options), original)
    with pytest.raises(InputError, match=r"call for the weight 'layers\.0\.gate"):
        load_checkpoint(tmp_path, overrides=options | {"gated": True})


def test_a_head_in_the_wrapper_of_a_known_family(tmp_path):
    original, head = tiny_checkpoint(**AUTHORS), torch.ones(1, 32)
    state = {f"body.{name}": t for name, t in authors_state(original).items()}
    torch.save(state | {"critic.weight": head}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"trained tensors beside the model \('critic.weight'\)"):
        load_checkpoint(tmp_path / "a.pt")
    left_out = load_checkpoint(tmp_path / "a.pt", name_map={"ignore": "critic"})
    assert "'critic.weight'" in left_out.notes[-1]
    names = {"outputs": {"value": "critic"}, "ignore": "crit"}
    loaded = load_checkpoint(tmp_path / "a.pt", name_map=names, overrides=LENGTHS)
    assert_close(loaded.model()(IDS)[0], original.model()(IDS)[0] @ head.T)
    assert "critic" not in loaded.notes[-1]
    labelled = names | {"pooling": "last", "labels": ["good"], "multi_label": True}
    task = load_checkpoint(tmp_path / "a.pt", name_map=labelled, overrides=LENGTHS).task
    assert (task["kind"], task["pooling"], task["labels"]) == ("classify_many", "last", ["good"])


def test_any_other_weight_by_the_reference_name(tmp_path):
    original = tiny_checkpoint(**AUTHORS, token_types=True)
    types = {f"seg.{i}": original.weights[f"layers.{i}.attention.type_embedding"] for i in (0, 1)}
    write_authors(tmp_path, original, types | {"s": original.weights["type_bias"]})
    names = {"weights": {"layers.*.attention.type_embedding": "seg.*", "type_bias": "s"}}
    loaded = load_checkpoint(tmp_path, name_map=names, overrides=LENGTHS | {"token_types": True})
    assert_same(loaded, original)


@pytest.mark.parametrize(
    "options", [{}, FORK, XLNET, AGENT], ids=["paper", "fork", "xlnet", "agent"]
)
def test_our_own_module_is_saved_with_its_options(tmp_path, options):
    original = tiny_checkpoint(**options)
    save_checkpoint(nn.DataParallel(original.model()), tmp_path / "own")
    loaded = load_checkpoint(tmp_path / "own")
    assert_same(loaded, original)
    assert loaded.has_head == original.has_head


def test_a_nan_in_memory_is_refused(tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["embedding.tables.0"][7] = torch.nan
    for source in (checkpoint, checkpoint.model()):
        with pytest.raises(InputError, match=r"embedding\.tables\.0' holds NaN"):
            save_checkpoint(source, tmp_path / "own")
    assert not (tmp_path / "own").exists()


def test_the_config_can_be_refused_before_any_weight_is_read(tmp_path):
    original = tiny_checkpoint(**AUTHORS)
    original.weights["layers.0.norm.bias"][0] = torch.nan
    write_authors(tmp_path, original, {})
    with pytest.raises(InputError, match="same_length with mem_len 0"):
        load_checkpoint(tmp_path, check=lambda c: c.with_lengths(mem_len=0, same_length=True))

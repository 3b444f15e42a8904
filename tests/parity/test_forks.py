"""Forks export in one call or command, and match their own modules on every CPU backend."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.running import refusal, run
from tests.parity.forks import VOCAB, Critic, LanguageModel
from tests.tasks.oracles import run_in
from tests.tiny import AGENT, XLNET, tiny_checkpoint
from txl_export import CheckError, InputError, check_parity, export_bundle, load

CPU_BACKENDS = ["onnxruntime", "onnxruntime-whole", "fused"]
# The module, what export is told of it, and the setting that it must not be without.
FORKS = {
    "gelu": (lambda: LanguageModel(gelu=True), None, {"activation": "gelu"}),
    "final norm": (lambda: LanguageModel(final_norm=True), None, {"final_norm": True}),
    "value head": (lambda: Critic(gelu=True), dict(Critic.MAP), {"activation": "gelu"}),
}


@pytest.fixture(autouse=True)
def work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def record(module):
    """As the docs do it."""
    module.eval()
    generator, mems, steps = torch.Generator().manual_seed(1), [], []
    if isinstance(module, Critic):
        inputs = torch.randn(20, 1, 5, generator=generator)
        for segment in inputs.split(4):
            logits, value, mems = module(segment, mems)
            steps.append(torch.cat([logits, value[..., None]], -1))
        np.savez("own.npz", inputs=inputs[:, 0], outputs=torch.cat(steps)[:, 0], segment_len=4)
        return
    ids = torch.randint(VOCAB, (21, 2), generator=generator)
    for data, target in zip(ids[:-1].split(4), ids[1:].split(4), strict=True):
        loss, *mems = module(data, target, *mems)
        steps.append(loss)
    np.savez("own.npz", ids=ids.T, nll=torch.cat(steps).T, segment_len=4)


def flag(setting):
    ((name, value),) = setting.items()
    return f"{name}={str(value).lower()}"


@pytest.mark.parametrize("fork", FORKS)
def test_one_call(fork):
    make, name_map, setting = FORKS[fork]
    module = make().randomised()
    result = export_bundle(module, "b", name_map=name_map, overrides=setting)
    assert (result.against.passed, result.against.gap, result.assumed) == (True, None, None)
    assert module.training
    record(module)
    for name in CPU_BACKENDS:
        report = check_parity("b", load("b", name, threads=1).backend, against="own.npz")
        assert [(a.judged, a.passed) for a in report.against] == [(name, True)]
    with pytest.raises((CheckError, ValueError), match=f"--set {flag(setting)}"):
        export_bundle(module, "wrong", name_map=name_map)
    assert not Path("wrong").exists()


@pytest.mark.parametrize("fork", FORKS)
def test_one_command(fork):
    make, name_map, setting = FORKS[fork]
    module = make().randomised()
    torch.save(module.state_dict(), "fork.pt")
    record(module)
    command = ["export", "fork.pt", "-o", "b", "--mem-len", 6, "--against", "own.npz"]
    if name_map:
        Path("map.json").write_text(json.dumps(name_map))
        command += ["--map", "map.json"]
    assert f"--set {flag(setting)}" in refusal(*command, status=None)
    run(*command, "--set", flag(setting))
    for name in [*CPU_BACKENDS, "eager"]:
        shown = run("parity", "b", "--against", "own.npz", "--backend", name, "--threads", 1).stdout
        assert f"{name} matches" in shown


@pytest.mark.parametrize(
    "changes", [{"cutoffs": (20,)}, AGENT, XLNET], ids=["paper", "agent", "xlnet"]
)
def test_our_own_module(changes):
    module = tiny_checkpoint(**changes).model()
    assert export_bundle(module, "b", target="cpu").against.passed
    with pytest.raises(CheckError, match="pre_norm"):
        export_bundle(module, "wrong", overrides={"pre_norm": not module.config.pre_norm})


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.DataParallel(LanguageModel().randomised()),
        lambda: LanguageModel().randomised().half(),
    ],
    ids=["wrapped", "half"],
)
def test_a_module_is_checked_at_its_own_lengths_however_it_is_held(make):
    result = export_bundle(
        make(), "b", mem_len=20, same_length=True, precision="int8", target="cpu"
    )
    assert (result.against.passed, result.bundle.contract.config.mem_len) == (True, 20)


class Shuffling(torch.nn.Module):
    """Like upstream's adaptive softmax, it returns losses out of order unless asked."""

    def forward(self, losses, target, keep_order=False):
        return losses if keep_order else losses.flip(0)


def test_nvidias_way_of_calling_and_losses_out_of_order():
    class Stacked(LanguageModel):
        def forward(self, data, target, mems):
            losses, *mems = super().forward(data, target, *([] if mems is None else mems))
            return self.order(losses, target), torch.stack(mems)

    module = Stacked().randomised()
    module.order = Shuffling()
    assert export_bundle(module, "b", target="cpu").against.passed
    assert not module.order._forward_pre_hooks


def test_transformers_own_modules():
    run_in("transformers", "-m", "tests.parity.transformers_modules")


def test_either_order_of_axes():
    module = Critic(batch_first=True).randomised()
    assert export_bundle(module, "b", name_map=dict(Critic.MAP)).against.passed


def test_a_module_that_cannot_be_called_is_exported_with_a_note():
    module = LanguageModel().randomised()
    module.forward = lambda batch, mems: batch.ids
    with pytest.raises(InputError, match="doesn't record pre_norm"):
        export_bundle(module, "b")
    result = export_bundle(module, "b", overrides={"pre_norm": False})
    assert result.against is None
    assert "activation=relu" in result.assumed
    assert any("not checked against its own outputs" in note for note in result.notes)

"""What export records about its checkpoint, and what happens to a bundle after it."""

import pytest

from tests.bundles import tiny_bundle
from tests.tiny import reference_nll, tiny_checkpoint, tiny_config
from txl_export import (
    CheckError,
    InputError,
    check_parity,
    export_bundle,
    load,
    load_checkpoint,
    run_benchmark,
    save_checkpoint,
)
from txl_export.bundle import Contract
from txl_export.checkpoints import preset_config, preset_names
from txl_export.workflows.export import recorded_scenario


def test_a_loaded_model_never_mixes_in_a_later_exports_weights(tmp_path):
    model = load(export_bundle(tiny_checkpoint(), tmp_path / "b").bundle, "onnxruntime")
    export_bundle(tiny_checkpoint(seed=1), tmp_path / "b", force=True)
    wanted = reference_nll(tiny_checkpoint().model(), [[1, 2, 3]], 6)[0]
    assert model.score([1, 2, 3]).per_token == pytest.approx(wanted, abs=1e-4)


def test_a_loaded_model_outlives_a_change_of_folder(tmp_path, monkeypatch):
    folder = tiny_bundle()[0].folder
    monkeypatch.chdir(folder.parent)
    model = load(folder.name)
    monkeypatch.chdir(tmp_path)
    assert model.score([1, 2, 3]).tokens == 2


def test_an_output_folder_does_not_hide_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert export_bundle("demo", "demo/fp32").bundle.manifest.source.location == "demo"
    assert check_parity("demo/fp32").reference == "eager"


@pytest.mark.parametrize("name", preset_names())
def test_the_recorded_run_wraps_the_ring_of_every_preset(name):
    contract = Contract.default(preset_config(name))
    assert recorded_scenario(contract).lengths[:-1, 0].sum() >= contract.capacity


def test_a_long_memory_is_filled_only_once():
    contract = Contract.default(tiny_config(mem_len=10_000))
    assert 1 <= recorded_scenario(contract).turnovers(contract) < 1.1


def test_a_nan_is_not_put_down_to_the_tolerance(tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["layers.0.attention.key_value.weight"] *= 5e4
    with pytest.raises(CheckError, match=r"overflow fp16, so use --precision bf16 or fp32$"):
        export_bundle(checkpoint, tmp_path / "b", precision="fp16")
    for name in "expand", "contract":
        checkpoint.weights[f"layers.0.feed_forward.{name}.weight"] *= 1e20
    for precision in "fp32", "int8":
        with pytest.raises(CheckError, match="even in fp32 PyTorch"):
            export_bundle(checkpoint, tmp_path / "b", precision=precision)
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_with_a_nan_row_is_refused(tmp_path):
    checkpoint = tiny_checkpoint(tie_weights=False)
    checkpoint.weights["embedding.tables.0"][49] = float("nan")
    with pytest.raises(InputError, match="NaN"):
        export_bundle(checkpoint, tmp_path)


def test_same_length_with_no_memory_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("txl_export.checkpoints.load.random_checkpoint", None)
    with pytest.raises(InputError, match="--no-same-length"):
        export_bundle("wt103-large", tmp_path, mem_len=0)


def test_parity_runs_a_checkpoint_at_the_bundles_lengths(tmp_path):
    bundle = export_bundle(tiny_checkpoint(), tmp_path, mem_len=20, same_length=False).bundle
    assert check_parity(bundle, checkpoint=tiny_checkpoint()).passed
    with pytest.raises(InputError, match="other weights"):
        check_parity(bundle, checkpoint=tiny_checkpoint(n_layers=3))


def test_a_loaded_checkpoints_settings_reach_the_manifest_and_sweeps(tmp_path):
    save_checkpoint(tiny_checkpoint(), tmp_path / "c")
    checkpoint = load_checkpoint(tmp_path / "c", overrides={"norm_eps": 1e-3})
    bundle = export_bundle(checkpoint, tmp_path / "b", tolerance=2e-4).bundle
    assert check_parity(bundle, reference="eager").passed
    report = run_benchmark(bundle, mem_lens=[4], segment_lens=[1], steps=1, cold_start=False)
    assert report.rows[0]["parity_tolerance"] == 2e-4
    assert not any("isn't here" in note for note in report.notes)
    with pytest.raises(InputError, match="loaded already"):
        export_bundle(checkpoint, tmp_path / "other", overrides={"pre_norm": True})
    with pytest.raises(InputError, match="score, sample"):
        run_benchmark(bundle, task="scoring")

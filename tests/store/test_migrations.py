"""Directories of earlier formats open, report and are reused, and no result is overwritten.

The first release wrote the files in format1/, and commit 8b41688 wrote those in format2/.
"""

import importlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import uapjax
from uapjax.run import loop
from uapjax.store.checkpoints import RunMismatchError

# The settings that each directory was written with.
SEED_COUNTS = {"format1": 2, "format2": 1}
RADII = {"format1": 0.05, "format2": 0.3}


@pytest.fixture(params=["format1", "format2"])
def legacy_directory(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / request.param)


@pytest.fixture
def model(legacy_directory):
    return importlib.import_module(f"tests.store.{legacy_directory.name}.model").make()


@pytest.fixture
def forbid_steps(monkeypatch):
    monkeypatch.setattr(loop, "_run_loop", None)


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in directory.rglob(pattern) if path.is_file()}


def craft_noise(model, legacy_directory, out):
    """Repeat the call that wrote `unfinished`."""
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", RADII[legacy_directory.name]), gradients=40)
    return uapjax.craft(model, np.load(legacy_directory / "fit.npy"), attack, out=out)


def test_load_perturbation_with_legacy_format_keeps_meta_and_score(legacy_directory, model):
    paths = list(legacy_directory.glob("sweep/*/perturbation.npz"))
    assert len(paths) == 2 * SEED_COUNTS[legacy_directory.name]
    for path in paths:
        perturbation = uapjax.load_perturbation(path.parent)
        assert perturbation.meta == json.loads(str(np.load(path)["meta"]))
        assert (perturbation.history == {}) == (legacy_directory.name == "format1")
        (score,) = json.loads(path.with_name("result.json").read_text())["scores"]
        result = uapjax.evaluate(model, np.load(legacy_directory / "test.npy"), perturbation)
        assert result.fooling_rate == score["fooling_rate"]
        assert result.overlap == 0


def test_report_with_legacy_format_gives_stored_rates(legacy_directory):
    stored_table = (legacy_directory / "sweep/report.md").read_text()
    rows = uapjax.report(legacy_directory / "sweep").rows
    assert [row["n"] for row in rows] == 2 * [SEED_COUNTS[legacy_directory.name]]
    assert all(row["fooling rate"] in stored_table for row in rows)
    if legacy_directory.name == "format1":  # it has no manifest, so the table may contain edits
        assert (legacy_directory / "sweep/report.old.md").read_text() == stored_table


def test_sweep_with_legacy_format_crafts_only_attacks_whose_version_increased(legacy_directory):
    out = legacy_directory / "sweep"
    old_files = read_files(out, "perturbation.npz")
    old_rates = {row["fooling rate"] for row in uapjax.report(out).rows}
    assert not any(result.error for result in uapjax.sweep(legacy_directory / "sweep.toml", out))
    files = read_files(out, "perturbation.npz")
    assert old_files.items() <= files.items()
    new_names = [path.parent.name for path in files.keys() - old_files.keys()]
    assert ["noise" in name for name in new_names] == SEED_COUNTS[legacy_directory.name] * [True]
    assert old_rates <= {row["fooling rate"] for row in uapjax.report(out).rows}


def test_craft_with_legacy_result_reuses_it_until_behavior_version_changes(
    legacy_directory, model, forbid_steps, monkeypatch
):
    (out,) = legacy_directory.glob("sweep/*deepfool*s0*")
    expected_files = read_files(legacy_directory)
    attack = uapjax.UniversalDeepFool(uapjax.load_perturbation(out).ball, max_passes=2)
    images = np.load(legacy_directory / "fit.npy")
    actual = uapjax.craft(model, images, attack, out=out)
    np.testing.assert_array_equal(actual.delta, np.load(out / "perturbation.npz")["delta"])
    monkeypatch.setattr(uapjax.UniversalDeepFool, "behavior_version", 2)
    with pytest.raises(RunMismatchError, match="different run"):
        uapjax.craft(model, images, attack, out=out)
    assert read_files(legacy_directory) == expected_files


def test_train_with_legacy_cache_reuses_weights(legacy_directory, model, forbid_steps):
    stored = np.load(next(legacy_directory.glob("trained/*/weights.npz")))
    settings = json.loads(str(stored["meta"]))["attack"]
    recipe = uapjax.Training(settings["epochs"], settings["batch_size"], settings["learning_rate"])
    images = np.load(legacy_directory / "fit.npy")
    labels = np.arange(len(images)) % model.num_classes
    trained = uapjax.train(model, (images, labels), recipe, cache=legacy_directory / "trained")
    np.testing.assert_array_equal(jax.tree.leaves(trained.params)[0], stored["weights0"])


def test_craft_rejects_legacy_checkpoint_without_writing(legacy_directory, model):
    expected_files = read_files(legacy_directory)
    with pytest.raises(RunMismatchError, match="unfinished run from an earlier version"):
        craft_noise(model, legacy_directory, legacy_directory / "unfinished")
    assert read_files(legacy_directory) == expected_files

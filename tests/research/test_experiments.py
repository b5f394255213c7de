"""The scripts in experiments/, run in this process, and the launcher of reproduce.py."""

import csv
import json
import runpy
import sys

import numpy as np
import pytest

from experiments.reproduction.launcher import run_scripts
from tests.helpers import ROOT, make_random_affine_model
from uapjax.research import scores
from uapjax.run import loop

pytest.importorskip("tyro")
pytestmark = pytest.mark.xdist_group("experiments")
SCRIPT_DIRECTORY = ROOT / "experiments"
SCRIPTS = sorted(path.stem for path in SCRIPT_DIRECTORY.glob("*.py") if path.stem != "reproduce")


def run_script(monkeypatch, name, *flags):
    """Do what `python experiments/NAME.py FLAGS` does, in this process."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
    monkeypatch.syspath_prepend(SCRIPT_DIRECTORY)
    runpy.run_path(str(SCRIPT_DIRECTORY / f"{name}.py"), run_name="__main__")


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """One directory for the module, so that the scripts reuse each other's runs."""
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_with_smoke_preset_writes_table_and_figure(monkeypatch, output_directory, name):
    run_script(monkeypatch, name, "--preset", "smoke", "--out", output_directory)
    json_rows = read_json(output_directory / f"{name}.json")["rows"]
    csv_rows = list(csv.DictReader((output_directory / f"{name}.csv").read_text().splitlines()))
    assert json_rows
    assert csv_rows == [{key: str(value) for key, value in row.items()} for row in json_rows]
    assert (output_directory / f"{name}.png").stat().st_size > 5000
    assert (output_directory / f"{name}.pdf").exists()


@pytest.mark.parametrize("name", ["transfer_matrix", "baselines", "subspace_svd"])
def test_script_on_second_run_reads_cached_scores(monkeypatch, output_directory, name):
    run_script(monkeypatch, name, "--out", output_directory)
    monkeypatch.setattr(scores, "evaluate", None)  # any further evaluation fails
    run_script(monkeypatch, name, "--out", output_directory)


def test_reproduce_reuses_existing_runs_and_writes_claims(monkeypatch, output_directory):
    run_script(monkeypatch, "fooling_rates", "--out", output_directory)
    mtimes = {path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/*.npz")}
    assert mtimes

    flags = ["--out", output_directory, "--jobs", 2, "--only", "fooling_rates", "diversity"]
    run_script(monkeypatch, "reproduce", *flags)

    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes
    lenet_rates = [
        row["fooling_rate"]
        for row in read_json(output_directory / "fooling_rates.json")["rows"]
        if row["model"] == "lenet" and row["norm"] == "linf"
    ]
    lines = (output_directory / "claims.md").read_text().splitlines()
    first_finding = next(line for line in lines if line.startswith("| 1 "))
    assert f"linf: {100 * np.mean(lenet_rates):.1f} to" in first_finding


def test_reproduce_with_empty_only_writes_claims_without_running_scripts(monkeypatch, tmp_path):
    results = (SCRIPT_DIRECTORY / "results/mnist/diversity.json").read_bytes()
    (tmp_path / "diversity.json").write_bytes(results)
    run_script(monkeypatch, "reproduce", "--only", "--jobs", 1, "--out", tmp_path)
    assert (tmp_path / "claims.md").exists()
    assert not (tmp_path / "runs").exists()


def test_cifar_preset_holds_out_test_split_of_data_flag(monkeypatch, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for file_name, image_count in (("data_batch_1.bin", 30), ("test_batch.bin", 20)):
        records = rng.integers(0, 256, (image_count, 3073), np.uint8)
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        records[:, 0] = make_random_affine_model(0, (32, 32, 3), 10)(images).argmax(axis=1)
        (tmp_path / file_name).write_bytes(records.tobytes())
    (tmp_path / "model.py").write_text(
        "from tests.helpers import make_random_affine_model\n"
        "def make(): return make_random_affine_model(0, (32, 32, 3), 10)"
    )
    flags = ["--preset", "cifar", "--models", f"{tmp_path}/model.py:make", "--seeds", 0]
    flags += ["--num-images", 30, "--held-out-images", 20, "--max-passes", 1]
    flags += ["--out", tmp_path / "out"]

    run_script(monkeypatch, "dominant_labels", *flags, "--data", tmp_path)
    assert "overlap" not in capsys.readouterr().err

    with pytest.raises(SystemExit):  # a single file has no test split
        run_script(monkeypatch, "dominant_labels", *flags, "--data", tmp_path / "data_batch_1.bin")
    assert "test" in capsys.readouterr().err


def test_scripts_with_attack_flag_share_perturbations(monkeypatch, tmp_path):
    flags = ["--attack", "noise", "--gradients", 200, "--out", tmp_path]
    run_script(monkeypatch, "sample_size", *flags)
    monkeypatch.setattr(loop, "run_steps", None)  # any further crafting fails
    run_script(monkeypatch, "dominant_labels", *flags)
    assert read_json(tmp_path / "dominant_labels.json")["setup"]["attack"]["attack"] == "noise"


def test_paper_preset_without_inputs_lists_all_missing_paths(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("UAPJAX_DATA", str(tmp_path))
    flags = ["--preset", "paper", "--models", "a/b/vgg-f.mat", "--out", tmp_path / "out"]
    with pytest.raises(SystemExit):
        run_script(monkeypatch, "fooling_rates", *flags)
    error_message = capsys.readouterr().err
    for missing_name in ("train", "val", "vgg-f.mat"):
        assert missing_name in error_message
    assert not (tmp_path / "out").exists()


def test_run_scripts_after_failure_terminates_and_skips_other_scripts(tmp_path):
    sources = {
        "slow": "import time; time.sleep(100)",
        "failing": "raise SystemExit(3)",
        "skipped": "1 / 0",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(f"open(__file__ + '.started', 'w'); {source}")
    assert run_scripts([tmp_path / f"{name}.py" for name in sources], [], job_count=2) == 3
    assert not (tmp_path / "skipped.py.started").exists()


def test_run_scripts_divides_gpu_memory_between_jobs(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    script = tmp_path / "limit.py"
    script.write_text("import os; print(os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'])")
    assert run_scripts([script], [], job_count=3) == 0
    assert "limit: 0.25\n" in capsys.readouterr().out

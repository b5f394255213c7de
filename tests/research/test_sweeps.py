"""Sweeps: reading the file, crafting and scoring the cells, and resuming."""

import json
import random
import time

import numpy as np
import pytest

import uapjax
from tests.helpers import (
    make_random_affine_model,
    make_random_images,
    start_process,
    wait_for_process,
)
from uapjax import InputError
from uapjax.research import scores
from uapjax.research.sweeps.cells import select_shard
from uapjax.research.sweeps.grid import expand_grid, read_sweep
from uapjax.run import loop

MODEL = "tests.helpers:make_random_affine_model"
SWEEP_TEXT = f"""model = "{MODEL}"
data = "fit.npy"
held_out = "test.npy"
eps = [0.05, "20/255"]
seed = [0, 1]

[[attack]]
name = "noise"
gradients = 400

[[attack]]
name = "deepfool"
num_images = 20
"""


@pytest.fixture
def sweep_path(tmp_path):
    np.save(tmp_path / "fit.npy", make_random_images(50))
    np.save(tmp_path / "test.npy", make_random_images(100, seed=1))
    (tmp_path / "sweep.toml").write_text(SWEEP_TEXT)
    return tmp_path / "sweep.toml"


def make_transfer_model():
    return make_random_affine_model(1)


def get_fooling_rates(results):
    return [result.scores[0]["fooling_rate"] for result in results]


def list_files(directory):
    """Return the relative paths of the files under `directory`, other than hidden files."""
    paths = directory.rglob("[!.]*")
    return {path.relative_to(directory) for path in paths if path.suffix and not path.is_dir()}


def read_files(directory):
    return {path: (directory / path).read_bytes() for path in list_files(directory)}


def test_sweep_matches_single_runs_and_reuses_them(sweep_path, tmp_path, monkeypatch):
    results = uapjax.sweep(sweep_path, tmp_path / "out")
    assert len(results) == 8
    model = make_random_affine_model()
    for cell, (score,), error, _ in results:
        assert error is None
        images = uapjax.Reader(make_random_images(50), model).subset(cell.num_images, cell.seed)
        expected = uapjax.craft(model, images, cell.attack, cell.seed)
        actual = uapjax.load_perturbation(tmp_path / "out" / cell.name)
        np.testing.assert_allclose(actual.delta, expected.delta, atol=1e-4)
        evaluation = uapjax.evaluate(model, make_random_images(100, seed=1), expected)
        assert score["fooling_rate"] == evaluation.fooling_rate

    monkeypatch.setattr(loop, "_run_loop", None)
    sweep_path.write_text(
        f'transfer_to = "tests.research.test_sweeps:make_transfer_model"\n{SWEEP_TEXT}'
    )
    results_with_transfer = uapjax.sweep(sweep_path, tmp_path / "out")
    assert get_fooling_rates(results_with_transfer) == get_fooling_rates(results)
    assert len(uapjax.report(tmp_path / "out").rows) == 8


def test_sweep_when_finished_evaluates_nothing_and_changes_no_file(
    sweep_path, tmp_path, monkeypatch
):
    results = uapjax.sweep(sweep_path, tmp_path / "out", shard="0/8")
    files_before = read_files(tmp_path / "out")
    monkeypatch.setattr(scores, "evaluate", None)
    assert uapjax.sweep(sweep_path, tmp_path / "out", shard="0/8") == results
    assert read_files(tmp_path / "out") == files_before


def test_sweep_with_failing_transfer_model_records_other_scores(sweep_path, tmp_path):
    sweep_path.write_text(f'transfer_to = "missing.py:make"\n{SWEEP_TEXT}')
    (result,) = uapjax.sweep(sweep_path, tmp_path / "out", shard="0/8")
    assert "missing.py" in result.error
    record = json.loads((tmp_path / "out" / result.cell.name / "result.json").read_text())
    assert [score["evaluated_on"] for score in record["scores"]] == [MODEL]


def test_sweep_continues_after_cell_failure(sweep_path, tmp_path, cli):
    sweep_path.write_text(SWEEP_TEXT.replace("num_images = 20", "num_images = [20, 51]"))
    assert "12 cells" in cli("sweep", sweep_path, "--dry-run")[1]
    assert not (tmp_path / "out").exists()

    status, stdout, stderr = cli("sweep", sweep_path, "--out", tmp_path / "out")

    assert status == 1
    assert "8 of 12" in stdout
    assert stderr.count("51 images were asked for") == 4


def test_sweep_writes_to_fsspec_url(sweep_path):
    uapjax.sweep(sweep_path, "memory://bucket/sweep", shard="1/4")
    assert sum(row["n"] for row in uapjax.report("memory://bucket/sweep").rows) == 2


@pytest.mark.parametrize("first_index", [0, 1])
def test_select_shard_counting_from_0_or_1_covers_every_cell_once(sweep_path, first_index):
    cells = read_sweep(sweep_path)
    selected_names = [
        cell.name
        for shard_index in range(first_index, first_index + 3)
        for cell in select_shard(cells, f"{shard_index}/3")
    ]
    assert sorted(selected_names) == sorted(cell.name for cell in cells)


@pytest.mark.parametrize("shard", ["4/3", "0/0", "one"])
def test_select_shard_with_invalid_shard_raises(shard):
    with pytest.raises(InputError, match=shard):
        select_shard([], shard)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SWEEP_TEXT.replace("\n", "\r\n"),
        SWEEP_TEXT.replace("num_images = 20", 'Num-Images = ["20"]')
        .replace("400", "4e2")
        .replace('"noise"', '"Noise"'),
        SWEEP_TEXT.replace("0.05", '"0.050"').replace("[0, 1]", "[0, 1, 1]"),
    ],
    ids=["bom-and-crlf", "case-and-number-spelling", "quoted-number-and-duplicate"],
)
def test_read_sweep_with_equivalent_spelling_returns_same_cells(sweep_path, text):
    expected = read_sweep(sweep_path)
    sweep_path.write_bytes(text.encode())
    assert read_sweep(sweep_path) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "sed", "'sed'; did you mean 'seed'"),
        ("gradients", "gradient", "'gradient'"),
        ("gradients", "spending", "no setting 'spending'"),
        ("num_images", "target", "no setting 'target'"),
        ('"20/255"', "20/255", "line 4.*quotes"),
        ('"20/255"', "20", "20/255"),
        ("[0, 1]", "[0.5]", "seed=0.5.*integer"),
        ("[0, 1]", "[]", "empty"),
        ("[0, 1]", "true", "seed"),
        ('held_out = "test.npy"', "", "held_out"),
    ],
)
def test_read_sweep_with_invalid_setting_names_the_cause(sweep_path, old, new, message):
    sweep_path.write_text(SWEEP_TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_sweep(sweep_path)


def test_expand_grid_with_too_many_cells_raises():
    config = {"model": "m", "data": "a", "held_out": "b", "eps": 0.1}
    with pytest.raises(InputError, match="limit"):
        expand_grid(config | {"seed": range(999), "gradients": range(1, 999)})


def test_sweep_after_repeated_sigkill_matches_uninterrupted_run(sweep_path, tmp_path):
    pytest.importorskip("tyro")
    long_sweep_text = SWEEP_TEXT.replace("400", "80_000").replace("[0, 1]", "[0, 1, 2]")
    sweep_path.write_text(long_sweep_text + "max_passes = 30\ngoal = 1\n")
    uninterrupted_directory = tmp_path / "uninterrupted"
    killed_directory = tmp_path / "killed"

    def start_sweep(directory):
        flags = ("--out", directory, "--checkpoint-seconds", 0)
        return start_process("-m", "uapjax", "sweep", sweep_path, *flags)

    wait_for_process(start_sweep(uninterrupted_directory))
    rng = random.Random(0)
    for _ in range(6):
        files_before = list_files(killed_directory)
        process = start_sweep(killed_directory)
        while process.poll() is None and list_files(killed_directory) == files_before:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.04))
        was_running = process.poll() is None
        process.kill()
        process.communicate()
        assert was_running
    wait_for_process(start_sweep(killed_directory))

    uapjax.report(uninterrupted_directory)
    uapjax.report(killed_directory)
    expected_files = read_files(uninterrupted_directory)
    assert read_files(killed_directory) == expected_files
    for path, contents in expected_files.items():
        if path.suffix == ".json":
            assert json.loads(contents)["scores"]

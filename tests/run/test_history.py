"""The history, the callback and the progress lines of a run."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.attacks.test_fit import ATTACKS, IMAGES
from tests.helpers import make_random_affine_model
from uapjax.run import progress
from uapjax.store import history


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20))
def test_history_with_any_chunk_lengths_keeps_bounded_strided_rows(lengths):
    run_history = history.History()
    step_count = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "MAX_ROWS", 16)
        for length in lengths:
            run_history.extend(step_count, {"step": np.arange(step_count, step_count + length)})
            step_count += length
    column = run_history.columns["step"]
    assert column.tolist() == list(range(0, step_count, run_history.stride))
    assert min(step_count, 9) <= len(column) <= 16


def test_craft_passes_complete_info_of_every_step_to_callback(tmp_path):
    calls = []
    perturbation = uapjax.craft(
        make_random_affine_model(),
        IMAGES,
        ATTACKS["user"],
        out=tmp_path,
        callback=lambda step, info: calls.append((step, info)),
    )
    steps, infos = zip(*calls, strict=True)
    assert list(steps) == perturbation.history_steps.tolist() == list(range(len(calls)))
    np.testing.assert_array_equal(np.clip(infos[-1]["array"], -0.05, 0.05), perturbation.delta)
    stored_history = uapjax.load_perturbation(tmp_path).history
    assert {name: values.tolist() for name, values in stored_history.items()} == {
        name: [info[name] for info in infos] for name in ("loss", "more/top")
    }


@pytest.mark.parametrize(("interval_seconds", "is_printed"), [(0, True), (1e9, False)])
def test_progress_without_terminal_prints_lines_at_interval(
    monkeypatch, capsys, interval_seconds, is_printed
):
    monkeypatch.setattr(progress, "LINE_SECONDS", interval_seconds)
    uapjax.craft(make_random_affine_model(), IMAGES, ATTACKS["noise"], progress=True)
    stderr = capsys.readouterr().err
    assert ("ProjectedNoise: 20/20 steps" in stderr and "loss" in stderr) == is_printed
    assert "\r" not in stderr

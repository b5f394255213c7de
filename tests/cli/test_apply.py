"""`uapjax apply` never overwrites, and resumes."""

import numpy as np
import pytest

import uapjax
from tests.helpers import save_image
from uapjax.store.storage import Directory


@pytest.fixture
def run_apply(cli, tmp_path):
    for name in ("a", "b", "sub/c"):
        save_image(tmp_path / f"in/{name}.png", np.full((4, 4, 3), 100, np.uint8))

    def run_with_level(level):
        np.save(tmp_path / "v.npy", np.full((4, 4, 3), level / 255))
        return cli("apply", tmp_path / "v.npy", tmp_path / "in", "--out", tmp_path / "out")

    return run_with_level


def read_levels(directory):
    return [np.asarray(image).max() for image in uapjax.load_data(directory)]


def test_interrupted_apply_completes_and_other_perturbation_is_refused(run_apply, tmp_path):
    assert run_apply(5)[0] == 0
    (tmp_path / "out/a.png").unlink()
    assert "exists already" in run_apply(9)[2]
    assert read_levels(tmp_path / "out") == [105, 105]
    assert run_apply(5)[0] == 0
    assert read_levels(tmp_path / "out") == [105, 105, 105]


def test_concurrent_apply_is_refused(run_apply, tmp_path):
    with Directory(tmp_path / "out").acquire_lock():
        assert "another process" in run_apply(5)[2]
    assert not list(tmp_path.glob("out/*.png"))


def test_output_directory_with_added_image_keeps_all_images(run_apply, tmp_path, caplog):
    run_apply(5)
    save_image(tmp_path / "out/z.png", np.full((4, 4, 3), 7, np.uint8))
    assert read_levels(tmp_path / "out") == [105, 105, 105, 7]
    assert read_levels(tmp_path) == [100, 100, 100, 7]
    assert "skipping 3 image(s) that uapjax wrote" in caplog.text

"""Restarts under `vmap` and images that stay on the device match the sequential loop."""

import os
import signal

import jax
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, Patch, ProjectedNoise
from uapjax.backend import sizing
from uapjax.errors import Interrupted
from uapjax.run import feed, loop
from uapjax.run.crafting import craft_jobs, make_attack_job

pytestmark = pytest.mark.usefixtures("accelerator")
IMAGES = make_random_images(50)
SETTINGS = {"gradients": 400, "batch_size": 4, "trials": 3}
ATTACKS = {
    "ball": ProjectedNoise(Ball("l2", 0.2), **SETTINGS),
    "patch": ProjectedNoise(Patch(2), target=1, **SETTINGS),
}


@pytest.fixture
def run_counts(monkeypatch):
    """Return a list that receives the number of runs in each device call."""
    counts = []
    original = loop.run_steps

    def record_run_count(model, step_ranges, *args):
        counts.append(len(step_ranges))
        return original(model, step_ranges, *args)

    monkeypatch.setattr(loop, "run_steps", record_run_count)
    return counts


def assert_runs_equal(actual, expected):
    np.testing.assert_allclose(actual.delta, expected.delta, atol=1e-4)
    np.testing.assert_allclose(actual.history["loss"], expected.history["loss"], atol=1e-4)


@pytest.mark.parametrize("name", ATTACKS)
def test_vmapped_restarts_match_sequential_restarts(name, run_counts, monkeypatch):
    model = make_random_affine_model()
    actual = uapjax.craft(model, IMAGES, ATTACKS[name], seed=1)
    assert set(run_counts) == {3, 1}
    assert_runs_equal(uapjax.fit(jax.random.key(1), model, IMAGES, ATTACKS[name]), actual)

    run_counts.clear()
    monkeypatch.setattr(sizing, "should_vmap_restarts", lambda *_: False)
    monkeypatch.setattr(sizing, "get_block_length", lambda *_: 1)
    expected = uapjax.craft(model, IMAGES, ATTACKS[name], seed=1)
    assert set(run_counts) == {1}
    assert_runs_equal(actual, expected)
    assert actual.meta == expected.meta


def test_restarts_of_several_jobs_share_one_call(run_counts, tmp_path):
    model = make_random_affine_model()
    jobs = [make_attack_job(model, IMAGES, ATTACKS["ball"], seed) for seed in (0, 1)]
    jobs[0].set_output_directory(tmp_path, "perturbation.npz")
    uapjax.craft(model, IMAGES, ATTACKS["ball"], out=tmp_path)
    _, actual = craft_jobs(jobs)
    assert max(run_counts) == 6
    assert_runs_equal(actual, uapjax.craft(model, IMAGES, ATTACKS["ball"], seed=1))


@pytest.mark.parametrize("interrupted_run_count", [3, 1], ids=["in the restarts", "after them"])
def test_craft_resumes_after_sigterm(interrupted_run_count, tmp_path, monkeypatch):
    model = make_random_affine_model()
    expected = uapjax.craft(model, IMAGES, ATTACKS["ball"])
    original = loop.run_steps

    def send_sigterm_and_run(model, step_ranges, *args):
        if len(step_ranges) == interrupted_run_count:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(model, step_ranges, *args)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(loop, "run_steps", send_sigterm_and_run)
        uapjax.craft(model, IMAGES, ATTACKS["ball"], out=tmp_path)
    actual = uapjax.craft(model, IMAGES, ATTACKS["ball"], out=tmp_path)
    np.testing.assert_array_equal(actual.delta, expected.delta)
    assert actual.meta["gradients"] == expected.meta["gradients"]


def test_craft_with_restarts_calls_callback_in_step_order():
    steps = []
    uapjax.craft(
        make_random_affine_model(),
        IMAGES,
        ATTACKS["ball"],
        callback=lambda step, _: steps.append(step),
    )
    assert steps == list(range(100))


@pytest.mark.parametrize(
    "attack",
    [ATTACKS["ball"], uapjax.presets.sga(Ball("l2", 0.2), batch_size=8, gradients=800)],
    ids=["sharded", "unsharded"],
)
def test_resident_images_are_read_once_and_match_streamed_images(attack, monkeypatch):
    image_counts = []
    read_pixels = feed.Feed._read_pixels

    def count_images(self, indices):
        image_counts.append((indices >= 0).sum())
        return read_pixels(self, indices)

    monkeypatch.setattr(feed.Feed, "_read_pixels", count_images)
    monkeypatch.setattr(sizing, "get_batches_per_call", lambda *_: 2)
    # The last image is float32, and so is the chunk that contains it.
    images = [*np.uint8(255 * IMAGES[:-1]), IMAGES[-1]]
    resident = uapjax.craft(make_random_affine_model(), images, attack)
    assert sum(image_counts) == len(IMAGES)

    monkeypatch.setattr(sizing, "get_max_resident_bytes", lambda: 0)
    streamed = uapjax.craft(make_random_affine_model(), images, attack)
    assert sum(image_counts) > 4 * len(IMAGES)
    assert_runs_equal(resident, streamed)

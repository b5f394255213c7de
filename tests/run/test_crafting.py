"""`craft` identifies, resumes and reuses runs, and loses no data after a failure."""

import errno
import os
import signal
import uuid

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, InputError, ProjectedNoise, UniversalDeepFool, craft
from uapjax.errors import Interrupted
from uapjax.run import loop
from uapjax.run.jobs import Job
from uapjax.run.state import Run
from uapjax.store import storage
from uapjax.store.checkpoints import RunMismatchError

BALL = Ball("linf", 0.05)
NOISE = ProjectedNoise(BALL, gradients=160, trials=2, augment=True)
DEEPFOOL = UniversalDeepFool(BALL, goal=1, max_passes=3)


def run_craft(out, attack=NOISE):
    return craft(
        make_random_affine_model(), make_random_images(13), attack, out=out, checkpoint_seconds=0
    )


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def call_at_step(monkeypatch):
    """Return a function that schedules one call of `action` for when a run reaches `step`."""
    record_steps = Run.record_steps
    monkeypatch.setattr(loop, "_CALL_SECONDS", 0)

    def schedule_action(step, action):
        pending_actions = [action]

        def record_and_call(self, *args):
            means = record_steps(self, *args)
            if self.step == step and pending_actions:
                pending_actions.pop()()
            return means

        monkeypatch.setattr(Run, "record_steps", record_and_call)

    return schedule_action


@pytest.fixture(params=["disk", "bucket"])
def out(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "run")
    return f"memory://bucket/{uuid.uuid4().hex}"


@pytest.mark.parametrize("attack", [NOISE, DEEPFOOL], ids=["noise", "deepfool"])
def test_craft_resumed_after_sigterm_writes_identical_bytes(out, attack, call_at_step, caplog):
    caplog.set_level("INFO", "uapjax")
    expected = run_craft(None, attack).to_bytes()
    call_at_step(17, send_sigterm)
    with pytest.raises(Interrupted) as interruption:
        run_craft(out, attack)
    assert interruption.value.code == 143
    run_craft(out, attack)
    assert "from step 17" in caplog.text
    assert storage.Directory(out).read("perturbation.npz") == expected
    assert set(storage.Directory(out).list_names()) - {".lock"} == {"perturbation.npz"}


def test_craft_reuses_finished_run(out, call_at_step):
    expected = run_craft(out)
    call_at_step(1, lambda: pytest.fail("the run was repeated"))
    assert run_craft(out).to_bytes() == expected.to_bytes()


@pytest.mark.parametrize("is_finished", [True, False])
def test_craft_rejects_directory_of_different_run(tmp_path, call_at_step, is_finished):
    if is_finished:
        run_craft(tmp_path)
    else:
        call_at_step(5, send_sigterm)
        with pytest.raises(Interrupted):
            run_craft(tmp_path)
    expected_files = read_files(tmp_path)
    changed_arguments = {
        "weights": (make_random_affine_model(1), make_random_images(13), NOISE),
        "data": (make_random_affine_model(), make_random_images(13, seed=1), NOISE),
        "attack": (
            make_random_affine_model(),
            make_random_images(13),
            NOISE.replace(ball=Ball("linf", 0.1)),
        ),
        "seed": (make_random_affine_model(), make_random_images(13), NOISE, 1),
    }
    for difference, arguments in changed_arguments.items():
        with pytest.raises(RunMismatchError, match=f"different run.*{difference}"):
            craft(*arguments, out=tmp_path)
    assert read_files(tmp_path) == expected_files


def test_craft_rejects_checkpoint_with_different_state_structure(tmp_path, call_at_step):
    """Renaming the keys reorders the leaves of the state, and leaves the run id unchanged."""

    def make_attack(delta_key, count_key):
        class Counter(uapjax.Attack):
            def init(self, key, classifier):
                return dict.fromkeys((delta_key, count_key), jnp.zeros(classifier.input_shape))

            def step(self, key, state, classifier, batch):
                return {name: value + 1 for name, value in state.items()}, {}

            def delta(self, state):
                return sum(state.values())

        return Counter(BALL)

    call_at_step(2, send_sigterm)
    with pytest.raises(Interrupted):
        run_craft(tmp_path, make_attack("delta", "count"))
    expected_files = read_files(tmp_path)
    with pytest.raises(RunMismatchError, match="unfinished run from an earlier version"):
        run_craft(tmp_path, make_attack("delta", "total"))
    assert read_files(tmp_path) == expected_files


def test_identity_depends_on_user_optimizer_and_loss():
    def get_identity(learning_rate, exponent):
        attack = ProjectedNoise(
            BALL, optax.adam(learning_rate), lambda z, y: jnp.sum(z**exponent), gradients=4
        )
        return Job(make_random_affine_model(), make_random_images(5), attack).identity

    assert get_identity(0.1, 2) == get_identity(0.1, 2)
    assert get_identity(0.2, 2) != get_identity(0.1, 2) != get_identity(0.1, 3)


@pytest.mark.parametrize("corrupt_count", [1, 2])
def test_craft_recovers_from_truncated_checkpoints(tmp_path, call_at_step, caplog, corrupt_count):
    call_at_step(9, send_sigterm)
    with pytest.raises(Interrupted):
        run_craft(tmp_path)
    for path in sorted(tmp_path.glob("checkpoint*"))[-corrupt_count:]:
        path.write_bytes(path.read_bytes()[:500])
    assert run_craft(tmp_path).to_bytes() == run_craft(None).to_bytes()
    assert caplog.text.count("is corrupt") == corrupt_count


def test_craft_on_full_disk_keeps_checkpoints_and_resumes(tmp_path, call_at_step, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        call_at_step(9, lambda: patch.setattr(os, "fsync", raise_no_space))
        with pytest.raises(OSError, match=r"No space left.*intact"):
            run_craft(tmp_path)
    assert len(list(tmp_path.glob("checkpoint*"))) == 2
    assert not list(tmp_path.glob("*partial"))
    assert run_craft(tmp_path).to_bytes() == run_craft(None).to_bytes()


def test_craft_with_concurrent_run_in_same_directory_finishes_once(out, call_at_step):
    """On a disk the second run raises. In a bucket it takes over, and the first one raises."""
    error_messages = []

    def try_craft():
        try:
            run_craft(out)
        except InputError as error:
            error_messages.append(str(error))

    call_at_step(9, try_craft)
    try_craft()
    assert len(error_messages) == 1
    assert "another process" in error_messages[0]
    assert storage.Directory(out).read("perturbation.npz") == run_craft(None).to_bytes()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.round(x * 8), "gradient is zero"),
        (lambda x: x + jnp.sqrt(x - x), "gradient is NaN"),
        (jnp.arccosh, "logits are NaN"),
    ],
)
def test_craft_rejects_model_with_unusable_gradient_or_logits(function, message):
    model = uapjax.Classifier.from_function(
        lambda _, x: function(x.reshape(len(x), -1)), None, (4, 4, 1)
    )
    with pytest.raises(InputError, match=message):
        craft(model, make_random_images(8) ** np.arange(1, 9).reshape(8, 1, 1, 1), NOISE)

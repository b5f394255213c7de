"""Run every sharded code path and save the results. `test_sharding.py` starts this as a process.

Usage: on_devices.py OUTPUT_DIRECTORY KILL_STEP [COORDINATOR HOST_INDEX]
"""

import os
import signal
import sys

import jax
import numpy as np

output_directory, kill_step, *cluster = sys.argv[1:]
if cluster:
    coordinator, host_index = cluster
    jax.distributed.initialize(
        coordinator,
        2,
        int(host_index),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )

import uapjax  # noqa: E402
from tests.helpers import make_random_affine_model, make_random_images  # noqa: E402
from uapjax.backend import hosts, sizing  # noqa: E402
from uapjax.run import loop  # noqa: E402
from uapjax.run.state import Run  # noqa: E402

record_steps = Run.record_steps


def record_steps_and_kill(self, *args):
    """Kill the last host when a run reaches `kill_step`."""
    means = record_steps(self, *args)
    if self.step == int(kill_step) and jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return means


class RecordingSource:
    """A source of (image, label) pairs that records which indices are read."""

    def __init__(self, images):
        self.images = images
        self.read_indices = set()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        assert type(index) is int
        self.read_indices.add(index)
        return self.images[index], index % 5


def check_long_message_is_sent_in_bounded_chunks():
    chunk_sizes = []
    run_collective = hosts._run_collective

    def record_chunk_size(chunk, *args):
        chunk_sizes.append(chunk.size)
        return run_collective(chunk, *args)

    hosts._MAX_CHUNK_BYTES = 4096
    hosts._run_collective = record_chunk_size
    rows = np.random.default_rng(0).random((3, 1251))
    np.testing.assert_array_equal(hosts.map_rows(lambda indices: rows[indices], 3), rows)
    assert max(chunk_sizes) <= 4096
    assert hosts.run_on_primary(rows[jax.process_index()].tobytes) == rows[0].tobytes()


def check_host_without_rows_receives_result():
    assert hosts.map_rows(lambda indices: ["label"] * len(indices), 1) == ["label"]
    assert hosts.map_rows(lambda indices: {"index": indices}, 1)["index"].tolist() == [0]


def check_error_on_one_host_is_raised_on_all_hosts():
    def fail_on_second_row(indices):
        if 1 in indices:
            raise uapjax.InputError("row 1 is invalid")

    with np.testing.assert_raises_regex(uapjax.InputError, "row 1 is invalid"):
        hosts.map_shards(fail_on_second_row, 2)


Run.record_steps = record_steps_and_kill
loop._CALL_SECONDS = 0
model = make_random_affine_model()
ball = uapjax.Ball("l2", 0.3)
source = RecordingSource(make_random_images(23))
results = {}
attacks = {
    "noise": uapjax.ProjectedNoise(ball, gradients=60, batch_size=2, augment=True),
    "classic": uapjax.presets.classic(ball, gradients=60, batch_size=6),
    "blocks": uapjax.UniversalDeepFool(ball, block_size=6, max_passes=2, goal=1),
}
for name, attack in attacks.items():
    perturbation = uapjax.craft(
        model, source, attack, out=f"{output_directory}/{name}", checkpoint_seconds=0, check=False
    )
    results[name] = perturbation.delta
    results[f"{name} gradients"] = perturbation.meta["gradients"]
    results[f"{name} loss"] = perturbation.history["loss"]
results["minimal"] = uapjax.minimal_perturbations(model, source).perturbation
evaluation = uapjax.evaluate(model, source, perturbation, check=False)
results["attacked"] = evaluation.attacked
results["accuracy"] = evaluation.clean_accuracy
assert sorted(source.read_indices) == list(range(jax.process_index(), 23, jax.process_count()))

check_host_without_rows_receives_result()
check_error_on_one_host_is_raised_on_all_hosts()
if hosts.is_multi_host():
    check_long_message_is_sent_in_bounded_chunks()
baselines = uapjax.analysis.baseline_directions(model, make_random_images(7), seeds=(0, 1))
results["baselines"] = np.concatenate(list(baselines.values()))

results["uneven shards"] = uapjax.evaluate(model, make_random_images(7), perturbation).attacked
sequential_attack = uapjax.UniversalDeepFool(ball, max_passes=2)
results["sequential"] = uapjax.craft(model, make_random_images(7), sequential_attack).delta
trained_model = uapjax.analysis.adversarial_training(
    model, (make_random_images(23), np.arange(23) % 5), ball, uapjax.Training(1, 6)
)
results["trained"] = trained_model.params[0]

# The accelerator loop: images that stay on the devices, and restarts under `vmap`.
sizing.is_on_cpu = lambda: False
sizing.get_device_memory = lambda: 2**30
attack = uapjax.ProjectedNoise(ball, gradients=120, batch_size=2, trials=3)
perturbation = uapjax.craft(model, make_random_images(23), attack, check=False)
results["resident"] = perturbation.delta
results["resident loss"] = perturbation.history["loss"]
np.savez(f"{output_directory}/host{jax.process_index()}.npz", **results)

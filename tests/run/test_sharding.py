"""Several devices and several hosts give the results of one device."""

import signal
import socket

import numpy as np
import pytest

from tests.helpers import make_random_images, save_image, start_process, wait_for_process

pytestmark = pytest.mark.xdist_group("sharding")


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def start_worker(directory, device_count, kill_step=-1, cluster=()):
    return start_process(
        "-m", "tests.run.on_devices", directory, kill_step, *cluster, devices=device_count
    )


def start_two_hosts(directory, kill_step=-1):
    coordinator = get_free_address()
    return [start_worker(directory, 2, kill_step, (coordinator, index)) for index in (0, 1)]


def assert_results_equal(path, expected):
    actual = dict(np.load(path))
    assert len(actual["uneven shards"]) == 7
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def one_device_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("one_device")
    wait_for_process(start_worker(directory, 1))
    return dict(np.load(directory / "host0.npz"))


@pytest.fixture
def disable_compile_cache(monkeypatch):
    """A cache hit on only some hosts deadlocks the job."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")


def test_four_devices_match_one_device(tmp_path, one_device_results):
    wait_for_process(start_worker(tmp_path, 4))
    assert_results_equal(tmp_path / "host0.npz", one_device_results)


def test_run_killed_on_four_devices_resumes_on_one(tmp_path, one_device_results):
    start_worker(tmp_path, 4, kill_step=13).communicate()
    assert list(tmp_path.glob("noise/checkpoint*"))
    wait_for_process(start_worker(tmp_path, 1))
    assert_results_equal(tmp_path / "host0.npz", one_device_results)


def test_two_hosts_resume_after_one_is_killed(tmp_path, one_device_results, disable_compile_cache):
    survivor, killed = start_two_hosts(tmp_path, kill_step=13)
    killed.communicate(timeout=100)
    survivor.kill()  # as a scheduler does
    survivor.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("noise/checkpoint*"))
    for process in start_two_hosts(tmp_path):
        wait_for_process(process)
    for host_index in (0, 1):
        assert_results_equal(tmp_path / f"host{host_index}.npz", one_device_results)


def test_corrupt_image_on_one_host_stops_both_hosts(tmp_path, disable_compile_cache):
    pytest.importorskip("tyro")
    for index, image in enumerate(make_random_images(6)):
        save_image(tmp_path / f"data/{index}.png", np.uint8(image * 255))
    (tmp_path / "data/5.png").write_bytes(b"corrupt")
    command = [
        "-m",
        "uapjax",
        "craft",
        "--model",
        "tests.helpers:make_random_affine_model",
        "--eps",
        0.1,
    ]
    command += ["--data", tmp_path / "data", "--out", tmp_path / "run"]
    command += ["--num-processes", 2, "--coordinator", get_free_address()]
    for process in [start_process(*command, "--process-id", index) for index in (0, 1)]:
        try:
            assert "5.png is not a readable image" in process.communicate(timeout=100)[1]
        finally:
            process.kill()
        assert process.returncode == 2

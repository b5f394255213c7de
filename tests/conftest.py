import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import uapjax

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# One scratch cache for all workers and subprocesses: models are trained, and code compiled, once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="uapjax-tests-")
    os.environ["UAPJAX_CACHE"] = _cache.name
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
# Most of the tests' time goes into compiling.
_FAST_COMPILE_FLAGS = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("XLA_FLAGS", _FAST_COMPILE_FLAGS)
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def bfloat16_on_any_cpu():
    """Pretend that the CPU has bfloat16 instructions, so reduced precision is always tested."""
    from uapjax.backend.cpu import convolution

    convolution.cpu_has_bfloat16 = lambda: True


@pytest.fixture
def accelerator(monkeypatch):
    """Sizes and rewrites are chosen as for a TPU of 16 GiB, and programs run on the real device."""
    import jax

    from uapjax.backend import sizing

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(sizing, "get_device_memory", lambda: 16 * 2**30)


@pytest.fixture(scope="session")
def lenet():
    return uapjax.load_model("lenet")


@pytest.fixture(scope="session")
def digits():
    """(fit images, held-out images, held-out labels)."""
    from uapjax.data.load import load_digits

    return load_digits("train")[0], *load_digits("test")


@pytest.fixture(scope="session")
def real_data():
    root = Path(os.environ.get("UAPJAX_DATA", "data"))
    if not (root / "imagenet/test").is_dir():
        pytest.skip("needs real photographs: set UAPJAX_DATA")
    return root.resolve()


@pytest.fixture(scope="session")
def hub():
    """A function that returns a hub model's directory, and skips the test if that fails."""
    from uapjax.models.pretrained import download_hub_model

    def download_or_skip(name):
        if not os.environ.get("UAPJAX_TEST_HUB"):
            pytest.skip("downloads weights: set UAPJAX_TEST_HUB=1")
        try:
            return download_hub_model(name)
        except uapjax.InputError as error:
            pytest.skip(str(error))

    return download_or_skip


@pytest.fixture
def cli(capsys):
    """A function that runs `uapjax` in this process, and returns (status, stdout, stderr)."""
    pytest.importorskip("tyro")
    from uapjax.cli import main

    def run_command(*args):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
            status = 0
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run_command

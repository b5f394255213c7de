"""Outputs never overwrite a user's files, and caches and locks recover from failures."""

import errno
import fcntl
import os

import numpy as np
import pytest

import uapjax
from tests.helpers import (
    make_random_affine_model,
    make_random_images,
    start_process,
    wait_for_process,
)
from tests.research.test_report import write_cell
from uapjax import InputError
from uapjax.store import compile_cache, outputs, storage


@pytest.mark.parametrize("extension", ["tex", "md", "pdf", "png", "csv"])
def test_report_with_user_file_in_output_directory_writes_nothing(tmp_path, extension):
    write_cell(tmp_path, 0.5)
    user_file = tmp_path / f"report.{extension}"
    user_file.write_text("my thesis")
    with pytest.raises(InputError, match=f"report.{extension} is not from uapjax.*--out"):
        uapjax.report(tmp_path)
    assert list(tmp_path.glob("report*")) == [user_file]
    assert user_file.read_text() == "my thesis"


def test_write_outputs_replaces_earlier_output_unless_edited(tmp_path):
    for content in (b"first", b"second"):
        outputs.write_outputs(storage.Directory(tmp_path), {"report.md": content})
    assert (tmp_path / "report.md").read_bytes() == b"second"
    (tmp_path / "report.md").write_bytes(b"second, with my notes")
    with pytest.raises(InputError, match="edited"):
        outputs.write_outputs(storage.Directory(tmp_path), {"report.md": b"third"})


def test_perturbation_save_overwrites_only_perturbation_files(tmp_path):
    perturbation = uapjax.Perturbation.of(np.zeros((2, 2, 1)))
    perturbation.save(tmp_path / "v.npz")
    perturbation.save(tmp_path / "v.npz")
    np.savez(tmp_path / "data.npz", images=np.ones(3))
    with pytest.raises(InputError, match="not from uapjax"):
        perturbation.save(tmp_path / "data.npz")
    assert np.load(tmp_path / "data.npz")["images"].sum() == 3


def craft_perturbation(output_directory):
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 0.1), gradients=8)
    return uapjax.craft(
        make_random_affine_model(), make_random_images(5), attack, out=output_directory
    )


def test_craft_with_finished_run_neither_locks_nor_writes(tmp_path, monkeypatch):
    directory = tmp_path / "a[1]*"
    directory.mkdir()
    (directory / ".download.partial").touch()
    expected = craft_perturbation(directory)
    monkeypatch.setattr(storage.Directory, "acquire_lock", None)
    monkeypatch.setattr(storage.Directory, "write", None)
    assert craft_perturbation(directory).to_bytes() == expected.to_bytes()
    assert (directory / ".download.partial").exists()


def test_craft_without_flock_support_ignores_stale_lock_file(tmp_path, monkeypatch):
    def raise_unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    (tmp_path / ".lock").write_text("stale")
    assert craft_perturbation(tmp_path).to_bytes() == craft_perturbation(None).to_bytes()


def test_compile_cache_replaces_truncated_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("UAPJAX_CACHE", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    code = """
import jax, pathlib, sys
from uapjax.store.compile_cache import enable_compile_cache
with enable_compile_cache():
    jax.jit(jax.numpy.sin)(1.0)
    (entry,) = pathlib.Path(sys.argv[1]).glob("compiled/jit_sin*")
    entry.write_bytes(entry.read_bytes()[:50])
    jax.clear_caches()
    jax.jit(jax.numpy.sin)(1.0)
    print(entry.stat().st_size)
"""
    assert int(wait_for_process(start_process("-c", code, tmp_path))) > 500


def test_compile_cache_disables_autotune_cache_only_in_read_only_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("UAPJAX_CACHE", str(tmp_path))
    code = """if True:
        import errno, jax, tempfile
        from uapjax.store.compile_cache import enable_compile_cache

        def raise_read_only(**options):
            raise OSError(errno.EROFS, "Read-only file system")

        for _ in ("writable", "read-only"):
            with enable_compile_cache():
                print(jax.config.jax_persistent_cache_enable_xla_caches)
            tempfile.TemporaryFile = raise_read_only
    """
    assert wait_for_process(start_process("-c", code)).split() == [
        "xla_gpu_per_fusion_autotune_cache_dir",
        "none",
    ]


def test_compile_cache_prunes_least_recently_used_autotune_results(tmp_path, monkeypatch):
    names = ["xla_gpu_per_fusion_autotune_cache_dir/old.textproto", "jit_f-cache", "jit_g-cache"]
    for access_time, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (access_time, access_time))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 250)
    compile_cache._prune_entries(tmp_path)
    assert [(tmp_path / name).exists() for name in names] == [False, True, True]

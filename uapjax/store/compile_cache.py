"""JAX's persistent compilation cache, with a size limit and recovery from corrupt entries."""

import contextlib
import glob
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from uapjax.backend import hosts
from uapjax.store import storage

MAX_BYTES = 2 * 2**30
_AUTOTUNE_CACHE = "xla_gpu_per_fusion_autotune_cache_dir"
_WARNING_PATTERN = r"Error (reading|writing) persistent compilation cache entry for '([^']*)'"


def _prune_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_BYTES`.

    JAX's own limit needs a lock file, which fails on a read-only disk and can outlive a process.
    """
    with contextlib.suppress(OSError):
        paths = [*directory.glob("*-cache"), *directory.glob(f"{_AUTOTUNE_CACHE}/**/*")]
        entries = [(path.stat(), path) for path in paths if path.is_file()]
        total_bytes = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            total_bytes += stat.st_size
            if total_bytes > MAX_BYTES:
                path.unlink()


def _is_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True


@contextlib.contextmanager
def enable_compile_cache() -> Iterator[None]:
    """Cache compiled code in the user's cache directory, unless JAX already has a cache.

    A multi-host job gets no cache, because a hit on only some hosts can deadlock it.
    """
    default_directory = storage.get_cache_directory() / "compiled"
    if jax.config.jax_compilation_cache_dir is None and not hosts.is_multi_host():
        _prune_entries(default_directory)
        jax.config.update("jax_compilation_cache_dir", str(default_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # On a GPU, XLA stores its autotuning results there too, and fails if it cannot write them.
    directory = jax.config.jax_compilation_cache_dir
    if directory and "://" not in directory and not _is_writable(Path(directory, _AUTOTUNE_CACHE)):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    show_warning = warnings.showwarning

    def handle_warning(message: Any, *args: Any, **kwargs: Any) -> None:
        """Delete a corrupt entry, which JAX reports and recompiles but never replaces."""
        match = re.match(_WARNING_PATTERN, str(message))
        if match is None or directory != str(default_directory):
            show_warning(message, *args, **kwargs)
        elif match[1] == "reading":
            with contextlib.suppress(OSError):
                for path in default_directory.glob(f"{glob.escape(match[2])}-*-cache"):
                    path.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WARNING_PATTERN)
        warnings.showwarning = handle_warning
        yield

"""Communication between the hosts (processes) of a multi-host job.

Every host runs the same program and must call these functions in the same order. With one host,
they call their argument and return its result. The primary host is process 0.

- `map_rows` and `map_shards` divide work between the hosts and gather the results.
- `run_on_primary` and `print_on_primary` perform a side effect once.
- `propagate_errors` raises one host's exception on all hosts. The three functions that take a
  function already apply it.

Values that cross hosts are arrays, numbers, strings, bytes, None, and lists and dicts of these.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from uapjax.backend import sharding
from uapjax.backend.sharding import AXIS, REPLICATED, SHARDED
from uapjax.errors import InputError

_MAX_CHUNK_BYTES = 2**26  # device memory used by one collective operation
_HEADER_DTYPE = np.dtype([("byte_count", "<i8"), ("error_message", "S1016")])


class RemoteHostError(InputError):
    """Another host raised an exception. The message names that host and the cause."""


def connect_hosts(coordinator: str | None, host_count: int | None, host_index: int | None) -> None:
    """Join a multi-host job.

    `coordinator` is a `host:port` address, or "auto" to let JAX detect the cluster.
    """
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    if coordinator == "auto":
        jax.distributed.initialize()
    elif coordinator and host_count and host_index in range(host_count):
        jax.distributed.initialize(
            coordinator, host_count, host_index, cluster_detection_method="deactivate"
        )
    else:
        raise InputError(
            "several hosts need --coordinator, --num-processes N and a --process-id below N; got "
            f"--coordinator {coordinator} --num-processes {host_count} --process-id {host_index}"
        )


def is_multi_host() -> bool:
    return jax.process_count() > 1


def is_primary() -> bool:
    return jax.process_index() == 0


def get_local_indices(row_count: int) -> np.ndarray:
    """Return this host's shard of `range(row_count)`. Rows are assigned round-robin."""
    return np.arange(jax.process_index(), row_count, jax.process_count())


def map_shards[T](function: Callable[[np.ndarray], T], row_count: int) -> list[T]:
    """Call `function(row_indices)` on each host's shard, and return one result per host.

    `row_indices` is sorted, and is empty on some hosts if there are more hosts than rows.
    """
    with propagate_errors():
        return _gather_values(function(get_local_indices(row_count)))


def map_rows[T](function: Callable[[np.ndarray], T], row_count: int) -> T:
    """Return `function(np.arange(row_count))`, with each host computing only its shard.

    `function(row_indices)` returns one row per index, as a list, an array or a dict of arrays.
    """
    shards: list[Any] = map_shards(function, row_count)
    return _interleave_shards(shards) if is_multi_host() else shards[0]


def run_on_primary[T](function: Callable[[], T]) -> T:
    """Call `function` on the primary host only, and return its result on every host."""
    if not is_multi_host():
        return function()
    with propagate_errors():
        payload = _serialize(function()) if is_primary() else b""
        byte_count = synchronize(len(payload))[0]
    return _deserialize(_exchange_bytes(payload, byte_count, is_broadcast=True)[0])


def print_on_primary(text: object) -> None:
    """Print `text` on the primary host only."""
    if is_primary():
        print(text, flush=True)


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise `RemoteHostError` on the other hosts if the block raises on this one.

    Otherwise they would block in their next collective operation. Use it at an entry point, and
    around the body of a `try` statement whose handler lets the program continue.
    """
    try:
        yield
    except Exception as error:
        if not _is_propagated(error):
            cause = str(error) if isinstance(error, InputError | OSError) else repr(error)
            synchronize(error_message=f"host {jax.process_index()}: {cause}")
            vars(error)["is_propagated"] = True
        raise
    synchronize()


def reduce_max(values: list[int]) -> list[int]:
    """Return the elementwise maximum of all hosts' `values`."""
    return np.max(_gather_values(values), axis=0).tolist()


def synchronize(byte_count: int = 0, error_message: str = "") -> list[int]:
    """Wait for all hosts and return the `byte_count` of each. Call it before every collective.

    Raise `RemoteHostError` if another host passes an `error_message` and this one does not.
    """
    if not is_multi_host():
        return [byte_count]
    header = np.array((byte_count, error_message.encode(errors="replace")), _HEADER_DTYPE)
    headers = _exchange_bytes(header.tobytes(), header.nbytes).view(_HEADER_DTYPE).ravel()
    remote_messages = [message for message in headers["error_message"] if message]
    if remote_messages and not error_message:
        raise RemoteHostError(remote_messages[0].decode(errors="replace"))
    return headers["byte_count"].tolist()


def _gather_values[T](value: T) -> list[T]:
    """Return every host's `value`, in host order."""
    if not is_multi_host():
        return [value]
    payload = _serialize(value)
    byte_counts = synchronize(len(payload))
    rows = _exchange_bytes(payload, max(byte_counts))
    return [_deserialize(row[:length]) for row, length in zip(rows, byte_counts, strict=True)]


def _is_propagated(error: BaseException | None) -> bool:
    """Return whether all hosts already know of `error` or of one of its causes."""
    if isinstance(error, RemoteHostError) or hasattr(error, "is_propagated"):
        return True
    return error is not None and _is_propagated(error.__cause__)


def _interleave_shards(shards: list[Any]) -> Any:
    """Invert the round-robin assignment of `get_local_indices`."""
    if isinstance(shards[0], dict):
        return {key: _interleave_shards([shard[key] for shard in shards]) for key in shards[0]}
    if isinstance(shards[0], list):
        rows: Any = [None] * sum(map(len, shards))
    else:
        rows = np.empty((sum(map(len, shards)), *shards[0].shape[1:]), shards[0].dtype)
    for host_index, shard in enumerate(shards):
        rows[host_index :: len(shards)] = shard
    return rows


def _serialize(value: Any) -> bytes:
    from flax.serialization import msgpack_serialize

    return msgpack_serialize({"value": value})


def _deserialize(payload: np.ndarray) -> Any:
    from flax.serialization import msgpack_restore

    return msgpack_restore(payload.tobytes())["value"]


@partial(jax.jit, static_argnames=("mesh", "is_broadcast"))
def _run_collective(chunk: Array, mesh: Mesh, is_broadcast: bool) -> Array:
    collective = jax.lax.psum if is_broadcast else partial(jax.lax.all_gather, tiled=True)
    return sharding.map_over_devices(
        partial(collective, axis_name=AXIS), mesh, SHARDED, REPLICATED
    )(chunk)


def _exchange_bytes(payload: bytes, byte_count: int, is_broadcast: bool = False) -> np.ndarray:
    """Return every host's `payload`, zero-padded, as a (host_count, byte_count) uint8 array.

    If `is_broadcast`, only one host has a payload, and the result has one row.
    """
    # `multihost_utils` waits for one device only, so consecutive calls can deadlock on CPUs.
    mesh = sharding.make_mesh(jax.devices())
    device_count = jax.local_device_count()
    row_count = 1 if is_broadcast else jax.process_count()
    sender_count = 1 if is_broadcast else device_count  # local devices that carry data
    min_width = min(
        -(-byte_count // sender_count), _MAX_CHUNK_BYTES // (2 * row_count * sender_count)
    )
    width = 2 ** max(6, (min_width - 1).bit_length())  # powers of two limit recompilation
    chunk_length = sender_count * width
    rows = np.zeros((row_count, byte_count), np.uint8)
    for start in range(0, byte_count, chunk_length):
        padded = payload[start : start + chunk_length].ljust(device_count * width, b"\0")
        chunk = sharding.put_on_mesh(np.frombuffer(padded, np.uint8), mesh, SHARDED)
        result = jax.block_until_ready(_run_collective(chunk, mesh, is_broadcast))
        received = np.asarray(result.addressable_data(0)).reshape(row_count, -1)
        rows[:, start : start + chunk_length] = received[:, : byte_count - start]
    return rows

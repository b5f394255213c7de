"""The device mesh, whose one axis shards images."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "images"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS)


def make_mesh(devices: list[Any]) -> Mesh:
    """Return a mesh in which each host's devices, and so its shards of a batch, are contiguous."""
    return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (AXIS,))


def get_local_mesh() -> Mesh:
    return make_mesh(jax.local_devices())


def map_over_devices(
    function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Any:
    """Return `function` under `shard_map`, or unchanged if `mesh` has one device."""
    if mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def put_on_mesh(tree: Any, mesh: Mesh, spec: PartitionSpec = REPLICATED) -> Any:
    """Put the arrays of `tree` on `mesh`. Along a sharded axis, a host passes only its shard."""
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def make_global_array(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(make_global_array(jax.random.key_data(leaf)))
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    return jax.tree.map(make_global_array, tree)

"""JAX: full-precision products, immutable arrays, and float64 only while it is enabled."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.executor import Executor
from pca_xp._core.dtype_limits import HostArray


class JaxExecutor(Executor):
    backend: "JaxBackend"

    def get_total_memory_bytes(self) -> float:
        statistics = self.backend.first_device and self.backend.first_device.memory_stats()
        return (statistics or {}).get("bytes_limit") or super().get_total_memory_bytes()

    def can_slice_rows(self, x: Array) -> bool:
        return not (self.backend.is_sharded or self.backend.is_traced(x))

    def create_shard_reader(self, x: Array) -> Callable[[slice, slice], Array]:
        if not x.is_fully_addressable:
            raise ValueError(
                "X is sharded over several processes. Pass each process's rows to "
                "pca_xp.moments, and fit the sum."
            )
        return functools.partial(_gather_block, x, self.backend.first_device)

    def map_blocks(
        self,
        function: Callable[[slice], Array],
        slices: Sequence[slice],
        shape: tuple[int, ...],
        max_workers: int | None = None,
    ) -> Array:
        blocks = self.reduce_blocks(lambda rows: [function(rows)], slices, operator.iadd)
        return jnp.concat(blocks, axis=-2)


class JaxBackend(Backend):
    """For an array on several devices, `device` replicates over them. For a tracer, it is None."""

    executor_class = JaxExecutor
    can_assign_items = False

    def __init__(self, xp: Any, device: Any) -> None:
        self.is_sharded = isinstance(device, jax.sharding.NamedSharding)
        if self.is_sharded:
            device = jax.sharding.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
        super().__init__(xp, device)
        self.first_device = device.mesh.devices.flat[0] if self.is_sharded else device

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        platform, _, index = (device_name or "").partition(":")
        return jnp.empty(0, device=jax.devices(platform or None)[int(index or 0)])

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        if getattr(self.first_device, "platform", None) == "cpu":
            return cost_model.select_cpu_cost_model()
        capability = getattr(self.first_device, "compute_capability", "").split(".")
        return cost_model.select_cuda_cost_model(tuple(int(n) for n in capability if n.isdigit()))

    @property
    def supports_float64(self) -> bool:
        return jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    @contextmanager
    def enforce_full_precision(self) -> Iterator[None]:
        # The default is TF32 on recent GPUs and bfloat16 on TPUs. Under `jit`, arrays that depend
        # only on the fit must be concrete, because the model caches them.
        with (
            jax.default_matmul_precision("highest"),
            jax.ensure_compile_time_eval(),
            super().enforce_full_precision(),
        ):
            yield

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def to_host(self, x: Array) -> HostArray:
        if self.is_traced(x):
            raise TypeError(
                "The control flow of a fit depends on the values of X, so JAX cannot trace it. "
                "Fit outside jit, grad and vmap; transform works inside them."
            )
        return np.asarray(x)


def _gather_block(x: Array, device: Any, rows: slice, columns: slice) -> Array:
    """Return `x[..., rows, columns]` on `device`, without gathering the rest of a matrix."""
    if x.ndim > 2 or not x.size:
        return jax.device_put(x, device)[..., rows, columns]
    parts: dict[int, dict[int, Array]] = {}
    for shard in x.addressable_shards:
        first_row, first_column = (index.start or 0 for index in shard.index)
        part = shard.data[
            max(rows.start - first_row, 0) : max(rows.stop - first_row, 0),
            max(columns.start - first_column, 0) : max(columns.stop - first_column, 0),
        ]
        if part.size and first_column not in parts.setdefault(first_row, {}):
            parts[first_row][first_column] = jax.device_put(part, device)
    return jnp.block([[line[j] for j in sorted(line)] for _, line in sorted(parts.items())])

"""The array primitives that the mathematics uses, each with a portable Array API default."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat as compat
import numpy as np

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array, DType, round_up
from pca_xp._backends.executor import Executor
from pca_xp._backends.linalg import LinearAlgebra
from pca_xp._core.dtype_limits import LIMITS, HostArray

_DLPACK_CPU = 1
_ROW_ALIGNMENT = 4  # elements; a kernel loads 16 bytes at once only from an aligned address


class Backend:
    """One array library on one device: its arrays, with its `linalg` and its `executor`."""

    # Whether `transform` raises for NaN input. Elsewhere such rows get NaN scores on every device.
    rejects_nonfinite_rows = False
    can_assign_items = True
    is_sharded = False  # whether each array spans several devices
    linalg_class = LinearAlgebra
    executor_class = Executor
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device
        self.float32: DType = xp.float32
        self.linalg, self.executor = self.linalg_class(self), self.executor_class(self)

    # The device

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        """Return an empty array on the device of that name."""
        raise NotImplementedError

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        is_cpu = self.zeros((0,), self.float32).__dlpack_device__()[0] == _DLPACK_CPU
        return cost_model.select_cpu_cost_model() if is_cpu else cost_model.SLOW_FLOAT64_GPU

    def enforce_full_precision(self) -> AbstractContextManager[object]:
        """Return the context of all arithmetic: on this device, and without rounded products."""
        # Overflow and NaN are detected in the results, with better messages than NumPy's warnings.
        return np.errstate(all="ignore")

    # Dtypes

    @functools.cached_property
    def supports_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def accumulation_dtype(self) -> DType:
        """The most precise floating dtype of the device."""
        return self.xp.float64 if self.supports_float64 else self.float32

    @functools.cache  # noqa: B019 - a backend is never released
    def describe_dtype(self, dtype: DType) -> tuple[str, int]:
        """Return the kind ("float", "int", "bool", "complex" or "other") and the bits."""
        xp = self.xp
        if xp.isdtype(dtype, "real floating"):
            return "float", xp.finfo(dtype).bits
        if xp.isdtype(dtype, "integral"):
            return "int", xp.iinfo(dtype).bits
        if xp.isdtype(dtype, "bool"):
            return "bool", 8
        return "complex" if xp.isdtype(dtype, "complex floating") else "other", 0

    def get_dtype_name(self, dtype: DType) -> str:
        return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]

    def get_float_dtype(self, bits: int) -> DType:
        """Return the floating dtype of this device that best holds results of `bits` bits."""
        return self.accumulation_dtype if bits == 64 else self.float32

    def get_working_dtype(self, dtype: DType) -> DType:
        """Return the dtype in which data of `dtype` are fitted."""
        kind, bits = self.describe_dtype(dtype)
        return self.accumulation_dtype if bits >= (32 if kind == "int" else 64) else self.float32

    @functools.cache  # noqa: B019
    def get_bits(self, dtype: DType) -> int:
        return self.describe_dtype(dtype)[1]

    @functools.cache  # noqa: B019
    def get_eps(self, dtype: DType) -> float:
        return LIMITS[self.get_bits(dtype)].eps

    # Creating and transferring arrays

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def copy(self, x: Array) -> Array:
        return self.xp.asarray(x, copy=True)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def to_host(self, x: Array) -> HostArray:
        default_device = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(compat.to_device(x, default_device), device="cpu")

    def read_arrays(self, *arrays: Array) -> Sequence[HostArray]:
        """Return floating arrays of one shape on the host, with one read from the device."""
        if not self.cost_model.read_seconds:
            return [self.to_host(x) for x in arrays]
        packed = self.xp.concat(arrays) if arrays[0].ndim else self.xp.stack(arrays)
        return tuple(self.to_host(packed).reshape(len(arrays), *arrays[0].shape))

    def upload_rows(self, vectors: Sequence[HostArray | None], dtype: DType) -> list[Array]:
        """Return each vector as a row of shape (..., 1, length), with one upload. None remains."""
        if not self.cost_model.read_seconds:
            return [None if v is None else self.from_host(v[..., None, :], dtype) for v in vectors]
        sizes = [0 if v is None else round_up(v.size, _ROW_ALIGNMENT) for v in vectors]
        *starts, total_size = itertools.accumulate(sizes, initial=0)
        present = {i: (starts[i], v) for i, v in enumerate(vectors) if v is not None}
        packed = np.zeros(total_size, f"float{self.get_bits(dtype)}")
        for start, vector in present.values():
            packed[start : start + vector.size] = vector.ravel()
        uploaded, rows = self.from_host(packed, dtype), [None] * len(vectors)
        for index, (start, vector) in present.items():
            shape = *vector.shape[:-1], 1, vector.shape[-1]
            rows[index] = self.xp.reshape(uploaded[start : start + vector.size], shape)
        return rows

    def from_host(self, x: Any, dtype: DType) -> Array:
        rounded = np.asarray(x, dtype=f"float{self.get_bits(dtype)}")
        return self.xp.asarray(rounded, device=self.device)

    def upload_scalars(self, scalars: HostArray, dtype: DType) -> Array | float:
        """Return a factor for matrices, from one number or from a batch of the shape (..., 1)."""
        return self.from_host(scalars[..., None], dtype) if scalars.ndim else float(scalars)

    def transfer_array(self, x: Array, origin: "Backend", dtype: DType) -> Array:
        """Return an array of the backend `origin` on this backend."""
        if origin.xp is not self.xp:
            return self.from_host(origin.to_host(x), dtype)
        x = origin.cast(x, dtype)
        return x if origin is self else compat.to_device(x, self.device)

    def expose_array(self, x: Array) -> Array:
        """Return a fitted array in a form through which a caller cannot modify the model."""
        return self.copy(x)

    def create_generator(self, seed: int) -> Any:
        """Return the random state for `sample_normal`."""
        return np.random.default_rng(seed)

    def sample_normal(self, shape: tuple[int, ...], dtype: DType, generator: Any) -> Array:
        return self.from_host(generator.standard_normal(shape, dtype=np.float32), dtype)

    def compute_max_abs_without_sync(self, x: Array) -> float | None:
        """Return a bound on |x| that is finite if `x` is; None if that would synchronize."""
        if self.cost_model.read_seconds or self.is_traced(x):
            return None
        return compute_max_magnitude(self.to_host(x))

    def is_dense(self, x: Array) -> bool:
        return True

    def may_share_memory(self, first: Array, second: Array) -> bool:
        return hasattr(self.xp, "may_share_memory") and self.xp.may_share_memory(first, second)

    # Gradients

    def validate_fit_input(self, x: Array) -> None:
        """Raise TypeError if `x` is under a transformation that a fit cannot follow."""

    def requires_gradient(self, x: Array) -> bool:
        return False

    def is_transformed(self, x: Array) -> bool:
        """Return whether `x` is traced, or carries a derivative of any mode."""
        return self.is_traced(x)

    def is_traced(self, x: Array) -> bool:
        """Return whether `x` stands for values that a compiler or a transformation will supply."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    def attach_vjp(
        self, x: Array, outputs: Sequence[Array], vjp: Callable[..., Array]
    ) -> Sequence[Array]:
        """Make `outputs` depend on `x`, whose gradient is `vjp(x, *output_gradients)`.

        The gradient of an unused output is None.
        """
        raise NotImplementedError

    # Elementwise operations, selections and bounds

    def subtract(self, x: Array, mean: Array) -> Array:
        """Return `x - mean` as a new array in the dtype of `mean`."""
        return self.cast(x, mean.dtype) - mean

    def take_rows(self, x: Array, indices: Array) -> Array:
        return self.xp.take(x, indices, axis=x.ndim - 2)

    def assign_rows(self, out: Array, rows: slice, values: Array) -> None:
        """Write into an array of the caller."""
        out[rows, ...] = values

    def to_contiguous(self, x: Array) -> Array:
        """Return `x` in row-major order."""
        return self.xp.reshape(self.xp.reshape(x, (-1,)), x.shape)

    def compute_max_magnitudes(self, x: Array, axis: int) -> Array:
        """Return the largest magnitude along `axis`, which keeps a length of 1."""
        return self.xp.max(self.xp.abs(x), axis=axis, keepdims=True)

    def take_row_entries(self, rows: Array, indices: Array) -> Array:
        """Return one entry of each row. `indices` has the shape (..., k, 1)."""
        return self.xp.take_along_axis(rows, indices, axis=-1)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return self.xp.clip(x, low, high)

    def zero_nonfinite(self, x: Array) -> Array:
        return self.xp.where(self.xp.isfinite(x), x, 0.0)

    def compute_magnitude_bound(self, x: Array) -> float:
        """Return a bound on the magnitudes in a floating array, or NaN if it contains NaN."""
        return float(self.xp.max(self.xp.abs(x)))


def compute_max_magnitude(x: HostArray) -> float:
    return float(
        max(np.maximum.reduce(x, None, initial=0), -float(np.minimum.reduce(x, None, initial=0)))
    )

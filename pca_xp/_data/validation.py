"""Input checks, each with an error that names the value, the cause and the remedy."""

import os
from collections.abc import Buffer, Sequence
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import TooFewRowsError

_MAX_WEIGHT_SUM = 1e14  # weighted squares of safe magnitudes still fit in float32
_MIN_CHECKED_BYTES = 1 << 27


def convert_to_dense(x: Any, name: str) -> Array:
    """Return an array unchanged, and a list or a NumPy subclass as a plain NumPy array."""
    if is_array(x) and not isinstance(x, np.ndarray):
        return x
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"{name} is the text or path {str(x)[:80]!r}, not data. Read the file first, "
            "for example with numpy.load(path, mmap_mode='r') or pandas.read_csv(path)."
        )
    if not (isinstance(x, Sequence) or hasattr(x, "__array__") or _is_buffer_or_scalar(x)):
        kind = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
        raise TypeError(
            f"{name} is of type {kind}, which is not a supported container. Convert it to an "
            "array, a SciPy sparse matrix or a data frame."
        )
    if isinstance(x, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in x):
        x = np.ma.array(x)  # `asarray` would drop the masks of the rows
    mask = getattr(x, "mask", None)
    if isinstance(mask, np.ndarray) and mask.any():
        index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
        raise ValueError(
            f"{name} has {mask.sum()} masked cell(s), the first at {index}. PCA requires every "
            f"value: drop those rows, or impute the values with {name}.filled(value)."
        )
    try:
        array = np.asarray(x)
        return _convert_objects(array) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{name} cannot be converted to a numeric array ({error}). Pass rows of equal length "
            "that contain only numbers; for batches, pass a list of arrays to fit."
        ) from error


def validate_not_nested(x: Any) -> None:
    if getattr(x, "is_nested", None) is True:
        raise TypeError(
            "X is a nested tensor, whose matrices differ in length. Pass torch.cat(X.unbind())."
        )


def _is_buffer_or_scalar(x: Any) -> bool:
    return isinstance(x, Buffer) or hasattr(x, "__array_interface__") or np.isscalar(x)


def _convert_objects(array: HostArray) -> HostArray:
    if array.ndim == 1 and array.size and np.ndim(array[0]):  # a column of lists
        return convert_to_dense(np.asarray(array.tolist()), "A list column")
    values = array.astype(np.float64)
    is_long = np.abs(values[np.isfinite(values)]).max(initial=0) >= 2**53
    return array.astype(np.longdouble) if is_long else values  # such integers would round


def validate_shape(shape: tuple[int, ...], matrix_description: str = "") -> None:
    """Check the shape of X. With a `matrix_description`, X must have exactly two axes."""
    if len(shape) < 2:
        raise ValueError(
            f"X has the shape {tuple(shape)}, but rows and columns are required. Reshape your "
            "data: X.reshape(1, -1) for one sample, or X.reshape(-1, 1) for one feature."
        )
    if matrix_description and len(shape) > 2:
        raise ValueError(
            f"{matrix_description} must have two dimensions, but X has the shape {tuple(shape)}. "
            "Reshape it to (n, d), or pass a dense array."
        )
    if shape[-1] == 0:
        raise ValueError(
            f"X has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required. "
            "Pass at least one column."
        )


def validate_real_dtype(backend: Backend, dtype: DType, name: str) -> None:
    kind, _ = backend.describe_dtype(dtype)
    if kind == "complex":
        raise ValueError(
            f"Complex data not supported: {name} has the dtype {dtype}. "
            "Pass the real and imaginary parts as separate columns."
        )
    if kind == "other":
        raise ValueError(
            f"{name} has the dtype {dtype}, which is not numeric. "
            "Convert strings and dates to numbers, or drop them."
        )


def validate_weights(sample_weight: Any, backend: Backend, sample_shape: tuple[int, ...]) -> Array:
    """Return `sample_weight` on `backend`, in its accumulation dtype.

    `sample_shape` is that of the data without their last axis.
    """
    weights, xp = convert_to_dense(sample_weight, "sample_weight"), backend.xp
    origin, row_count = get_backend(weights), sample_shape[-1]
    validate_real_dtype(origin, weights.dtype, "sample_weight")
    if tuple(weights.shape) not in ((row_count,), sample_shape):
        alternative = f" or {sample_shape}" if len(sample_shape) > 1 else ""
        raise ValueError(
            f"sample_weight has the shape {tuple(weights.shape)}, but X has {row_count} rows. "
            f"Pass one weight for each row, in the shape ({row_count},){alternative}."
        )
    if origin.is_transformed(weights):
        raise ValueError(
            "sample_weight carries a derivative, but a fit is differentiable with respect to X "
            "only. Pass sample_weight.detach()."
        )
    weights = backend.transfer_array(origin.detach(weights), origin, backend.accumulation_dtype)
    if xp.all(weights >= 0) & (xp.sum(weights) < _MAX_WEIGHT_SUM):
        return weights
    is_invalid = ~(xp.isfinite(weights) & (weights >= 0))
    if xp.any(is_invalid):
        index = [int(axis[0]) for axis in xp.nonzero(is_invalid)]
        raise ValueError(
            f"sample_weight{index} is {float(weights[*index])}. Weights count repetitions of a "
            "row, so they must be finite and >= 0; use 0 to exclude a row."
        )
    raise ValueError(f"sample_weight sums to more than {_MAX_WEIGHT_SUM:g}. Scale it down.")


def validate_row_count(row_count: int, weight_sum: HostArray) -> None:
    """Check that the rows of positive weight define a variance."""
    subject = "sample_weight"
    if weight_sum.ndim:
        index = [int(i) for i in np.unravel_index(weight_sum.argmin(), weight_sum.shape)[:-1]]
        subject, weight_sum = f"sample_weight{index}", weight_sum.min()
    if weight_sum > 1.001:  # weights that were normalized to 1 may sum to slightly more
        return
    if weight_sum == row_count:
        raise TooFewRowsError(
            f"Found {row_count} sample(s) whose weight is not zero, but a variance requires at "
            "least 2. Pass more rows."
        )
    raise TooFewRowsError(
        f"{subject} sums to {weight_sum:g}. Weights count repetitions of a row, so their sum "
        "must exceed 1: rescale them, for example to sum to the number of rows."
    )


def can_allocate(backend: Backend, byte_count: float) -> bool:
    return byte_count < _MIN_CHECKED_BYTES or byte_count < backend.executor.get_total_memory_bytes()


def validate_memory(backend: Backend, byte_count: float, subject: str, remedy: str) -> None:
    if not can_allocate(backend, byte_count):
        raise MemoryError(
            f"{subject} needs about {byte_count / 1e9:,.1f} GB, but the device has "
            f"{backend.executor.get_total_memory_bytes() / 1e9:,.1f} GB. {remedy}"
        )

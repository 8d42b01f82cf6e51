"""The argument `out` of `transform`, which is checked before anything is written into it."""

from typing import Any

import numpy as np

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._data.dispatch import create_source


def validate_output(out: Any, values: Any, score_count: int) -> None:
    """Raise TypeError or ValueError unless `out` can receive the scores of `values`."""
    backend = get_backend(out) if is_array(out) else NUMPY_BACKEND
    if not (hasattr(out, "dtype") and hasattr(out, "__setitem__") and backend.can_assign_items):
        raise TypeError(
            f"out is of type {type(out).__name__}, into which rows cannot be written. Pass a "
            "mutable array or a memory map."
        )
    input_shape = values.shape if hasattr(values, "shape") else create_source(values).known_shape
    if tuple(out.shape) != (shape := (*input_shape[:-1], score_count)):
        raise ValueError(
            f"out has the shape {tuple(out.shape)}, but the scores have the shape {shape}. Pass "
            "an array of that shape."
        )
    if backend.describe_dtype(out.dtype)[0] != "float":
        raise ValueError(f"out has the dtype {out.dtype}, but scores require a floating dtype.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only. Open a memory map with mode='r+' or mode='w+'.")
    if is_array(out) and backend.is_transformed(out):
        raise ValueError("out carries a derivative, so it cannot be overwritten. Detach it.")
    is_comparable = is_array(out) and is_array(values) and get_backend(values) is backend
    if is_comparable and backend.is_dense(values) and backend.may_share_memory(out, values):
        raise ValueError("out shares memory with X, which it would overwrite. Pass another array.")


def flatten_output(out: Any, source_shape: tuple[int, ...]) -> Any:
    """Return a view of `out` that has as many axes as the source."""
    if len(out.shape) == len(source_shape):
        return out
    shape = source_shape[0], out.shape[-1]
    try:
        flat = out.reshape(shape)
        if 0 in shape or get_backend(out).may_share_memory(flat, out):
            return flat
    except AttributeError:  # a stored array
        pass
    raise ValueError(
        f"The leading axes of out, of the shape {tuple(out.shape)}, cannot be merged without a "
        "copy. Pass a contiguous array, or reshape X and out to two axes."
    )

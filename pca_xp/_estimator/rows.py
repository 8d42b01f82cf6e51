"""Functions of a fit, applied to whatever container holds the caller's rows."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._data.dense import DenseSource
from pca_xp._data.dispatch import create_source
from pca_xp._data.frames import FeatureNames, create_dataframe, extract_values_and_names
from pca_xp._data.source import Source
from pca_xp._data.stored import create_row_source
from pca_xp._data.transferred import apply_into_array, apply_on_device, select_backend
from pca_xp._fit.state import FitState
from pca_xp._model.incomplete import fill_missing
from pca_xp._model.model import Model
from pca_xp._model.transforms import MAX_SMALL_INPUT_ELEMENTS

type RowFunction = Callable[[Model, Source], Array]


class RowMapper(NamedTuple):
    """A fit, with the settings of the estimator that applies it."""

    state: FitState
    device: Any
    requested_format: str | None  # by `set_output`; None for scikit-learn's global setting

    @property
    def output_format(self) -> str:
        if self.requested_format:
            return self.requested_format
        sklearn = sys.modules.get("sklearn")
        return sklearn.get_config()["transform_output"] if sklearn else "default"

    def extract_values(self, x: Any) -> tuple[Any, FeatureNames]:
        return extract_values_and_names(x, allows_missing=self.state.is_imputing)

    def map_rows(self, function: RowFunction, x: Any) -> Array:
        """Return `function(model, source)` for rows that have the columns of the fit."""
        return self.map_values(function, *self.extract_values(x))

    def map_values(
        self, function: RowFunction, values: Any, names: FeatureNames, out: Any = None
    ) -> Array:
        """Return `map_rows` for extracted values. After `missing="impute"`, NaN is filled first."""
        if is_mapped_row(values) and out is None:
            return self.map_values(function, values[None], names)[0]
        model = self.state.get_model()
        if self.state.is_imputing:
            function = functools.partial(_apply_to_filled_rows, function)
        is_stacked = getattr(values, "ndim", 2) > 2 and not model.batch_shape
        stored_rows = create_row_source(values) if is_stacked else None
        source = stored_rows or create_source(values)
        self.state.validate_columns(source, names)
        result = self.map_source(function, source, out)
        if stored_rows and out is None:
            return result.reshape(*values.shape[:-1], *result.shape[1:])
        return result

    def map_source(self, function: RowFunction, source: Source, out: Any = None) -> Array:
        """Apply a function of the rows of one matrix to data with any leading axes."""
        model, backend, shape = self.state.get_model(), source.backend, source.known_shape
        if model.batch_shape and shape[:-2] != model.batch_shape:
            raise ValueError(
                f"X has the shape {shape}, but this PCA was fitted on a batch of the shape "
                f"{model.batch_shape}. Pass a dense array with the same leading axes."
            )
        # A few rows are transformed in less time than their transfer takes.
        is_small = math.prod(shape) <= MAX_SMALL_INPUT_ELEMENTS
        target = backend if is_small else select_backend(self.device, source)
        apply = functools.partial(function, model)
        with backend.enforce_full_precision():
            if is_stacked := len(shape) > 2 and not model.batch_shape:
                rows = backend.xp.reshape(source.array, (math.prod(shape[:-1]), shape[-1]))
                source = DenseSource(rows, backend)
            if out is not None:
                apply_into_array(apply, source, target, _flatten_output(out, source.known_shape))
                return out
            result = apply_on_device(apply, source, target, model.feature_count)
            if not is_stacked:
                return result
            return backend.xp.reshape(result, (*shape[:-1], *result.shape[1:]))

    def format_output(self, values: Array, get_names: Callable[[], Any], original: Any) -> Any:
        """Return `values` as `set_output` has requested, with the index of `original`."""
        if (output_format := self.output_format) == "default":
            return values
        return create_dataframe(values, get_names(), output_format, original)

    def format_rows(self, rows: Array, original: Any) -> Any:
        """Return `format_output` for rows that have the columns of the fit."""
        return self.format_output(rows, lambda: self.state.input_names, original)


def is_mapped_row(values: Any) -> bool:
    """Return whether `values` is one row, as `vmap` passes it. Elsewhere, one axis is ambiguous."""
    is_vector = getattr(values, "ndim", None) == 1 and is_array(values)
    return is_vector and get_backend(values).is_transformed(values)


def _apply_to_filled_rows(function: RowFunction, model: Model, source: Source) -> Array:
    return function(model, fill_missing(model, source))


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


def _flatten_output(out: Any, source_shape: tuple[int, ...]) -> Any:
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

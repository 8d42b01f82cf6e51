"""The fit and the scores of a `Table`, computed on the selected backend."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import find_accelerator_backend, get_backend, get_backend_by_name
from pca_xp._cli.reading.table import MISSING_VALUE_MESSAGE, Table
from pca_xp._core.dtype_limits import HostArray, split_mean
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.dispatch import create_source
from pca_xp._estimator.pca import PCA, create_estimator
from pca_xp._fit.planner import create_options
from pca_xp._fit.state import FitState, fit_on_backend
from pca_xp._model.model import Model


def select_command_backend(library_name: str | None, device_name: str | None) -> Backend:
    """Return the backend for --backend and --device. A device alone selects as `device=` does."""
    if library_name is None and device_name not in (None, "cpu"):
        return find_accelerator_backend(device_name)
    return get_backend_by_name(library_name or "numpy", device_name)


def fit_table(table: Table, parameters: dict[str, Any], backend: Backend) -> PCA:
    """Return a `PCA` with these constructor `parameters`, fitted on `backend`."""
    values, offsets = table.values, table.offsets
    if offsets is not None and not parameters["center"]:
        # The offsets are then part of the matrix, and only NumPy has a dtype that holds the sums.
        values, offsets, backend = values + offsets.astype(np.longdouble), None, NUMPY_BACKEND
    model = fit_on_backend(create_source(values), None, create_options(parameters), backend)
    if offsets is not None:
        model = _shift_mean(model, offsets)
    names = tuple(table.feature_names) if table.feature_names and table.has_header else None
    return create_estimator(
        FitState(
            feature_count=model.feature_count,
            feature_names=names,
            model=model,
            parameters=parameters,
        )
    )


def shift_estimator(pca: PCA, table: Table) -> PCA:
    """Return the estimator for `table.values`, from which `table.offsets` were subtracted."""
    state = pca.fit_state_
    if table.offsets is None or len(table.offsets) != pca.n_features_in_:  # `transform` raises
        return pca
    model = _shift_mean(state.get_model(), -table.offsets)
    return create_estimator(
        FitState(feature_count=model.feature_count, model=model, parameters=pca.get_params())
    )


def transfer_to_host(array: Array) -> HostArray:
    return get_backend(array).to_host(array)


def describe_missing_values(table: Table) -> list[str]:
    """Return the lines that state what is imputed: none for a complete table."""
    blocks = (table.values[rows] for rows in table.iterate_row_slices("checking"))
    counts = np.concatenate([np.isnan(block).sum(axis=1) for block in blocks])
    if not counts.any():
        return []
    lines = [f"Imputed {counts.sum():,} missing value(s) in {np.count_nonzero(counts):,} row(s)"]
    if len(empty_rows := np.flatnonzero(counts == table.values.shape[1])):
        lines.append(
            f"{len(empty_rows):,} row(s) have no observed value and get the column means; the "
            f"first is {table.format_row(int(empty_rows[0]))}"
        )
    return lines


def compute_score_blocks(
    pca: PCA, table: Table, backend: Backend, rotation_method: str | None
) -> Iterator[HostArray]:
    """Yield the scores of consecutive rows. Raises NonFiniteError or RangeError."""
    pca = copy.copy(shift_estimator(pca, table)).set_params(device=backend)
    transformer = pca.rotate_components(rotation_method) if rotation_method else pca
    for rows in table.iterate_row_slices("writing"):
        try:
            scores = transformer.transform(table.values[rows])
        except NonFiniteError as error:
            row, column = error.index
            raise NonFiniteError((rows.start + row, column), error.is_nan) from None
        yield scores


@contextmanager
def report_nonfinite_location(path: Path, table: Table) -> Iterator[None]:
    """Restate a NonFiniteError for the file at `path`. Reading a .npy file does not scan it."""
    try:
        yield
    except NonFiniteError as error:
        row, column = error.index
        if np.isfinite(table.values[row, column]):  # it overflowed in the cast to the device
            raise
        message = MISSING_VALUE_MESSAGE if error.is_nan else "is infinite. Correct the value."
        raise ValueError(f"{path}: {table.format_location(row, column)} {message}") from None


def _shift_mean(model: Model, offsets: HostArray) -> Model:
    model = model.convert_arrays(NUMPY_BACKEND, np.dtype(np.float64))
    high, low = model.mean_high[0], model.mean_low[0]
    # `split_mean` is exact if its first argument is the larger one.
    is_larger = abs(high) > abs(offsets)
    high, error = split_mean(np.where(is_larger, high, offsets), np.where(is_larger, offsets, high))
    high, low = split_mean(high, error + low)
    return replace(model, mean_high=high[None], mean_low=low[None], known_host_vectors=None)

"""The fit and the scores of a `Table`, computed on the selected backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pca_xp import PCA, load
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import find_accelerator_backend, get_backend_by_name
from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.table import Table, format_missing_value
from pca_xp._core.dtype_limits import HostArray, split_mean
from pca_xp._core.errors import NonFiniteError
from pca_xp._estimator.pca import create_estimator

_MAX_BLOCK_ELEMENTS = 1 << 24


def select_command_backend(library_name: str | None, device_name: str | None) -> Backend:
    """Return the backend for --backend and --device. A device alone selects as `device=` does."""
    if library_name is None and device_name not in (None, "cpu"):
        return find_accelerator_backend(device_name)
    return get_backend_by_name(library_name or "numpy", device_name)


def load_model(path: Path) -> tuple[PCA, Sequence[str] | None]:
    """Return a saved model and the names of its features, which may be labels such as years."""
    pca = load(path)
    return pca, pca.fit_state_.feature_names


def fit_table(table: Table, parameters: dict[str, Any], backend: Backend) -> PCA:
    """Return a `PCA` with these constructor `parameters` and NumPy arrays, fitted on `backend`."""
    values, offsets = table.values, table.offsets
    if offsets is not None and not parameters["center"]:
        # The offsets are then part of the matrix, and only NumPy has a dtype that holds the sums.
        values, offsets, backend = values + offsets.astype(np.longdouble), None, NUMPY_BACKEND
    pca = PCA(**parameters).set_params(device=backend).fit(values)
    names = tuple(table.feature_names) if table.feature_names and table.has_header else None
    return _copy_estimator(pca, offsets, names)


def shift_estimator(pca: PCA, table: Table) -> PCA:
    """Return the estimator for `table.values`, from which `table.offsets` were subtracted."""
    return _copy_estimator(pca, None if table.offsets is None else -table.offsets, None)


def compute_score_blocks(
    pca: PCA, table: Table, backend: Backend, rotation_method: str | None
) -> Iterator[HostArray]:
    """Yield the scores of consecutive rows. Raises NonFiniteError or RangeError.

    An empty row has NaN as its scores, unless the model imputes.
    """
    pca = shift_estimator(pca, table).set_params(device=backend)
    transformer = pca.rotate_components(rotation_method) if rotation_method else pca
    is_empty = None if pca.missing == "impute" else table.is_empty_row
    for rows in table.iterate_row_slices("writing", _MAX_BLOCK_ELEMENTS):
        block = table.values[rows]
        empty_rows = np.flatnonzero([] if is_empty is None else is_empty[rows])
        if len(empty_rows):
            block = np.array(block)
            block[empty_rows] = pca.mean_
        try:
            scores = transformer.transform(block)
        except NonFiniteError as error:
            row, column = error.index
            raise NonFiniteError((rows.start + row, column), error.is_nan) from None
        if len(empty_rows):
            scores = np.array(scores)
            scores[empty_rows] = np.nan
        yield scores


@contextmanager
def report_nonfinite_location(path: Path, table: Table, options: ReadOptions) -> Iterator[None]:
    """Restate a NonFiniteError for the file at `path`. Reading a .npy file does not scan it."""
    try:
        yield
    except NonFiniteError as error:
        row, column = error.index
        if np.isfinite(table.values[row, column]):  # it overflowed in the cast to the device
            raise
        location = f"{path}: {table.format_location(row, column)}"
        if error.is_nan:
            raise ValueError(format_missing_value(location, options)) from None
        raise ValueError(f"{location} is infinite. Correct it.") from None


def _copy_estimator(pca: PCA, offsets: HostArray | None, names: tuple[str, ...] | None) -> PCA:
    """Return the fit of `pca` with these feature `names`, and with `offsets` added to its mean."""
    state = pca.fit_state_
    model = state.get_model()
    if offsets is not None:
        model = model.convert_arrays(NUMPY_BACKEND, np.dtype(np.float64))
        high, low = model.mean_high[0], model.mean_low[0]
        # `split_mean` is exact if its first argument is the larger one.
        terms = np.where(abs(high) > abs(offsets), [high, offsets], [offsets, high])
        high, error = split_mean(*terms)
        high, low = split_mean(high, error + low)
        model = replace(model, mean_high=high[None], mean_low=low[None], known_host_vectors=None)
    parameters = pca.get_params() | {"device": None}
    return create_estimator(
        replace(state, feature_names=names, model=model, accumulator=None, parameters=parameters)
    )

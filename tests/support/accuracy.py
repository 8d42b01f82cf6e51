"""The accuracy guarantee, checked against a float64 SVD."""

import hashlib
import pickle

import numpy as np

from pca_xp._solvers import SOLVER_NAMES
from tests.support.libraries import to_numpy

TOLERANCES = {"float32": (1e-4, 5e-6), "float64": (1e-9, 1e-12)}
RESOLUTIONS = {"float16": 2.0**-11, "float32": 2.0**-22, "float64": 2.0**-49}
SOLVERS = ["auto", *SOLVER_NAMES]
_TINY = np.finfo(float).tiny


def center_exactly(
    x, *, center=True, standardize=False, weights=None, fitted_scale=None, dtype=np.float64
):
    """Return the centered and scaled rows, before weighting.

    A column that is constant up to rounding is divided by its `fitted_scale`.
    """
    resolution = RESOLUTIONS.get(np.asarray(x).dtype.name, 0)
    x = np.asarray(x).astype(np.longdouble)
    w = np.ones(len(x), np.longdouble) if weights is None else np.asarray(weights, np.longdouble)
    centered = x - x[w.argmax()]
    for _ in range(2):
        centered -= w @ centered / w.sum()
    scale = np.sqrt(w @ centered**2 / (w.sum() - 1)) if standardize else np.ones(1)
    if standardize and fitted_scale is not None:
        deviation = np.sqrt(w @ centered**2 / w.sum())
        scale = np.where(
            deviation <= 1.001 * resolution * abs(w @ x / w.sum()), fitted_scale, scale
        )
    return ((centered if center else x) / np.where(scale > 0, scale, 1)).astype(dtype)


_last_reference = {}


def _get_reference(x, **options):
    """Return the rows, the weighted rows, their unit and their singular values."""
    key = hashlib.sha1(pickle.dumps((np.asarray(x), options))).digest()
    if not (reference := _last_reference.get(key)):  # consecutive checks often share their data
        rows, weights = center_exactly(x, dtype=np.longdouble, **options), options["weights"]
        unit = np.abs(rows if weights is None else rows[np.asarray(weights) > 0]).max() or 1.0
        rows = (rows / unit).astype(np.float64)
        data = rows if weights is None else rows * np.sqrt(weights)[:, None]
        reference = rows, data, unit, np.linalg.svd(data, compute_uv=False)
        _last_reference.clear()
        _last_reference[key] = reference
    return reference


def compute_clause_ratios(data, spectrum, singular_values, components, rtol, floor):
    """Return the largest error over its tolerance, for each clause that concerns the fit.

    The centered `data` and the `components` are float64 arrays of one library, on any device.
    """
    assert len(singular_values) == len(components)
    expected, largest = spectrum[: len(components)], spectrum[0]
    images, vectors = data @ components.T, to_numpy(components)
    residuals = np.linalg.norm(to_numpy(data.T @ images) - vectors.T * expected**2, axis=0)
    tolerances = rtol * expected + floor * largest + _TINY
    ratios = {
        "values": np.abs(singular_values - expected) / tolerances,
        "lengths": np.abs(to_numpy((images * images).sum(0)) ** 0.5 - expected) / tolerances,
        "residuals": residuals / (10 * rtol * expected**2 + floor * largest**2 + _TINY),
        "orthonormal": np.abs(to_numpy(components @ components.T) - np.eye(len(vectors))) / rtol,
    }
    return {clause: float(errors.max()) for clause, errors in ratios.items()}


def compute_error_ratios(pca, x, *, weights=None, scores=None, index=()):
    """Return each clause's largest error over its tolerance. `index` selects from a batch."""
    components = to_numpy(pca.components_)[index]
    x = np.asarray(x)
    is_float64 = x.itemsize >= (8 if x.dtype.kind == "f" else 4)
    rtol, floor = TOLERANCES["float64" if is_float64 else "float32"]
    components, actual = (
        components.astype(np.float64),
        to_numpy(pca.singular_values_)[index].astype(np.float64),
    )
    options = {"center": pca.center, "standardize": pca.standardize, "weights": weights}
    fitted_scale = to_numpy(pca.scale_)[index] if pca.standardize else None
    rows, data, unit, spectrum = _get_reference(x, fitted_scale=fitted_scale, **options)
    actual = (actual / unit).astype(np.float64)
    ratios = compute_clause_ratios(data, spectrum, actual, components, rtol, floor)
    if scores is not None:
        longest = np.linalg.norm(rows, axis=1).max()
        errors = np.abs(
            (to_numpy(scores)[index].astype(np.float64) / unit).astype(np.float64)
            - rows @ components.T
        )
        ratios["scores"] = float(errors.max() / (10 * floor * longest + _TINY))
    return ratios


def assert_accuracy_guarantee(pca, x, x_backend=None, **options):
    """`x` is the data in NumPy. `x_backend` is the same in any library, to check the scores."""
    scores = None if x_backend is None else pca.transform(x_backend)
    ratios = compute_error_ratios(pca, x, scores=scores, **options)
    assert all(ratio <= 1 for ratio in ratios.values()), (pca.svd_solver_, ratios)
    assert (np.diff(to_numpy(pca.singular_values_)) <= 0).all()

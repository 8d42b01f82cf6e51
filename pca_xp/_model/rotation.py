"""Varimax and promax, in float64 on the host: their many small steps would each wait for a GPU."""

import numpy as np

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.tolerance import Tolerance, get_tolerance
from pca_xp._model.interpretation import (
    compute_rounding_norm,
    find_varying_columns,
    get_loading_error,
    get_scaled_column_norms,
)
from pca_xp._model.model import Model, compute_significance_mask, normalize_signs

MAX_ITERATIONS = 10_000
_PROMAX_POWER = 4
_MIN_RELATIVE_GAIN = 1e-5  # at which the polar iteration, which converges slowly, ends
_ANGLE_TOLERANCE = 1e-9
_MAX_INVERTIBLE_CONDITION = 1e8
_DEPENDENCE_MESSAGE = (
    "promax gives nearly dependent components for these loadings. Use varimax or fewer "
    "components. For a PCA of features that have different units, fit with standardize=True."
)


def rotate_model(model: Model, method: str, *, normalize: bool) -> tuple[HostArray, HostArray]:
    """Return the rotation matrix, and the rotated variances divided by the first unrotated one."""
    if not (isinstance(method, str) and method in ROTATIONS):
        raise ValueError(f"method must be 'varimax' or 'promax'; got {method!r}.")
    if not isinstance(normalize, bool | np.bool_):
        raise ValueError(f"normalize must be True or False; got {normalize!r}.")
    loadings = read_relative_loadings(model)
    tolerance = get_tolerance(model.backend.get_bits(model.dtype))
    matrix = ROTATIONS[method](
        loadings[_find_loaded_features(model, loadings)], normalize=normalize
    )
    matrix, variances = order_columns(loadings, matrix, tolerance)
    validate_rotation(matrix, variances, tolerance.rtol)
    return matrix, variances


def compute_varimax_rotation(loadings: HostArray, *, normalize: bool) -> HostArray:
    """Return the orthogonal matrix that maximizes the variance of the squared loadings.

    See Kaiser 1958, "The varimax criterion for analytic rotation in factor analysis".
    """
    if normalize:
        loadings = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)
    # The polar iteration is R's, so that both usually reach the same local maximum.
    rotation, previous_sum = np.eye(loadings.shape[1]), 0.0
    for _ in range(MAX_ITERATIONS):
        rotated = loadings @ rotation
        gradient = loadings.T @ (rotated * _center_squares(rotated))
        left, values, right = np.linalg.svd(gradient)
        if values.sum() <= previous_sum * (1 + _MIN_RELATIVE_GAIN):
            break
        rotation, previous_sum = left @ right, values.sum()
    return _refine_rotation(loadings, rotation)


def compute_promax_rotation(loadings: HostArray, *, normalize: bool) -> HostArray:
    """Return the oblique matrix that fits the varimax loadings to their signed fourth powers.

    See Hendrickson and White 1964, "Promax: a quick method for rotation to oblique simple
    structure". As in R's `stats::promax`, only the varimax step is normalized.
    """
    varimax = compute_varimax_rotation(loadings, normalize=normalize)
    rotated = loadings @ varimax
    relative = rotated / abs(rotated).max(axis=0)  # the scale of a target column has no effect
    fit = np.linalg.lstsq(rotated, np.sign(relative) * relative**_PROMAX_POWER)[0]
    fit /= np.linalg.norm(fit, axis=0)
    if np.linalg.cond(fit) > _MAX_INVERTIBLE_CONDITION:
        raise np.linalg.LinAlgError(_DEPENDENCE_MESSAGE)
    return varimax @ fit * np.linalg.norm(np.linalg.inv(fit), axis=1)  # scores of unit variance


ROTATIONS = {"varimax": compute_varimax_rotation, "promax": compute_promax_rotation}
ROTATION_METHODS = tuple(ROTATIONS)


def validate_rotation(matrix: HostArray, variances: HostArray, rtol: float) -> None:
    """Reject an oblique rotation whose components are nearly dependent, and cancel each other.

    The rotation amplifies the fit's relative error `rtol` by its squared condition number.
    """
    if np.linalg.cond(matrix) ** 2 * rtol > 1 or variances.max() > 1.5 * variances.sum():
        raise np.linalg.LinAlgError(_DEPENDENCE_MESSAGE)


def _center_squares(loadings: HostArray) -> HostArray:
    squares = loadings * loadings
    return squares - squares.mean(axis=0)


def _refine_rotation(loadings: HostArray, rotation: HostArray) -> HostArray:
    """Turn all pairs of columns at once toward their optimal angles, with a line search.

    Unlike the polar iteration, this leaves a minimum or a saddle point, and does not oscillate.
    """
    rotated = loadings @ rotation
    criterion, identity = np.sum(_center_squares(rotated) ** 2), np.eye(len(rotation))
    for _ in range(MAX_ITERATIONS):
        angles = _compute_planar_angles(rotated)
        while abs(angles).max() > _ANGLE_TOLERANCE:
            # The Cayley transform of these tangents turns a single pair by exactly its angle.
            tangents = np.tan(angles / 2)
            candidate = rotation @ np.linalg.solve(identity + tangents, identity - tangents)
            rotated = loadings @ candidate
            if (new_criterion := np.sum(_center_squares(rotated) ** 2)) > criterion:
                rotation, criterion = candidate, new_criterion
                break
            angles /= 2
        else:
            return rotation
    raise np.linalg.LinAlgError(
        f"varimax did not converge in {MAX_ITERATIONS} iterations. Rotate fewer components."
    )


def _compute_planar_angles(loadings: HostArray) -> HostArray:
    """Return the antisymmetric matrix of Kaiser's optimal angle for each pair of columns."""
    centered, products = _center_squares(loadings), loadings.T @ loadings
    gradient, covariances = (loadings * centered).T @ loadings, centered.T @ centered
    variances, squares = covariances.diagonal(), loadings * loadings
    cross_variances = squares.T @ squares - products**2 / len(loadings)
    sines = 4 * (gradient - gradient.T)
    cosines = variances + variances[:, None] - 2 * covariances - 4 * cross_variances
    fourth_powers = np.sum(squares * squares, axis=0)
    # The criterion does not depend on the angle of a pair whose terms are rounding errors.
    is_flat = np.hypot(sines, cosines) <= 1e-13 * (fourth_powers + fourth_powers[:, None])
    angles = np.triu(np.where(is_flat, 0.0, np.arctan2(sines, cosines) / 4), 1)
    return angles - angles.T


def read_relative_loadings(model: Model) -> HostArray:
    """Return the loadings on the host, divided by the first standard deviation."""
    vectors = model.host_vectors
    rank = int(compute_significance_mask(vectors, model.floor).sum())
    if rank < model.component_count:
        remedy = f"Fit with n_components <= {rank}" if rank else "Fit data that vary"
        raise ValueError(
            f"Only {rank} of the {model.component_count} components have a nonzero variance, and "
            f"a rotation would mix in the others. {remedy}."
        )
    components = model.backend.to_host(model.components).astype(np.float64)
    return components.T * (vectors.singular_values / vectors.singular_values[0])


def _find_loaded_features(model: Model, loadings: HostArray) -> HostArray:
    """Exclude the features whose loadings are rounding errors, which normalizing would magnify."""
    lengths, largest = np.linalg.norm(loadings, axis=1), model.host_vectors.singular_values[0]
    if model.column_statistics.column_norms is None:  # as in a file of release 0.1.0
        return lengths > compute_rounding_norm(model) / largest
    min_lengths = model.floor * get_scaled_column_norms(model) / largest + 8 * get_loading_error(
        model
    )
    is_centered = model.column_statistics.column_means is None
    return (lengths > min_lengths) & (find_varying_columns(model) | (not is_centered))


def compute_score_correlations(matrix: HostArray) -> HostArray:
    inverse = np.linalg.inv(matrix)
    return inverse @ inverse.T


def order_columns(
    loadings: HostArray, matrix: HostArray, tolerance: Tolerance
) -> tuple[HostArray, HostArray]:
    """Return `matrix` with the order and the signs of components, and the variances."""
    rotated = loadings @ matrix
    # diag(ΦLᵀL), which for an orthogonal rotation is each column's sum of squares.
    variances = np.sum(compute_score_correlations(matrix) * (rotated.T @ rotated), axis=1)
    directions = (rotated / np.linalg.norm(rotated, axis=0)).T
    signs = np.sign(np.vecdot(normalize_signs(NUMPY_BACKEND, directions, tolerance), directions))
    order = np.argsort(-variances, kind="stable")
    return (matrix * signs)[:, order], variances[order]

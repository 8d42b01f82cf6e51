"""Varimax and promax, in float64 on the host: their many small steps would each wait for a GPU."""

import numpy as np

from pca_xp._core.floating_point import HostArray

MAX_ITERATIONS = 10_000
_PROMAX_POWER = 4
_MIN_RELATIVE_GAIN = 1e-5  # at which the polar iteration, which converges slowly, ends
_ANGLE_TOLERANCE = 1e-9
_MAX_INVERTIBLE_CONDITION = 1e8
_DEPENDENCE_MESSAGE = (
    "promax gives nearly dependent components for these loadings, which happens if the features "
    "have different units. Fit with standardize=True or fewer components, or use varimax."
)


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

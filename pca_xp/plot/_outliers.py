"""The plot of each row's two distances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._estimator.pca import PCA
from pca_xp.plot._arguments import (
    convert_labels,
    convert_to_numpy,
    get_or_create_axes,
    truncate_name,
)
from pca_xp.plot._names import draw_name_column, estimate_margin_fraction
from pca_xp.plot._scatter import draw_scatter


class RowDistances(NamedTuple):
    values: HostArray  # (n, 2): T² and the reconstruction error
    limits: tuple[float, float]  # for training rows if those are given, and otherwise for new rows
    has_errors: bool  # False if the reconstruction errors are zero up to rounding
    outlier_indices: HostArray  # by descending ratio to a limit
    outlier_names: list[str]  # of the first of those


def outliers(
    pca: PCA,
    X: Any,
    labels: Any = None,
    *,
    alpha: float = 0.05,
    row_names: Sequence[Any] | None = None,
    top: int = 10,
    sample_weight: Any = None,
    label_name: str | None = None,
    ax: Any = None,
) -> Any:
    """Plot `hotelling_t2` against `reconstruction_error`, with their limits.

    The limits are those for training rows if `X` is the training data, and otherwise for new rows.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    X : array or data frame of shape (n, d)
        The rows.
    labels : array of shape (n,), optional
        They color the points, as in `scores`.
    alpha : float, default 0.05
        The fraction of Gaussian rows that exceeds each limit.
    row_names : sequence of length n, optional
        The default is the index of a pandas table, or the row numbers from 0.
    top : int, default 10
        The number of rows to name. They are those farthest beyond a limit.
    sample_weight : array of shape (n,), optional
        How many times each row counts. It is required after a weighted fit.
    label_name : str, optional
        The title of the legend.
    ax : Matplotlib axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    Matplotlib axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `pca` is batched or not fitted, or an argument does not match the fit.
    """
    pca.fit_state_.validate_pca()
    distances = compute_row_distances(pca, X, alpha, row_names, top, sample_weight)
    classes = convert_labels(labels, len(distances.values))
    return draw_row_distances(get_or_create_axes(ax), distances, classes, top, label_name)


def compute_row_distances(
    pca: PCA,
    x: Any,
    alpha: float,
    row_names: Sequence[Any] | None,
    top: int,
    sample_weight: Any = None,
    *,
    is_training_sample: bool = False,
) -> RowDistances:
    """`is_training_sample` states that `x` has rows of the fit, even if it lacks some of them."""
    if top < 0:
        raise ValueError(f"top must be >= 0; got {top}.")
    found = pca.compute_outlier_limits(x, alpha, sample_weight=sample_weight)
    limits = found.hotelling_t2, found.reconstruction_error
    if found.is_training_data or is_training_sample:
        limits = found.training_hotelling_t2, found.training_reconstruction_error
    columns = pca.hotelling_t2(x), pca.reconstruction_error(x)
    values = np.stack([convert_to_numpy(column) for column in columns], axis=1, dtype=np.float64)
    if row_names is None:
        row_names = x.index if hasattr(x, "iloc") else range(len(values))
    if len(row_names) != len(values):
        raise ValueError(
            f"Got {len(row_names)} row_names for {len(values)} rows. Pass one name for each row."
        )
    divisors = limits[0], limits[1] or np.inf
    ratios = (values / divisors).max(axis=1)
    indices = np.flatnonzero(ratios > 1)
    indices = indices[np.argsort(-ratios[indices], kind="stable")]
    by_position = getattr(row_names, "iloc", row_names)
    names = [str(by_position[int(i)]) for i in indices[:top]]
    return RowDistances(values, limits, found.method != "rounding", indices, names)


def draw_row_distances(
    ax: Any, distances: RowDistances, classes: HostArray | None, top: int, label_name: str | None
) -> Any:
    values, (t2_limit, error_limit), has_errors, indices, names = distances
    draw_scatter(ax, values[:, 0], values[:, 1], classes, label_name=label_name)
    style = {"color": "black", "linewidth": 0.8, "linestyle": "--"}
    x_limit = 1.05 * max(values[:, 0].max(), t2_limit)
    y_limit = 1.05 * max(values[:, 1].max(), error_limit) or 1.0
    ax.axvline(t2_limit, **style)
    ax.plot([0, x_limit], [error_limit] * 2, **style)
    names, points = [truncate_name(name) for name in names[:top]], values[indices[:top]]
    ax.scatter(*points.T, s=50, facecolors="none", edgecolors="black", linewidths=0.8)
    ranges = np.array([[0, x_limit / (1 - estimate_margin_fraction(ax, names))], [0, y_limit]])
    if not has_errors:  # the points would be hidden by the axis
        ranges[1, 0] = -0.1 * y_limit
    draw_name_column(ax, points, names, x_limit, ranges)
    ax.set(xlim=ranges[0], ylim=ranges[1])
    ax.set(xlabel="Hotelling's T²", ylabel="Reconstruction error")
    if not has_errors:
        ax.set(ylabel="Reconstruction error (zero up to rounding)", yticks=[0])
    return ax

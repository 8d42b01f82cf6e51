"""The public plots. Each validates its arguments before it creates a figure."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from pca_xp._backends.arrays import Array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._estimator.pca import PCA
from pca_xp.plot._drawing import (
    LIMIT_STYLE,
    draw_bars,
    draw_named_arrows,
    draw_row_distances,
    draw_scatter,
    draw_scree,
    draw_unit_circle,
)
from pca_xp.plot._values import (
    compute_row_distances,
    compute_scores,
    compute_threshold_shares,
    convert_labels,
    convert_to_numpy,
    get_feature_names,
    get_variance_shares,
    select_top_features,
    stack_columns,
)


def scree(pca: PCA, *, parallel: bool | None = None, ax: Axes | None = None) -> Axes:
    """Plot the explained variance ratios as bars, and their cumulative sum as a step line.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    parallel : bool, optional
        Add the thresholds of a parallel analysis, and simulate them if the fit lacks them. By
        default, they are drawn if the fit has them.
    ax : Matplotlib axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    Matplotlib axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `pca` is batched or not fitted, or has `center=False` and `parallel` is True.
    """
    shares = get_variance_shares(pca)
    has_thresholds = hasattr(pca, "parallel_variances_") if parallel is None else parallel
    thresholds = compute_threshold_shares(pca)[: len(shares)] if has_thresholds else None
    ax, numbers = _get_or_create_axes(ax), np.arange(len(shares)) + 1
    ax.step(numbers, np.cumsum(shares), where="mid", color="C1", label="Cumulative")
    return draw_scree(ax, shares, thresholds, kept_count=len(shares))


def loadings(
    pca: PCA,
    *,
    components: Sequence[int] | None = None,
    feature_names: Sequence[str] | None = None,
    top: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot `loadings_` as bars.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    components : sequence of int, optional
        The components to show, counted from 0. The default is the first two.
    feature_names : sequence of d str, optional
        The default is the names of the fit, or x0, x1 and so on.
    top : int, default 20
        The number of features. Those with the largest loadings on `components` are shown.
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
    return _plot_bars(pca, "loading", components, feature_names, top, ax)


def contributions(
    pca: PCA,
    *,
    components: Sequence[int] | None = None,
    feature_names: Sequence[str] | None = None,
    top: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot `contributions_` as bars, with a line at 1/d, where all features would be equal.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    components : sequence of int, optional
        The components to show, counted from 0. The default is the first two.
    feature_names : sequence of d str, optional
        The default is the names of the fit, or x0, x1 and so on.
    top : int, default 20
        The number of features. Those with the largest contributions to `components` are
        shown.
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
    ax = _plot_bars(pca, "contribution", components, feature_names, top, ax)
    ax.axvline(1 / pca.n_features_in_, **LIMIT_STYLE)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def correlation_circle(
    pca: PCA,
    *,
    components: Sequence[int] = (0, 1),
    feature_names: Sequence[str] | None = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot `correlations_` on two components, inside the unit circle.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    components : two int, default (0, 1)
        The components on the two axes, counted from 0.
    feature_names : sequence of d str, optional
        The default is the names of the fit, or x0, x1 and so on.
    top : int, default 15
        The number of features that get an arrow and a name. They are those nearest to the
        circle, and each other feature gets a dot.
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
    titles = _format_titles(pca, components, expected_count=2)
    values = _select_columns(pca.correlations_, components)
    names, endpoints = select_top_features(values, get_feature_names(pca, feature_names), top)
    return draw_unit_circle(_get_or_create_axes(ax), values, endpoints, names, titles)


def scores(
    pca: PCA,
    X: Any,
    labels: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    confidence: float | None = None,
    label_name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the scores of the rows on two components.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    X : array or data frame of shape (..., d)
        The data, not their scores.
    labels : array of shape (...,), optional
        They color the points by class. Beyond 20 distinct values, numbers get a color bar,
        and rare names are pooled.
    components : two int, default (0, 1)
        The components on the two axes, counted from 0.
    confidence : float in (0, 1), optional
        Give each class of 3 or more rows the ellipse that contains a new Gaussian row with
        this probability.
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
    titles = _format_titles(pca, components, expected_count=2)
    if confidence is not None and not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), such as 0.95; got {confidence!r}.")
    all_scores = compute_scores(pca, X)
    points = stack_columns([all_scores[..., int(index)] for index in components])
    labels = convert_labels(labels, len(points))
    return draw_scatter(_get_or_create_axes(ax), points, titles, labels, label_name, confidence)


def biplot(
    pca: PCA,
    X: Any,
    labels: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    feature_names: Sequence[str] | None = None,
    top: int = 15,
    confidence: float | None = None,
    label_name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot `scores` with an arrow for each feature, on equal scales so that angles are true.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    X : array or data frame of shape (..., d)
        The data, not their scores.
    labels : array of shape (...,), optional
        They color the points by class. Beyond 20 distinct values, numbers get a color bar,
        and rare names are pooled.
    components : two int, default (0, 1)
        The components on the two axes, counted from 0.
    feature_names : sequence of d str, optional
        The default is the names of the fit, or x0, x1 and so on.
    top : int, default 15
        The number of arrows. The features with the largest loadings get them, scaled to fill
        the plot.
    confidence : float in (0, 1), optional
        Give each class of 3 or more rows the ellipse that contains a new Gaussian row with
        this probability.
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
    _format_titles(pca, components, expected_count=2)  # validates the indices
    values = _select_columns(pca.loadings_, components)
    names, endpoints = select_top_features(values, get_feature_names(pca, feature_names), top)
    ax = scores(
        pca, X, labels, components=components, confidence=confidence, label_name=label_name, ax=ax
    )
    limits = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    endpoints = endpoints * 0.8 / max((np.abs(endpoints) / limits).max(), np.finfo(float).tiny)
    draw_named_arrows(ax, endpoints, names, *limits)
    return ax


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
    ax: Axes | None = None,
) -> Axes:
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
    distances = compute_row_distances(pca, X, alpha, row_names, top, sample_weight=sample_weight)
    labels = convert_labels(labels, len(distances.values))
    return draw_row_distances(_get_or_create_axes(ax), distances, top, labels, label_name)


def _plot_bars(
    pca: PCA,
    quantity: Literal["loading", "contribution"],
    components: Sequence[int] | None,
    feature_names: Sequence[str] | None,
    top: int,
    ax: Axes | None,
) -> Axes:
    components = range(len(get_variance_shares(pca)))[:2] if components is None else components
    titles, label = _format_titles(pca, components), quantity.capitalize()
    values = _select_columns(
        pca.loadings_ if quantity == "loading" else pca.contributions_, components
    )
    names, lengths = select_top_features(values, get_feature_names(pca, feature_names), top)
    if len(names) < len(values):
        label += f" (the {len(names)} largest of {len(values):,} features)"
    return draw_bars(_get_or_create_axes(ax), lengths, names, titles, label)


def _get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # the command passes `ax`, and avoids this import

    return pyplot.subplots(layout="constrained")[1]


def _format_titles(
    pca: PCA, components: Sequence[int], expected_count: int | None = None
) -> list[str]:
    """Return the title of each of `components`. Raises ValueError if they do not match the fit."""
    shares = get_variance_shares(pca)
    is_count_valid = len(components) == expected_count if expected_count else len(components) > 0
    if not is_count_valid or not all(0 <= index < len(shares) for index in components):
        raise ValueError(
            f"components must contain {expected_count or '1 or more'} indices in "
            f"[0, {len(shares)}), as the fit has {len(shares)} component(s); "
            f"got {tuple(components)}."
        )
    return [f"PC{index + 1} ({shares[index]:.1%})" for index in components]


def _select_columns(matrix: Array, components: Sequence[int]) -> HostArray:
    return convert_to_numpy(matrix)[:, list(components)].astype(np.float64)

"""Plots of the features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._estimator.pca import PCA
from pca_xp.plot._arguments import (
    format_component_titles,
    format_selection,
    get_or_create_axes,
    select_columns,
    select_top_features,
)
from pca_xp.plot._names import draw_named_arrows


def loadings(
    pca: PCA,
    *,
    components: Sequence[int] | None = None,
    feature_names: Sequence[str] | None = None,
    top: int = 20,
    ax: Any = None,
) -> Any:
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
    pca.fit_state_.validate_pca()
    return _draw_bars(pca, "Loading", pca.loadings_, components, feature_names, top, ax)


def contributions(
    pca: PCA,
    *,
    components: Sequence[int] | None = None,
    feature_names: Sequence[str] | None = None,
    top: int = 20,
    ax: Any = None,
) -> Any:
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
    pca.fit_state_.validate_pca()
    ax = _draw_bars(pca, "Contribution", pca.contributions_, components, feature_names, top, ax)
    ax.axvline(1 / pca.n_features_in_, color="black", linewidth=0.8, linestyle="--")
    ax.xaxis.set_major_formatter(
        import_optional_dependency("matplotlib.ticker", "plot").PercentFormatter(1)
    )
    return ax


def correlation_circle(
    pca: PCA,
    *,
    components: Sequence[int] = (0, 1),
    feature_names: Sequence[str] | None = None,
    top: int = 15,
    ax: Any = None,
) -> Any:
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
    titles = format_component_titles(pca, components, expected_count=2)
    values = select_columns(pca.correlations_, components)
    names, endpoints = select_top_features(pca, values, feature_names, top)
    return draw_unit_circle(get_or_create_axes(ax), values, endpoints, names, titles)


def draw_unit_circle(
    ax: Any, values: HostArray, endpoints: HostArray, names: Sequence[str], titles: Sequence[str]
) -> Any:
    """Draw a named arrow to each of `endpoints`, which are some of the points `values`, (d, 2)."""
    circle_class = import_optional_dependency("matplotlib.patches", "plot").Circle
    ax.add_patch(circle_class((0, 0), 1, fill=False, color="gray"))
    for ends in ([-1, 1], [0, 0]), ([0, 0], [-1, 1]):
        ax.plot(*ends, color="lightgray", linewidth=0.8, zorder=0)
    if len(names) < len(values):
        ax.scatter(*values.T, s=6, alpha=0.5, linewidths=0, rasterized=len(values) > 5000)
    limit = 1.05 * max(abs(values).max(), 1)  # an oblique rotation can give a loading above 1
    draw_named_arrows(ax, endpoints, names, limit, limit)
    ax.set(xlabel=titles[0], ylabel=titles[1], xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    return ax


def _draw_bars(
    pca: PCA,
    quantity: str,
    matrix: Any,
    components: Sequence[int] | None,
    feature_names: Sequence[str] | None,
    top: int,
    ax: Any,
) -> Any:
    components = range(min(pca.n_components_, 2)) if components is None else components
    titles = format_component_titles(pca, components)
    names, values = select_top_features(pca, select_columns(matrix, components), feature_names, top)
    ax, positions, height = get_or_create_axes(ax), np.arange(len(names)), 0.8 / len(titles)
    for i, title in enumerate(titles):
        ax.barh(positions - 0.4 + (i + 0.5) * height, values[:, i], height, label=title)
    ax.set_yticks(positions, names, parse_math=False, fontsize="small")
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(quantity + format_selection(len(names), pca.n_features_in_))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax

"""Plots of the rows on two components."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pca_xp._estimator.pca import PCA
from pca_xp.plot._arguments import (
    compute_scores,
    convert_labels,
    convert_to_numpy,
    format_component_titles,
    get_or_create_axes,
    select_columns,
    select_top_features,
)
from pca_xp.plot._names import draw_named_arrows
from pca_xp.plot._scatter import draw_scatter


def scores(
    pca: PCA,
    X: Any,
    labels: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    confidence: float | None = None,
    label_name: str | None = None,
    ax: Any = None,
) -> Any:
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
    titles = format_component_titles(pca, components, expected_count=2)
    if confidence is not None and not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), such as 0.95; got {confidence!r}.")
    points = compute_scores(pca, X)
    x_values, y_values = (
        convert_to_numpy(points[..., int(component)]).ravel() for component in components
    )
    classes = convert_labels(labels, len(x_values))
    ax = get_or_create_axes(ax)
    draw_scatter(ax, x_values, y_values, classes, confidence, label_name)
    ax.set(xlabel=titles[0], ylabel=titles[1])
    return ax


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
    ax: Any = None,
) -> Any:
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
    format_component_titles(pca, components, expected_count=2)
    loadings = select_columns(pca.loadings_, components)
    names, endpoints = select_top_features(pca, loadings, feature_names, top)
    ax = scores(
        pca, X, labels, components=components, confidence=confidence, label_name=label_name, ax=ax
    )
    limits = np.array([np.abs(ax.get_xlim()).max(), np.abs(ax.get_ylim()).max()])
    endpoints = endpoints * 0.8 / max((np.abs(endpoints) / limits).max(), np.finfo(float).tiny)
    draw_named_arrows(ax, endpoints, names, *limits)
    return ax

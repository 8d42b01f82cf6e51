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
    """Plot the scores of the data `X`, (..., d), on two `components`, counted from 0.

    `labels`, (...,), color the points: by class, or on a continuous scale if they are numeric with
    more than 20 distinct values. With a `confidence` such as 0.95, each class of 3 or more rows
    gets the ellipse that contains a new Gaussian row with that probability. `label_name` is the
    title of the legend.

    Raises ValueError if `pca` is unfitted or batched, if `transform` rejects `X`, if `components`
    are not two indices below k, if there is not one label for each row, or if `confidence` is
    outside (0, 1).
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
    """Plot `scores`, with an arrow for each of the `top` features with the largest loading norm.

    The axes have equal scales, so that angles are true. `X` has the shape (..., d), `labels`
    (...,) and `feature_names` (d,). The default names are those of the fit, or x0, x1, ...

    Raises ValueError as `scores` does, if there is not one name for each feature, or if `top` < 1.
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

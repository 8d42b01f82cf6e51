"""Plots of a fitted `PCA`, which must not be batched.

Each function draws on `ax`, or on a new figure, and returns the Matplotlib axes.
"""

from pca_xp._core.errors import import_optional_dependency

import_optional_dependency("matplotlib", "plot")  # first, so that the error names the extra

from pca_xp.plot._plots import (  # noqa: E402
    biplot,
    contributions,
    correlation_circle,
    loadings,
    outliers,
    scores,
    scree,
)

__all__ = [
    "biplot",
    "contributions",
    "correlation_circle",
    "loadings",
    "outliers",
    "scores",
    "scree",
]

"""Plots of a fitted `PCA`, which must not be batched.

Each function draws on `ax`, or on a new figure, and returns the Matplotlib axes.
"""

from pca_xp.plot._features import contributions, correlation_circle, loadings
from pca_xp.plot._outliers import outliers
from pca_xp.plot._scores import biplot, scores
from pca_xp.plot._scree import scree

__all__ = [
    "biplot",
    "contributions",
    "correlation_circle",
    "loadings",
    "outliers",
    "scores",
    "scree",
]

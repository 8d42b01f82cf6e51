"""Exact, fast PCA for NumPy, PyTorch, CuPy and JAX arrays, on the device they came from."""

import importlib
from types import ModuleType

from pca_xp._backends.executor import progress
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._estimator.factor_analysis import FactorAnalysis
from pca_xp._estimator.ica import FastICA
from pca_xp._estimator.incremental import IncrementalPCA
from pca_xp._estimator.loading import load
from pca_xp._estimator.moments import Moments, load_moments, moments
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp._estimator.svd import SVDResult, svd
from pca_xp._fit.factor_analysis import ChiSquareTest
from pca_xp._fit.outlier_limits import OutlierLimits

__all__ = [
    "PCA",
    "ChiSquareTest",
    "FactorAnalysis",
    "FastICA",
    "FitReport",
    "IncrementalPCA",
    "Moments",
    "OutlierLimits",
    "RotatedComponents",
    "SVDResult",
    "SolverAttempt",
    "load",
    "load_moments",
    "moments",
    "progress",
    "svd",
]

# A pickle names a class by its module, which therefore must be the public one.
for _public_class in (
    PCA,
    ChiSquareTest,
    FactorAnalysis,
    FastICA,
    FitReport,
    IncrementalPCA,
    Moments,
    OutlierLimits,
    RotatedComponents,
    SolverAttempt,
    SVDResult,
):
    _public_class.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    if name in ("nn", "distributed", "plot", "migrations"):  # most import PyTorch or Matplotlib
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""PCA as a layer of a PyTorch model."""

from pca_xp.nn._collector import ActivationCollector
from pca_xp.nn._layer import PCA, Float64Linear

__all__ = ["PCA", "ActivationCollector", "Float64Linear"]

# A pickle names a class by its module.
PCA.__module__ = ActivationCollector.__module__ = Float64Linear.__module__ = __name__

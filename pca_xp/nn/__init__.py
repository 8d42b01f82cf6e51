"""PCA as a layer of a PyTorch model."""

from pca_xp.nn._layer import PCA, Float64Linear

__all__ = ["PCA", "Float64Linear"]

PCA.__module__ = Float64Linear.__module__ = __name__  # a pickle names a class by its module

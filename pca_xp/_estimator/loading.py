"""From a model file to the estimator that wrote it."""

from typing import Any

from pca_xp._backends.arrays import Array
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.atomic_write import PathLike
from pca_xp._core.entry import entry_point
from pca_xp._estimator.factor_analysis import FactorAnalysis
from pca_xp._estimator.ica import FastICA
from pca_xp._estimator.pca import create_estimator
from pca_xp._storage.files import read_model_file

_CLASSES = {"FactorAnalysis": FactorAnalysis, "FastICA": FastICA}


@entry_point
def load(path: PathLike, like: Array | None = None) -> Any:
    """Read a model that `save` wrote.

    Parameters
    ----------
    path : str or path-like
        The safetensors file.
    like : array or None, default None
        The model gets the library and the device of this array. None is NumPy.

    Returns
    -------
    PCA, FactorAnalysis or FastICA
        A fitted estimator of the kind that was saved.

    Raises
    ------
    OSError
        If the file cannot be read.
    ValueError
        If the file is damaged, or has the format of a later release.
    """
    state = read_model_file(path, NUMPY_BACKEND if like is None else get_backend(like))
    if state.estimator_name == "PCA":
        return create_estimator(state)
    estimator = _CLASSES[state.estimator_name](None).set_params(**state.parameters)
    estimator.fit_state_ = state
    return estimator

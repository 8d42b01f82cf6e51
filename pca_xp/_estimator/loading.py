"""From a model file to the estimator that wrote it."""

from typing import Any

from pca_xp._backends.arrays import Array
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import entry_point
from pca_xp._estimator.factor_analysis import FactorAnalysis
from pca_xp._estimator.ica import FastICA
from pca_xp._estimator.pca import create_estimator
from pca_xp._storage.files import PathLike, read_model_file

_CLASSES = {"FactorAnalysis": FactorAnalysis, "FastICA": FastICA}


@entry_point
def load(path: PathLike, like: Array | None = None) -> Any:
    """Read a model that its `save` method wrote.

    Parameters
    ----------
    path : str or path
        The file.
    like : array, optional
        An array in the library and on the device to load into. The default is NumPy.

    Returns
    -------
    estimator
        A `PCA`, `FactorAnalysis` or `FastICA` with the parameters of its fit. An `IncrementalPCA`
        loads as a `PCA`.

    Raises
    ------
    OSError
        If the file cannot be read.
    ValueError
        If the file is damaged, or a newer release wrote it.
    """
    state = read_model_file(path, NUMPY_BACKEND if like is None else get_backend(like))
    if state.estimator_name == "PCA":
        return create_estimator(state)
    estimator = _CLASSES[state.estimator_name](None).set_params(**state.parameters)
    estimator.fit_state_ = state
    return estimator

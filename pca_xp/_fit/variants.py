"""The choice between one run of the pipeline and the fits that repeat it."""

from typing import Any

from pca_xp._backends.base import Backend
from pca_xp._core.errors import NonFiniteError
from pca_xp._core.options import Options
from pca_xp._data.dispatch import attach_sample_weight
from pca_xp._data.source import Source
from pca_xp._data.transferred import transfer_source
from pca_xp._fit.imputation import fit_incomplete_data
from pca_xp._fit.parallel_analysis import fit_with_parallel_analysis
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.model import Model


def fit_on_backend(source: Source, sample_weight: Any, options: Options, backend: Backend) -> Model:
    """Fit `source` on `backend`, and return the model on the backend of `source`."""
    origin, source = source.backend, transfer_source(source, backend)
    with source.backend.enforce_full_precision():
        model = _dispatch_fit(attach_sample_weight(source, sample_weight), options)
    if source.backend is origin:
        return model
    with origin.enforce_full_precision():
        return model.convert_arrays(origin, origin.get_float_dtype(backend.get_bits(model.dtype)))


def _dispatch_fit(source: Source, options: Options) -> Model:
    fit = fit_with_parallel_analysis if options.n_components == "parallel" else fit_source
    try:
        return fit(source, options)
    except NonFiniteError as error:  # which the first pass raises
        if options.missing != "impute" or not error.is_nan:
            raise
    return fit_incomplete_data(source, options)

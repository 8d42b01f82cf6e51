"""The choice between one run of the pipeline and the fits that repeat it."""

from pca_xp._core.errors import NonFiniteError
from pca_xp._core.options import Options
from pca_xp._data.source import Source
from pca_xp._fit.imputation import fit_incomplete_data
from pca_xp._fit.parallel_analysis import fit_with_parallel_analysis
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.model import Model


def fit_data(source: Source, options: Options) -> Model:
    """Fit `source`, within the backend's `enforce_full_precision`."""
    fit = fit_with_parallel_analysis if options.n_components == "parallel" else fit_source
    try:
        return fit(source, options)
    except NonFiniteError as error:  # which the first pass raises
        if options.missing != "impute" or not error.is_nan:
            raise
    return fit_incomplete_data(source, options)

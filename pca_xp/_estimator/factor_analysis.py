"""The `FactorAnalysis` estimator."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.options import validate_choice, validate_integer
from pca_xp._data.dispatch import attach_sample_weight, create_training_source
from pca_xp._data.first_pass import compute_streaming_statistics
from pca_xp._data.frames import FeatureNames, create_feature_table, extract_values_and_names
from pca_xp._data.source import Source
from pca_xp._data.transferred import transfer_source
from pca_xp._estimator.arguments import iterate_matrices
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.reduction import LinearReduction
from pca_xp._fit import factor_analysis
from pca_xp._fit.factor_analysis import ChiSquareTest, compute_likelihood_ratio_test, get_test_input
from pca_xp._fit.state import FitState, add_batch
from pca_xp._model import diagnostics
from pca_xp._model.ranges import promote_variance_dtype
from pca_xp._model.rotation import ROTATIONS
from pca_xp._model.transforms import create_inverse_transform


@wrap_public_members
class FactorAnalysis(LinearReduction):
    """Maximum-likelihood factor analysis (Jöreskog 1967), from one pass over the data.

    A row is `mean_ + factors @ components_ + noise`, with Gaussian factors of unit variance and
    independent Gaussian noise in each feature. `transform` returns the expected factors of each
    row, which are Thomson's regression scores. The factors are ordered by the variance that they
    explain in the standardized features, and the largest entry of each column of `loadings_` is
    positive. The fitted arrays have the library, device and dtype that those of `PCA` would have.

    `fit` raises ValueError for a constant column, and `numpy.linalg.LinAlgError` if it does not
    converge. `fit_report_` names each feature whose uniqueness is at its lower bound.

    Parameters
    ----------
    n_components : int
        The number of factors, k. For d features, (d − k)² must be at least d + k, or k is 1.
    rotation : "varimax", "promax" or None, default None
        The rotation of `loadings_`, with Kaiser's normalization. It does not change the likelihood.
    device : str or None, default None
        The device that computes, as for `PCA`.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(100_000, 1)) * [4, 3, 2] + rng.normal(size=(100_000, 3)) * [1, 2, 3]
    >>> analysis = FactorAnalysis(1).fit(x)
    >>> analysis.components_.round(), analysis.noise_variance_.round()
    (array([[4., 3., 2.]]), array([1., 4., 9.]))
    """

    _estimator_name, _output_prefix = "FactorAnalysis", "factoranalysis"
    _fit_parameter_names = "n_components", "rotation"

    def __init__(
        self, n_components: int, *, rotation: str | None = None, device: Any = None
    ) -> None:
        self.n_components = n_components
        self.rotation = rotation
        self.device = device

    def score_samples(self, X: Any) -> Array:
        """Return the log-likelihood of each row.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (..., d)
            Rows with the columns of the fit.

        Returns
        -------
        array of shape (...,)
            In the library and on the device of `X`, in the dtype in which `X` would be fitted.
        """
        return self._create_mapper().map_rows(diagnostics.compute_log_likelihood, X)

    def score(self, X: Any, y: Any = None) -> Any:
        """Return the mean log-likelihood of the rows.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (..., d)
            Rows with the columns of the fit.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples(X)`.
        """
        return diagnostics.compute_mean_score(self.score_samples(X))

    def get_covariance(self) -> Array:
        """Return the covariance of the model, in the units of the data.

        Returns
        -------
        array of shape (d, d)
            `components_.T @ factor_correlations_ @ components_ + diag(noise_variance_)`.
        """
        return diagnostics.compute_covariance(self._model)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`.

        Returns
        -------
        array of shape (d, d)
            It exists also if the covariance of the data is singular.
        """
        return diagnostics.compute_precision(self._model)

    def create_feature_table(self) -> Any:
        """Return `loadings_` with a row for each feature, and the columns F1, F2 and so on.

        Returns
        -------
        data frame
            Of the library of `set_output`, and by default of pandas.
        """
        mapper = self._create_mapper()
        names = mapper.state.input_names
        return create_feature_table(self.loadings_, names, mapper.output_format, "F")

    @property
    def components_(self) -> Array:
        """The effect of each factor on each feature, in the units of the data: (k, d)."""
        return self._compute_array(lambda m: create_inverse_transform(m, self._whitening).matrix)

    @property
    def loadings_(self) -> Array:
        """`components_.T` for standardized features; after promax, the pattern matrix: (d, k)."""
        scale = self._upload_result(np.sqrt(self._get_result("uniquenesses")))
        return self._compute_array(
            lambda m: create_inverse_transform(replace(m, scale=scale), self._whitening).matrix.mT
        )

    @property
    def noise_variance_(self) -> Array:
        """The variance of each feature's noise, with the divisor n: (d,).

        It is float64 if float32 cannot represent it. Raises ValueError if float64 cannot either.
        """
        return self._compute_array(
            lambda model: promote_variance_dtype(model, is_in_data_units=True).scale[0, :] ** 2  # type: ignore[index]
        )

    @property
    def uniquenesses_(self) -> Array:
        """The fraction of each feature's variance that is noise: (d,)."""
        return self._upload_result(self._get_result("uniquenesses"))

    @property
    def communalities_(self) -> Array:
        """The fraction of each feature's variance that the factors explain: (d,)."""
        return self._upload_result(1 - self._get_result("uniquenesses"))

    @property
    def factor_correlations_(self) -> Array:
        """The correlations of the factors; the identity except after promax: (k, k)."""
        return self._upload_result(self._get_result("factor_correlations"))

    @property
    def loglike_(self) -> list[float]:
        """The log-likelihood of the training data after each iteration."""
        return self._get_result("log_likelihoods").tolist()

    @property
    def n_iter_(self) -> int:
        """The number of iterations."""
        return len(self.loglike_)

    @property
    def likelihood_ratio_test_(self) -> ChiSquareTest:
        """The test of whether k factors suffice. A small `p_value` indicates that they do not.

        Raises ValueError if the covariance is singular, or if no degree of freedom remains.
        """
        return self._compute_test(0, self.n_components_)

    @property
    def sphericity_test_(self) -> ChiSquareTest:
        """Bartlett's test of sphericity. A small `p_value` indicates that the features correlate.

        Raises ValueError if the covariance is singular.
        """
        return self._compute_test(1, 0)

    @property
    def kmo_(self) -> float:
        """The Kaiser–Meyer–Olkin measure, in (0, 1). A value near 1 indicates common factors.

        Raises ValueError if the covariance is singular.
        """
        return float(get_test_input(self.fit_state_.results, "kmo")[-1])

    @property
    def feature_kmo_(self) -> Array:
        """`kmo_` for each feature: (d,). Raises ValueError if the covariance is singular."""
        return self._upload_result(get_test_input(self.fit_state_.results, "kmo")[:-1])

    def _get_result(self, key: str) -> HostArray:
        return self.fit_state_.results[key]

    def _upload_result(self, values: HostArray) -> Array:
        return self._compute_array(lambda m: m.backend.from_host(np.array(values), m.dtype))

    def _compute_test(self, index: int, factor_count: int) -> ChiSquareTest:
        state = self.fit_state_
        discrepancy = get_test_input(state.results, "discrepancies")[index]
        row_count = float(state.get_model().weight_sum)
        return compute_likelihood_ratio_test(
            discrepancy, row_count, state.feature_count, factor_count
        )

    def _validate_parameters(self, feature_count: int) -> None:
        validate_integer("n_components", self.n_components, 1)
        if self.rotation is not None:
            validate_choice("rotation", self.rotation, tuple(ROTATIONS))
        factor_analysis.validate_factor_count(self.n_components, feature_count)

    def _create_source(self, values: Any) -> Source:
        source = create_training_source(values, is_stream=True)
        self._validate_parameters(source.known_shape[-1])  # before the rows are read
        return source

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> FitState:
        source = self._create_source(values).detach_gradients()
        origin = source.backend
        source = transfer_source(source, self.device)
        factor_analysis.validate_matrix_memory(source.backend, source.known_shape[-1])
        with source.backend.enforce_full_precision():
            statistics = compute_streaming_statistics(attach_sample_weight(source, sample_weight))
        return self._fit_moments(Moments(replace(statistics, backend=origin), names))

    def _fit_stream(self, batches: Iterable[Any]) -> FitState:
        state = None
        for values, names in map(extract_values_and_names, iterate_matrices(batches)):
            source = self._create_source(values)
            state = add_batch(state, source, None, names, None, self.device)
        assert state is not None
        assert state.accumulator is not None
        return self._fit_moments(Moments(state.accumulator.get_statistics(), state.feature_names))

    def _fit_moments(self, moments: Moments) -> FitState:
        statistics, names = moments.statistics, moments.feature_names
        self._validate_parameters(statistics.feature_count)
        model, results = factor_analysis.fit_factors(
            statistics, int(self.n_components), self.rotation, names
        )
        return self._create_state(model, names, results)

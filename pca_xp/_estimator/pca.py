"""The `PCA` estimator."""

import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any, Self

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.entry import entry_point, get_lock, wrap_public_members
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.options import NO_WHITENING, Whitening, validate_n_components, validate_whitening
from pca_xp._data.dispatch import create_source, create_training_source, is_dask_array
from pca_xp._data.frames import (
    FeatureNames,
    create_feature_table,
    extract_values_and_names,
    format_component_names,
    validate_feature_names,
)
from pca_xp._data.validation import validate_shape
from pca_xp._estimator.arguments import (
    create_supplementary_source,
    iterate_matrices,
    validate_component_indices,
    validate_same_rows,
)
from pca_xp._estimator.base import register_pytree_class
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.reduction import LinearReduction
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp._estimator.rows import RowMapper
from pca_xp._estimator.summary import Summary, create_summary
from pca_xp._fit.outlier_limits import OutlierLimits, compute_outlier_limits
from pca_xp._fit.planner import create_options, validate_stream_options
from pca_xp._fit.postprocessing import select_truncated_count
from pca_xp._fit.state import FitState, add_batch, fit_on_device
from pca_xp._fit.stream import StatisticsAccumulator
from pca_xp._model import diagnostics, interpretation
from pca_xp._model.incomplete import copy_rows, exclude_empty_rows, fill_missing
from pca_xp._model.interpretation import compute_correlations
from pca_xp._model.model import Model
from pca_xp._model.ranges import promote_variance_dtype
from pca_xp._model.transforms import apply_transform, unwhiten_scores
from pca_xp._storage.files import PathLike, write_model_file

# `whiten` and `whiten_eps` apply when a model is used, and these when it is fitted.
_FIT_PARAMETER_NAMES = (
    *("n_components", "center", "standardize", "batched", "missing"),
    *("svd_solver", "tol", "random_state"),
)
_TABLE_KINDS = "loadings", "correlations", "contributions"
_get_fit_values = operator.itemgetter(*_FIT_PARAMETER_NAMES)


class _IncrementalFitMethod:
    """A method that is absent after `fit`, which keeps too little of its data to add to them."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = entry_point(method)

    def __get__(self, pca: "PCA | None", owner: type | None = None) -> Callable[..., "PCA"]:
        if pca is not None and pca.__sklearn_is_fitted__():
            pca.fit_state_.validate_resumable()
        return self._method if pca is None else MethodType(self._method, pca)


@wrap_public_members
class PCA(LinearReduction):
    """Principal component analysis, exact, in the library and on the device of the data.

    Below, n is the number of rows, d of features and k of components. float64 data and 32- or
    64-bit integers are fitted in float64, and other real dtypes in float32. The fitted arrays have
    the library, device and dtype of the fit, and a batched fit adds leading axes. Each is a copy or
    read-only, so editing it cannot change the model.

    A method that raises an error leaves the estimator unchanged. Before a fit, a method that needs
    one raises an error that is both a ValueError and an AttributeError. An estimator that is fitted
    after JAX was imported is a pytree, so `transform` works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    n_components : int, float, "mle", "parallel" or None, default None
        - An int keeps that many components.
        - A float in (0, 1) keeps the fewest components that explain more than this fraction
          of the variance.
        - "mle" keeps the most likely number under probabilistic PCA (Minka 2000), and
          requires n >= d.
        - "parallel" keeps the components that are larger than those of uncorrelated columns
          (Horn 1965).
        - None keeps min(n, d).
    center : bool, default True
        Subtract the mean of each column. False gives the truncated SVD of the data. Variances
        and correlations, also those of whitened and rotated scores, are then taken about 0.
    standardize : bool, default False
        Divide each column by its sample standard deviation. A constant column is not scaled up.
    whiten : bool or "zca", default False
        True gives scores of unit variance. "zca" rotates those back into feature space.
    whiten_eps : float, default 0.0
        A number that is added to each variance before whitening.
    batched : bool, default False
        Fit an independent PCA for each leading index of an array of shape (..., n, d).
    missing : "error" or "impute", default "error"
        "impute" estimates NaN, masked cells and nulls by regularized iterative PCA.
    svd_solver : str, default "auto"
        The solver to try first: "covariance_eigh", "gram_eigh", "subspace_iteration",
        "randomized" or "full". Each keeps the accuracy guarantee. "randomized" is block
        Lanczos, not a randomized SVD. A stream cannot request it, but "auto" may run it on
        the covariance. "arpack" is "auto" with a preference for a direct solver on small
        data.
    tol : float, default 0.0
        A relative error of the singular values at which an iterative solver may stop early.
    random_state : int, NumPy generator or None, default None
        The seed of the iterative solvers. None is a fixed seed.
    device : str or None, default None
        The device that computes, such as "cuda" or "cuda:1", through PyTorch or CuPy. The
        data move there a block at a time, and the results return to their own library and
        device. None computes where the data are. It is not saved in a model file.
    copy, iterated_power, n_oversamples, power_iteration_normalizer
        They are validated as in scikit-learn, and have no effect.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([[1.0, 2.0], [3.0, 6.0], [5.0, 10.0]])
    >>> PCA(1).fit_transform(x).round(3).ravel() + 0
    array([-4.472,  0.   ,  4.472])
    """

    _output_prefix = "pca"
    _accepts_variance_ratio = True

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        center: bool = True,
        standardize: bool = False,
        whiten: bool | str = False,
        whiten_eps: float = 0.0,
        batched: bool = False,
        missing: str = "error",
        svd_solver: str = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        device: Any = None,
        copy: bool = True,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.standardize = standardize
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.batched = batched
        self.missing = missing
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.copy = copy
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer

    # Fitting

    @_IncrementalFitMethod
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows, and return this estimator.

        The result is that of one `fit` of all batches, and is computed on first use. Several
        threads may call this method at once.

        Parameters
        ----------
        X : array or data frame of shape (n, d)
            The batch. It may have any number of rows.
        y : ignored
            It exists for scikit-learn's pipelines.
        sample_weight : array of shape (n,), optional
            How many times each row counts. The weights are nonnegative.

        Raises
        ------
        ValueError
            If the batch is invalid, or the estimator comes from `fit` of an array.
        """
        with get_lock(self):
            self.fit_state_ = self._add_batch(self._state, X, sample_weight)
        return self

    def truncate_components(self, n_components: int | float) -> Self:
        """Return a new estimator with only the leading components, without reading any data.

        It equals a fit with fewer components, except that missing values are not imputed again. It
        cannot continue a stream.

        Parameters
        ----------
        n_components : int or float
            A count, or a fraction of the variance to exceed.

        Raises
        ------
        ValueError
            If that requires more components than this fit has.
        """
        state = self.fit_state_
        count = select_truncated_count(state.get_model(), validate_n_components(n_components))
        n_components = n_components if self._accepts_variance_ratio else count
        truncated = type(self).__new__(type(self))  # a subclass keeps its own attributes
        vars(truncated).update(vars(self), n_components=n_components)
        truncated.fit_state_ = replace(
            state,
            model=state.get_model().truncate_components(count),
            accumulator=None,
            parameters={**state.parameters, "n_components": n_components},
        )
        return truncated

    # Applying the fit to rows. Finite input that overflows the result's dtype raises ValueError.

    def compute_residuals(self, X: Any) -> Any:
        """Return the rows minus their reconstruction from the components and the mean.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n, d)
            In the units of the data.

        Raises
        ------
        ValueError
            If the columns differ from those of the fit, or a result overflows its dtype.
        """
        mapper = self._create_mapper()
        return mapper.format_rows(mapper.map_rows(diagnostics.compute_residuals, X), X)

    def remove_components(self, X: Any, indices: Any) -> Any:
        """Return `X` without its variation along some components. The mean and the rest remain.

        Parameters
        ----------
        X : array of shape (..., n, d)
            The rows, in any container that `transform` accepts.
        indices : int, sequence or array of int, or slice
            The components to remove, counted from 0. Negative indices count from the end.

        Returns
        -------
        array of shape (..., n, d)
            Rows whose scores are 0 for `indices`, and unchanged for all other components. They
            have the library, the device and the units of `X`. Floating input keeps its dtype.

        Raises
        ------
        ValueError
            If an index is not an integer in range, or `X` has other columns than the fit.

        Examples
        --------
        >>> import numpy as np
        >>> x = np.array([[8.0, 1.0], [12.0, 1.0], [10.0, 2.0], [10.0, 0.0]])
        >>> PCA(2).fit(x).remove_components(x, [0]).round(6)
        array([[10.,  1.], [10.,  1.], [10.,  2.], [10.,  0.]])
        """
        mapper = self._create_mapper()
        indices = validate_component_indices(indices, mapper.state.get_model().component_count)
        remove = functools.partial(diagnostics.compute_residuals, indices=indices)
        return mapper.format_rows(mapper.map_rows(remove, X), X)

    def impute_missing(self, X: Any) -> Any:
        """Return a copy of the rows with only their missing entries replaced.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Dense rows in which NaN, masked cells or nulls mark the missing entries.

        Returns
        -------
        array of shape (..., n, d)
            The completed rows.

        Raises
        ------
        ValueError
            If the fit did not have `missing="impute"`, or `X` is sparse.
        """
        mapper = self._create_mapper()
        if not mapper.state.is_imputing:
            raise ValueError("impute_missing requires a fit with missing='impute'. Refit with it.")
        return mapper.format_rows(mapper.map_rows(copy_rows, X), X)

    def hotelling_t2(self, X: Any) -> Array:
        """Return each row's squared Mahalanobis distance from the mean, within the components.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n)
            It is large for a row that lies far out along the components.

        Raises
        ------
        ValueError
            If the columns differ from those of the fit, or a result overflows its dtype.
        """
        return self._create_mapper().map_rows(diagnostics.compute_hotelling_t2, X)

    def reconstruction_error(self, X: Any) -> Array:
        """Return each row's squared distance from the subspace of the components.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n)
            In standardized units if `standardize=True`.

        Raises
        ------
        ValueError
            If the columns differ from those of the fit, or a result overflows its dtype.
        """
        return self._create_mapper().map_rows(diagnostics.compute_reconstruction_error, X)

    def compute_cos2(self, X: Any) -> Any:
        """Return the fraction of each centered row's squared length that lies on each component.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n, k)
            It is 0 for a row at the mean.

        Raises
        ------
        ValueError
            If the columns differ from those of the fit, or a result overflows its dtype.
        """
        mapper = self._create_mapper()
        values = mapper.map_rows(interpretation.compute_cos2, X)
        return mapper.format_output(values, lambda: format_component_names(values.shape[-1]), X)

    # Probabilistic PCA

    def score_samples(self, X: Any) -> Array:
        """Return the log-likelihood of each row under probabilistic PCA.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n)
            The natural logarithm of the Gaussian density.

        Raises
        ------
        ValueError
            If the model's covariance is singular.
        """
        return self._create_mapper().map_rows(diagnostics.compute_log_likelihood, X)

    def score(self, X: Any, y: Any = None) -> Any:
        """Return the mean of `score_samples(X)`.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.
        y : ignored
            It exists for scikit-learn's pipelines.

        Returns
        -------
        float
            For a batched fit, or for input with a derivative, it is an array.
        """
        is_batched = bool(self._model.batch_shape)
        return diagnostics.compute_mean_score(self.score_samples(X), is_batched=is_batched)

    def get_covariance(self) -> Array:
        """Return the covariance of probabilistic PCA.

        Returns
        -------
        array of shape (d, d)
            In the units of the data.

        Raises
        ------
        MemoryError
            If the matrix exceeds the memory of the device.
        """
        return diagnostics.compute_covariance(self._model)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`.

        Returns
        -------
        array of shape (d, d)
            In the reciprocal units of the covariance.

        Raises
        ------
        ValueError
            If the covariance is singular.
        """
        return diagnostics.compute_precision(self._model)

    # Interpreting the fit

    def summary(self) -> Summary:
        """Return a table of each component's variance.

        Returns
        -------
        Summary
            It prints as a table. Its attributes `standard_deviation`, `share` and
            `cumulative_share` are float64 NumPy arrays of shape (k,).

        Raises
        ------
        ValueError
            If the fit is batched.
        """
        return create_summary(self._model)

    def create_feature_table(self, kind: str = "loadings") -> Any:
        """Return a data frame with a row for each feature and a column for each component.

        Parameters
        ----------
        kind : "loadings", "correlations" or "contributions", default "loadings"
            The attribute to tabulate.

        Returns
        -------
        data frame of shape (d, k)
            In the library of `set_output`, and by default in pandas.
        """
        mapper = self._create_unbatched_mapper("create_feature_table")
        if not (isinstance(kind, str) and kind in _TABLE_KINDS):
            raise ValueError(f"kind must be one of {', '.join(_TABLE_KINDS)}; got {kind!r}.")
        values = getattr(self, f"{kind}_")
        return create_feature_table(values, mapper.state.input_names, mapper.output_format)

    def rotate_components(
        self, method: str = "varimax", *, normalize: bool = True
    ) -> RotatedComponents:
        """Return a rotation of the loadings that is easier to interpret. The PCA does not change.

        Parameters
        ----------
        method : "varimax" or "promax", default "varimax"
            Varimax keeps the scores uncorrelated, and promax lets them correlate.
        normalize : bool, default True
            Give each feature the same weight in the varimax criterion (Kaiser's normalization).

        Returns
        -------
        RotatedComponents
            The rotated loadings, and the map to rotated scores.

        Raises
        ------
        ValueError
            If the fit is batched or has a component of zero variance, or if promax gives nearly
            dependent components.
        """
        mapper = self._create_unbatched_mapper("rotate_components")
        return RotatedComponents(mapper, method, normalize=normalize)

    def correlate_features(self, X: Any, other: Any, *, sample_weight: Any = None) -> Any:
        """Return the correlations of supplementary columns with the scores of `X`.

        Parameters
        ----------
        X : array or data frame of shape (n, d)
            Rows with the columns of the fit.
        other : array or data frame of shape (n, m) or (n,)
            Further columns of the same rows, in the same order. After `missing="impute"`, each is
            correlated over its observed rows.
        sample_weight : array of shape (n,), optional
            How many times each row counts. It is required after a weighted fit.

        Returns
        -------
        array of shape (m, k)
            It is 0 where a column or a score is constant.

        Raises
        ------
        ValueError
            If the rows of `X` and `other` differ, or the fit is batched.
        """
        mapper = self._create_unbatched_mapper("correlate_features")
        _validate_weights_given(mapper.state, sample_weight, "correlate_features")
        columns, names = create_supplementary_source(other, allows_missing=mapper.state.is_imputing)
        scores = mapper.map_rows(functools.partial(apply_transform, whitening=NO_WHITENING), X)
        scores = scores.compute() if is_dask_array(scores) else scores
        validate_shape(scores.shape, "The X of correlate_features")
        validate_same_rows(X, other, scores.shape[0], columns.shape[0])
        model = mapper.state.get_model()
        values = interpretation.correlate_with_scores(model, scores, columns, sample_weight)
        if mapper.output_format == "default":
            return values
        names = names or tuple(f"x{i}" for i in range(columns.shape[1]))
        return create_feature_table(values, names, mapper.output_format)

    def compute_principal_angles(self, other: "PCA") -> Array:
        """Return the principal angles between the spans of two fits' `components_`, in radians.

        An angle is 0 for a direction that both subspaces contain, and π/2 for one that is
        orthogonal to the other subspace. Small angles are as accurate as the components.

        Parameters
        ----------
        other : PCA
            A fit of the same d features, in any library, with any number of components. Batched
            fits are compared matrix by matrix, or each matrix with one unbatched fit.

        Returns
        -------
        array of shape (..., min(k, other.n_components_))
            The angles in ascending order, with the library, device and dtype of this fit.

        Raises
        ------
        TypeError
            If `other` is not a `PCA`.
        ValueError
            If the fits have different features or different batch shapes.

        Examples
        --------
        >>> import numpy as np
        >>> horizontal, diagonal = PCA(1).fit([[0, 0], [1, 0]]), PCA(1).fit([[0, 0], [1, 1]])
        >>> np.degrees(horizontal.compute_principal_angles(diagonal)).round(6)
        array([45.])
        """
        if not isinstance(other, PCA):
            raise TypeError(
                f"other is of type {type(other).__module__}.{type(other).__name__}. Pass a fitted "
                "pca_xp.PCA; for a layer, pass its to_estimator()."
            )
        state, other_state = self.fit_state_, other.fit_state_
        validate_feature_names(state.feature_names, other_state.feature_names)
        first, second = state.get_model(), other_state.get_model()
        batch_shapes = {first.batch_shape, second.batch_shape} - {()}
        if first.feature_count != second.feature_count or len(batch_shapes) > 1:
            raise ValueError(
                f"The components_ have the shapes {tuple(first.components.shape)} and "
                f"{tuple(second.components.shape)}. Compare fits that have the same features and, "
                "if both are batched, the same leading axes."
            )
        return interpretation.compute_principal_angles(first, second)

    def compute_outlier_limits(
        self, X: Any, alpha: float = 0.05, *, sample_weight: Any = None
    ) -> OutlierLimits:
        """Return the `hotelling_t2` and `reconstruction_error` that a fraction of rows exceeds.

        Parameters
        ----------
        X : array or data frame of shape (n, d)
            The training data, parts of which are fitted again to find the limits for new rows.
            Typical held-out rows serve too.
        alpha : float, default 0.05
            The fraction of Gaussian rows that exceeds each limit.
        sample_weight : array of shape (n,), optional
            How many times each row counts. It is required after a weighted fit.

        Returns
        -------
        OutlierLimits
            One pair of limits for new rows, and one for the training rows.

        Raises
        ------
        ValueError
            If the fit is batched, or has fewer than 3 rows.
        """
        mapper = self._create_unbatched_mapper("compute_outlier_limits")
        if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < 1):
            raise ValueError(f"alpha must be a number in (0, 1), such as 0.05; got {alpha!r}.")
        state, (values, names) = mapper.state, mapper.extract_values(X)
        source, model = create_source(values), state.get_model()
        validate_shape(source.known_shape, "The X of compute_outlier_limits")
        state.validate_columns(source, names)
        _validate_weights_given(state, sample_weight, "compute_outlier_limits")
        options = create_options({**self._get_parameters(), **state.parameters})
        with source.backend.enforce_full_precision():
            completed = fill_missing(model, source) if state.is_imputing else source
            if is_imputed := completed is not source:
                sample_weight = exclude_empty_rows(source, sample_weight)
            return compute_outlier_limits(
                model, completed, sample_weight, options, float(alpha), is_imputed=is_imputed
            )

    # Fitted attributes

    @property
    def components_(self) -> Array:
        """The principal axes, as orthonormal rows: (k, d).

        The largest loading of each is positive. If several tie, the first of them is.
        """
        return self._compute_array(lambda model: model.backend.expose_array(model.components))

    @property
    def singular_values_(self) -> Array:
        """The singular values of the centered and scaled data, in descending order: (k,)."""
        return self._compute_array(lambda model: _copy_row(model, model.singular_values))

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, with the divisor n − 1: (k,).

        It is float64 if float32 cannot represent it. Reading it raises ValueError if float64 cannot
        either.
        """
        return self._compute_array(
            lambda model: promote_variance_dtype(model).standard_deviations[..., 0, :] ** 2
        )

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's fraction of the total variance: (k,)."""
        return self._compute_array(lambda model: model.variance_ratios[..., 0, :])

    @property
    def noise_variance_(self) -> Array:
        """The discarded variance, divided by d − k: ()."""
        variance = self._compute_array(
            lambda model: (promote_variance_dtype(model).noise_deviation ** 2)[..., 0, 0]
        )
        return variance[()] if variance.ndim == 0 else variance  # a NumPy scalar is a float

    @property
    def loadings_(self) -> Array:
        """The components as columns, each times its standard deviation: (d, k).

        For a centered and standardized fit, these are the correlations of the columns with the
        scores.
        """
        return self._compute_array(lambda model: unwhiten_scores(model, model.components.mT))

    @property
    def scale_(self) -> Array | None:
        """What each column is divided by: (d,). None unless `standardize=True`."""
        return self._compute_array(lambda model: _copy_row(model, model.scale))

    @property
    def svd_solver_(self) -> str:
        """The solver that computed the result."""
        return self._model.solver_name

    @property
    def contributions_(self) -> Array:
        """Each feature's fraction of each component; a column sums to 1: (d, k)."""
        return self._compute_array(lambda model: model.components.mT**2)

    @property
    def correlations_(self) -> Array:
        """The correlation of each feature with each score; 0 if either is constant: (d, k).

        Raises ValueError if the model comes from an older file, or is too imprecise for a feature.
        """
        return self._compute_array(compute_correlations)

    @property
    def parallel_variances_(self) -> Array:
        """The thresholds of `n_components="parallel"`, for kept and discarded components."""
        variances = self._model.column_statistics.parallel_variances
        if variances is None:
            raise InvalidStateError(
                "parallel_variances_ exists only after a fit with n_components='parallel'."
            )
        return self._compute_array(
            lambda model: model.backend.from_host(np.array(variances), model.dtype)
        )

    # Storing the fit, and scikit-learn's protocol

    def save(self, path: PathLike, *, resumable: bool = False) -> None:
        """Write the fit and its parameters to one safetensors file, which `pca_xp.load` reads.

        Parameters
        ----------
        path : str or path
            The file. It is replaced only once the new content is complete.
        resumable : bool, default False
            Write the d × d statistics of a stream instead of its result, so that `partial_fit`
            continues after `load`.

        Raises
        ------
        OSError
            If the file cannot be written.
        ValueError
            If `resumable=True` follows `fit` of an array.
        """
        state = self.fit_state_
        if resumable and state.accumulator is None:
            raise ValueError(
                "resumable=True requires a stream, but this model keeps only its components. "
                "Fit it with partial_fit, or pass resumable=False."
            )
        model = None if resumable else state.get_model()
        write_model_file(path, replace(state, model=model, parameters=get_fit_parameters(self)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) == "impute"
        return tags

    # The steps of a fit

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> FitState:
        options = create_options(parameters := vars(self))
        source = create_training_source(values, is_batched=options.batched)
        return FitState(
            feature_count=source.known_shape[-1],
            feature_names=names,
            model=fit_on_device(source, sample_weight, options, parameters["device"]),
            parameters=_select_fit_parameters(parameters),
            is_weighted=sample_weight is not None,
        )

    def _fit_moments(self, moments: Moments) -> FitState:
        parameters = self._get_parameters()
        options = create_options(parameters)
        validate_stream_options(options)
        accumulator = StatisticsAccumulator(options, moments.statistics)
        return FitState(
            feature_count=moments.statistics.feature_count,
            feature_names=moments.feature_names,
            model=accumulator.compute_model(),
            accumulator=accumulator,
            parameters=_select_fit_parameters(parameters),
            is_weighted=moments.count != moments.statistics.row_count,
        )

    def _fit_stream(self, batches: Iterable[Any]) -> FitState:
        state = None
        for batch in iterate_matrices(batches):
            state = self._add_batch(state, batch, None)
        assert state is not None
        state.get_model()  # so that too few rows raise now
        return state

    def _add_batch(self, state: FitState | None, x: Any, sample_weight: Any) -> FitState:
        parameters, (values, names) = self._get_parameters(), extract_values_and_names(x)
        options = create_options(parameters)
        validate_stream_options(options)  # first, because the remedy for a shape may not apply
        source = create_training_source(values, is_stream=True)
        state = add_batch(state, source, options, names, sample_weight, parameters["device"])
        state.parameters = _select_fit_parameters(parameters)
        return state

    # The steps of applying a fit

    @property
    def _whitening(self) -> Whitening:
        if self.whiten is False:
            return NO_WHITENING
        return validate_whitening(self.whiten, self._get_parameters()["whiten_eps"])

    def _create_unbatched_mapper(self, method_name: str) -> RowMapper:
        if (mapper := self._create_mapper()).state.get_model().batch_shape:
            raise ValueError(
                f"{method_name} requires one PCA, but this fit is batched. "
                "Fit each matrix separately."
            )
        return mapper

    def _get_score_names(self, state: FitState) -> list[str]:
        if self._whitening.kind == "zca":
            return state.input_names
        return super()._get_score_names(state)


if "jax.tree_util" in sys.modules:  # so that an estimator is a pytree also before its fit
    register_pytree_class(PCA)


def create_estimator(state: FitState) -> PCA:
    """Return an estimator with this fit. `state.parameters` may have any argument of `PCA`."""
    state.validate_pca()
    pca = PCA().set_params(**state.parameters)
    pca.fit_state_ = replace(state, parameters=_select_fit_parameters(vars(pca)))
    return pca


def get_fit_parameters(pca: PCA) -> dict[str, Any]:
    """Return the arguments of `PCA` that describe the fit of `pca`, and its current whitening.

    `device` is omitted, because it describes the machine.
    """
    defaults, current = PCA().get_params(), vars(pca)
    parameters = {name: current.get(name, defaults[name]) for name in defaults if name != "device"}
    return parameters | dict(pca.fit_state_.parameters)


def _select_fit_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_FIT_PARAMETER_NAMES, _get_fit_values(parameters), strict=True))


def _validate_weights_given(state: FitState, sample_weight: Any, method_name: str) -> None:
    if sample_weight is None and state.is_weighted:
        raise ValueError(
            f"This PCA was fitted with sample_weight, so {method_name} requires it too. Pass the "
            "weights of the rows of X, or ones for rows that count equally."
        )


def _copy_row(model: Model, row: Array | None) -> Array | None:
    return None if row is None else model.backend.copy(row[..., 0, :])

"""The `PCA` estimator."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.atomic_write import PathLike
from pca_xp._core.entry import entry_point, wrap_public_members
from pca_xp._core.locks import get_lock
from pca_xp._core.options import validate_n_components
from pca_xp._estimator import pytree
from pca_xp._estimator.analysis import AnalysisMethods
from pca_xp._estimator.arguments import (
    center_padding,
    create_options,
    create_training_source,
    select_backend,
)
from pca_xp._estimator.attributes import FittedAttributes
from pca_xp._estimator.batches import is_batch_iterable, iterate_matrices
from pca_xp._estimator.dataframes import FeatureNames
from pca_xp._estimator.fit_state import FitState, add_batch
from pca_xp._estimator.frame_values import extract_values_and_names
from pca_xp._estimator.model_file import ModelFile, read_model_file, write_model_file
from pca_xp._estimator.moments import Moments, unwrap_moments
from pca_xp._estimator.row_methods import RowMethods
from pca_xp._fit.accumulator import StatisticsAccumulator
from pca_xp._fit.component_count import select_truncated_count
from pca_xp._fit.planner import validate_stream_options
from pca_xp._fit.variants import fit_on_backend

# `whiten` and `whiten_eps` apply when a model is used, and these when it is fitted.
_FIT_PARAMETER_NAMES = (
    *("n_components", "center", "standardize", "batched", "missing"),
    *("svd_solver", "tol", "random_state"),
)
_get_fit_values = operator.itemgetter(*_FIT_PARAMETER_NAMES)


class _IncrementalFitMethod:
    """A method that is absent after `fit`, which keeps too little of its data to add to them."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = entry_point(method)

    def __get__(self, pca: "PCA | None", owner: type | None = None) -> Callable[..., "PCA"]:
        if pca is not None and (state := get_fit_state(pca)):
            state.validate_resumable()
        return self._method.__get__(pca, owner)


@wrap_public_members
class PCA(FittedAttributes, RowMethods, AnalysisMethods):
    """Principal component analysis, exact, in the library and on the device of the data.

    float64 and 32- or 64-bit integers are fitted in float64, and other real dtypes in float32.
    A method raises ValueError for invalid parameters or data, and then changes nothing. Before a
    fit, it raises an error that is both a ValueError and an AttributeError.

    Parameters
    ----------
    n_components : int, float, "mle", "parallel" or None, default None
        A count; a variance ratio in (0, 1) to exceed; Minka's estimate; Horn's; or min(n, d).
    center : bool, default True
        False gives the truncated SVD of the uncentered data.
    standardize : bool, default False
        Divide each column by its sample standard deviation. A constant column stays at zero.
    whiten : bool or "zca", default False
        True gives scores of unit variance; "zca" rotates those back into feature space.
    whiten_eps : float, default 0.0
        Added to each variance before whitening.
    batched : bool, default False
        Fit an independent PCA for each leading index of `(..., n, d)`.
    missing : "error" or "impute", default "error"
        "impute" estimates NaN, masked cells and nulls by regularized iterative PCA.
    svd_solver : str, default "auto"
        The solver to try first: "covariance_eigh", "gram_eigh", "subspace_iteration",
        "randomized" (block Lanczos) or "full". Each keeps the accuracy guarantee. "arpack" is
        "auto" with a preference for a direct solver on small data.
    tol : float, default 0.0
        A relative error of the singular values at which an iterative solver may stop early.
    random_state : int, NumPy generator or None, default None
        Seeds the iterative solvers. None is a fixed seed.
    device : str or None, default None
        The device that computes, such as "cuda" or "cuda:1", through PyTorch or CuPy. Data move
        there a block at a time, and results return to their library and device. None computes where
        the data are. It is not saved in a model file.
    copy, iterated_power, n_oversamples, power_iteration_normalizer
        Validated as in scikit-learn. They have no effect.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([[1.0, 2.0], [3.0, 6.0], [5.0, 10.0]])
    >>> PCA(1).fit_transform(x).round(3).ravel() + 0
    array([-4.472,  0.   ,  4.472])
    """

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

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit `X` of shape (n, d), its `Moments`, or an iterable of such batches in one pass.

        `sample_weight` counts repetitions: (n,), or with `batched=True` also (..., n). Raises
        MemoryError if the solver cannot fit on the device, and `numpy.linalg.LinAlgError` if every
        solver fails.
        """
        if self._is_stream(X):
            return self._fit_batches(X, sample_weight)
        if not isinstance(X, Moments):
            return self._fit_values(*self._extract_training_values(X), sample_weight)
        if sample_weight is not None:
            raise ValueError("Moments cannot be reweighted. Pass sample_weight to moments().")
        parameters, (statistics, names) = self._get_parameters(), unwrap_moments(X)
        options = create_options(parameters)
        validate_stream_options(options)
        accumulator = StatisticsAccumulator(options, statistics)
        model, parameters = accumulator.compute_model(), _select_fit_parameters(parameters)
        return self._set_state(FitState(model.feature_count, names, model, accumulator, parameters))

    @_IncrementalFitMethod
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of shape (n, d). The result is that of one `fit`, computed on first use.

        Several threads may call it at once.
        """
        with get_lock(self):
            return self._set_state(self._add_batch(self._state, X, sample_weight))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Call `fit`, then return `transform(X)`."""
        if isinstance(X, Moments):
            raise ValueError("Moments contain no rows. Call fit, then transform the data.")
        if self._is_stream(X):
            raise ValueError(
                "fit_transform would have to read the batches twice. Call fit, and then transform "
                "each batch."
            )
        values, names = self._extract_training_values(X)
        fitted = self._copy_parameters()._fit_values(values, names, sample_weight)  # noqa: SLF001
        if sample_weight is not None and fitted._model.batch_shape:  # noqa: SLF001
            values = center_padding(fitted._model, values, sample_weight)  # noqa: SLF001
        scores = fitted._transform_values(X, values, names)  # noqa: SLF001 - it may raise
        self._set_state(fitted._get_state())  # noqa: SLF001
        return scores

    def truncate_components(self, n_components: int | float) -> Self:
        """Return a new estimator, with the leading components for this count or variance ratio.

        It reads no data, so it keeps any imputation and cannot continue a stream. Raises ValueError
        if the result would need more components than this fit has.
        """
        state = self._get_state()
        model = state.get_model()
        count = select_truncated_count(model, validate_n_components(n_components))
        if not self._accepts_variance_ratio:
            n_components = count
        truncated = self._copy_parameters().set_params(n_components=n_components)
        parameters = {**state.parameters, "n_components": n_components}
        model = model.truncate_components(count)
        state = FitState(
            state.feature_count,
            state.feature_names,
            model,
            None,
            parameters,
            is_weighted=state.is_weighted,
        )
        return truncated._set_state(state)  # noqa: SLF001

    def save(self, path: PathLike, *, resumable: bool = False) -> None:
        """Write the fit and its parameters to one safetensors file, atomically. Raises OSError.

        With `resumable=True` the file holds the statistics of a stream instead of its result, so
        that `partial_fit` continues after `load`. That raises ValueError after `fit` of an array.
        """
        state, parameters = self._get_state(), get_fit_parameters(self)
        if resumable and state.accumulator is None:
            raise ValueError(
                "resumable=True requires a stream, but this model keeps only its components. "
                "Fit it with partial_fit, or pass resumable=False."
            )
        model, accumulator = (None, state.accumulator) if resumable else (state.get_model(), None)
        write_model_file(
            path, ModelFile(model, parameters, state.feature_names, accumulator, state.is_weighted)
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) == "impute"
        return tags

    def _copy_parameters(self) -> Self:
        """Return an estimator that shares every attribute with this one, until it is fitted."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def _extract_training_values(self, x: Any) -> tuple[Any, FeatureNames]:
        missing = self._get_parameters()["missing"]
        return extract_values_and_names(
            x, allows_missing=isinstance(missing, str) and missing == "impute"
        )

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> Self:
        parameters = self._get_parameters()
        options = create_options(parameters)
        source = create_training_source(values, is_batched=options.batched)
        backend = select_backend(parameters["device"], source)
        model = fit_on_backend(source, sample_weight, options, backend)
        parameters = _select_fit_parameters(parameters)
        return self._set_state(
            FitState(
                source.known_shape[-1],
                names,
                model,
                None,
                parameters,
                is_weighted=sample_weight is not None,
            )
        )

    def _is_stream(self, x: Any) -> bool:
        """With `batched=True`, a list of matrices is one array of three axes."""
        if not is_batch_iterable(x):
            return False
        return not (isinstance(x, list | tuple) and create_options(self._get_parameters()).batched)

    def _fit_batches(self, batches: Iterable[Any], sample_weight: Any) -> Self:
        if sample_weight is not None:
            raise ValueError(
                "sample_weight describes one array, but X is an iterable of batches. Call "
                "partial_fit for each batch, with its weights."
            )
        state = None
        for batch in iterate_matrices(batches):
            state = self._add_batch(state, batch, None)
        assert state is not None
        state.get_model()  # so that too few rows raise now
        return self._set_state(state)

    def _add_batch(self, state: FitState | None, x: Any, sample_weight: Any) -> FitState:
        parameters, (values, names) = self._get_parameters(), extract_values_and_names(x)
        options = create_options(parameters)
        validate_stream_options(
            options
        )  # before the shape of the batch, whose remedy may not apply
        source = create_training_source(values, is_stream=True)
        backend = select_backend(parameters["device"], source)
        state = add_batch(state, source, options, names, sample_weight, backend)
        state.parameters = _select_fit_parameters(parameters)
        return state


pytree.register_class(PCA)


def _select_fit_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_FIT_PARAMETER_NAMES, _get_fit_values(parameters), strict=True))


def get_fit_parameters(pca: PCA) -> dict[str, Any]:
    """Return the arguments of `PCA` that describe the fit of `pca`, and its current whitening.

    `device` is omitted, because it describes the machine.
    """
    current = pca._get_parameters()  # noqa: SLF001
    parameters = {name: current[name] for name in PCA().get_params() if name != "device"}
    return parameters | dict(pca._get_state().parameters)  # noqa: SLF001


def get_fit_state(pca: PCA) -> FitState | None:
    """Return the state of `pca`, for the other modules of this package."""
    return pca._state  # noqa: SLF001


def set_fit_state(pca: PCA, state: FitState) -> PCA:
    return pca._set_state(state)  # noqa: SLF001


def create_estimator(contents: ModelFile) -> PCA:
    pca = PCA().set_params(**contents.parameters)
    model, _, feature_names, accumulator, is_weighted = contents
    feature_count = model.feature_count if model else accumulator.get_statistics().feature_count  # type: ignore[union-attr]
    parameters = _select_fit_parameters(vars(pca))
    return set_fit_state(
        pca,
        FitState(
            feature_count, feature_names, model, accumulator, parameters, is_weighted=is_weighted
        ),
    )


@entry_point
def load(path: PathLike, like: Array | None = None) -> PCA:
    """Read a model that `PCA.save` wrote, into NumPy or the library and device of `like`.

    Raises OSError if the file cannot be read, and ValueError if it is damaged or too new.
    """
    return create_estimator(
        read_model_file(path, NUMPY_BACKEND if like is None else get_backend(like))
    )

"""What PCA, factor analysis and ICA share: the inputs of a fit, and the maps of its model."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.options import Whitening
from pca_xp._core.report import FitReport
from pca_xp._data.dispatch import create_source
from pca_xp._data.frames import (
    FeatureNames,
    are_string_names,
    extract_values_and_names,
    validate_feature_names,
)
from pca_xp._data.statistics import convert_to_sample_count
from pca_xp._estimator.arguments import (
    center_padding,
    is_batch_iterable,
)
from pca_xp._estimator.base import Estimator
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.rows import RowMapper, is_mapped_row, validate_output
from pca_xp._fit.state import FitState
from pca_xp._model.model import Model
from pca_xp._model.transforms import apply_transform, transform_small_input
from pca_xp._storage.files import PathLike, write_model_file


@wrap_public_members
class LinearReduction(Estimator):
    """An estimator whose fit is a `Model`. A subclass defines how each kind of input is fitted."""

    _output_prefix: str
    # For `_create_state`: the public class, also in a subclass of it, and its stored parameters.
    _estimator_name: str
    _fit_parameter_names: tuple[str, ...]

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model, and replace any earlier fit.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n, d), `Moments`, or iterable of batches
            Of any real dtype. Batches are read once. `FastICA` reads them twice, and does not take
            `Moments`.
        y : None
            Ignored.
        sample_weight : array of shape (n,) or None, default None
            How often each row counts. With `batched=True`, the shape may also be (..., n).
            `Moments` and iterables of batches take no weights here.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If the parameters or the data are invalid.
        TypeError
            If `X` is not a supported container, such as a path.
        MemoryError
            If the solver requires more memory than the device has.
        numpy.linalg.LinAlgError
            If no solver converges.
        """
        if isinstance(X, Moments):
            if sample_weight is not None:
                raise ValueError("Moments cannot be reweighted. Pass sample_weight to moments().")
            self.fit_state_ = self._fit_moments(X)
        elif is_batch_iterable(X, is_batched=vars(self).get("batched")):
            if sample_weight is not None:
                raise ValueError(
                    "sample_weight describes one array, but X is an iterable of batches. Pass one "
                    "array, or call moments or PCA.partial_fit for each batch, with its weights."
                )
            self.fit_state_ = self._fit_stream(X)
        else:
            self.fit_state_ = self._fit_values(*self._extract_training_values(X), sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Call `fit`, then return `transform(X)`.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n, d)
            The rows. `Moments` and iterables of batches raise ValueError.
        y : None
            Ignored.
        sample_weight : array of shape (n,) or None, default None
            As for `fit`.

        Returns
        -------
        array of shape (n, k)
            As for `transform`.
        """
        if isinstance(X, Moments):
            raise ValueError("Moments contain no rows. Call fit, then transform the data.")
        if is_batch_iterable(X, is_batched=vars(self).get("batched")):
            raise ValueError(
                "fit_transform would have to read the batches twice. Call fit, and then transform "
                "each batch."
            )
        values, names = self._extract_training_values(X)
        state = self._fit_values(values, names, sample_weight)
        if sample_weight is not None and (model := state.get_model()).batch_shape:
            values = center_padding(model, values, sample_weight)
        scores = self._transform_values(self._create_mapper(state), values, names, X)
        self.fit_state_ = state  # only now, because the transform may raise
        return scores

    def transform(self, X: Any, *, out: Any = None) -> Any:
        """Return the scores of each row: its principal components, factors or sources.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (..., n, d)
            Rows with the columns of the fit.
        out : floating array, memory map or None, default None
            Receives the scores a block at a time, and is returned. If a row raises, earlier rows
            may have been written.

        Returns
        -------
        array of shape (..., n, k), or (..., n, d) with `whiten="zca"`
            In the library and on the device of `X`. Floating input keeps its dtype.

        Raises
        ------
        ValueError
            If the columns differ from those of the fit, or a score overflows its dtype.
        """
        mapper = self._create_mapper()
        values, names = mapper.extract_values(X)
        if out is None:
            return self._transform_values(mapper, values, names, X)
        validate_output(out, values, len(self._get_score_names(mapper.state)))
        transform = functools.partial(apply_transform, whitening=self._whitening)
        return mapper.map_values(transform, values, names, out)

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that have these scores, in the units of the data.

        Parameters
        ----------
        X : array or data frame of shape (..., n, k)
            Scores, as `transform` returns them.

        Returns
        -------
        array of shape (..., n, d)
            In the library and on the device of `X`. Floating input keeps its dtype.

        Raises
        ------
        ValueError
            If `X` has another number of columns than the scores, or a result overflows its dtype.
        """
        if is_mapped_row(X):
            return self.inverse_transform(X[None])[0]
        mapper, whitening = self._create_mapper(), self._whitening
        model = mapper.state.get_model()
        if (rows := transform_small_input(model, X, whitening, is_inverse=True)) is not None:
            return mapper.format_rows(rows, X)
        values, names = extract_values_and_names(X)
        source = create_source(values)
        score_count = model.feature_count if whitening.kind == "zca" else model.component_count
        if source.known_shape[-1] != score_count:
            raise ValueError(
                f"X has {source.known_shape[-1]} columns, but the scores of this model have "
                f"{score_count}. Pass what transform returned."
            )
        if names and set(names) == set(score_names := self._get_score_names(mapper.state)):
            validate_feature_names(tuple(score_names), names)
        invert = functools.partial(apply_transform, whitening=whitening, is_inverse=True)
        return mapper.format_rows(mapper.map_source(invert, source), X)

    @property
    def mean_(self) -> Array:
        """What is subtracted from each row: (d,). Zeros with `center=False`."""
        return self._compute_array(lambda model: (model.mean_high + model.mean_low)[..., 0, :])

    @property
    def n_components_(self) -> int:
        """The number of components, factors or sources, k."""
        return self._model.component_count

    @property
    def n_samples_(self) -> Any:
        """The row count or the weight sum; a NumPy array if each matrix has its own weights."""
        return convert_to_sample_count(self._model.weight_sum)

    @property
    def fit_report_(self) -> FitReport:
        """Each solver that the fit tried. A model from `load` has no attempts."""
        return self._model.report

    def save(self, path: PathLike) -> None:
        """Write the fit and its parameters to one safetensors file, which `pca_xp.load` reads.

        Parameters
        ----------
        path : str or path-like
            It is replaced only once the new file is complete.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        write_model_file(path, self.fit_state_)

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return the names of the columns of the scores.

        Parameters
        ----------
        input_features : sequence of d str, optional
            The names of the input columns, which must match those of the fit.

        Returns
        -------
        NumPy array of str
            pca0, pca1 and so on for a PCA. With `whiten="zca"`, the names of the input columns.
        """
        state = self.fit_state_
        if input_features is not None:
            if are_string_names(state.feature_names):
                validate_feature_names(state.feature_names, tuple(input_features))
            if len(names := tuple(input_features)) != state.feature_count:
                raise ValueError(
                    f"input_features should have length equal to the {state.feature_count} "
                    f"features of the fit, but has {len(names)}."
                )
            state = replace(state, feature_names=names, model=state.get_model())
        return np.asarray(self._get_score_names(state), dtype=object)

    # The steps of a fit

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> FitState:
        raise NotImplementedError

    def _fit_moments(self, moments: Moments) -> FitState:
        raise NotImplementedError

    def _fit_stream(self, batches: Iterable[Any]) -> FitState:
        raise NotImplementedError

    def _get_parameters(self) -> Mapping[str, Any]:
        """Return a mapping that has the current value of each parameter."""
        return vars(self)

    def _extract_training_values(self, x: Any) -> tuple[Any, FeatureNames]:
        is_imputing = str(vars(self).get("missing")) == "impute"
        return extract_values_and_names(x, allows_missing=is_imputing)

    def _create_state(
        self, model: Model, names: FeatureNames, results: Mapping[str, HostArray]
    ) -> FitState:
        return FitState(
            feature_count=model.feature_count,
            feature_names=names,
            model=model,
            parameters={name: getattr(self, name) for name in self._fit_parameter_names},
            estimator_name=self._estimator_name,
            results=results,
        )

    # The steps of applying a fit

    @property
    def _whitening(self) -> Whitening:
        return Whitening(kind=True)

    @property
    def _model(self) -> Model:
        return self.fit_state_.get_model()

    def _compute_array(self, function: Callable[[Model], Array]) -> Array:
        model = self._model
        with model.backend.enforce_full_precision():
            return function(model)

    def _create_mapper(self, state: FitState | None = None) -> RowMapper:
        device = self._get_parameters()["device"]
        return RowMapper(
            state=state or self.fit_state_, device=device, requested_format=self._output_format
        )

    def _transform_values(
        self, mapper: RowMapper, values: Any, names: FeatureNames, original: Any
    ) -> Any:
        state, whitening = mapper.state, self._whitening
        scores = None if names else transform_small_input(state.get_model(), values, whitening)
        if scores is None:
            transform = functools.partial(apply_transform, whitening=whitening)
            scores = mapper.map_values(transform, values, names)
        return mapper.format_output(scores, lambda: self._get_score_names(state), original)

    def _get_score_names(self, state: FitState) -> list[str]:
        return [f"{self._output_prefix}{i}" for i in range(state.get_model().component_count)]

"""The state of an estimator, and the helpers that its public methods share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from pca_xp._backends.preprocessing import Array
from pca_xp._core.errors import create_not_fitted_error
from pca_xp._core.options import NO_WHITENING, Whitening, validate_whitening
from pca_xp._data.containers import create_row_source
from pca_xp._data.dispatch import create_source
from pca_xp._data.source import Source
from pca_xp._estimator import dataframes, legacy_states, pytree, serialization
from pca_xp._estimator.arguments import RowFunction, apply_rowwise, is_mapped_row
from pca_xp._estimator.dataframes import FeatureNames
from pca_xp._estimator.fit_state import FitState
from pca_xp._estimator.frame_values import extract_values_and_names
from pca_xp._estimator.sklearn_protocol import Transformer
from pca_xp._model.incomplete import fill_missing
from pca_xp._model.model import Model


class BaseEstimator(Transformer):
    """A method reads `_state` once, because another thread may replace it."""

    _state: FitState | None = None
    n_features_in_: int

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __getstate__(self) -> serialization.State:
        attributes = dict(vars(self))
        return {
            "version": serialization.PICKLE_VERSION,
            "fit": serialization.encode_fit_state(attributes.pop("_state", None)),
            "output": attributes.pop("_output_format", None),
            "attributes": attributes,  # the parameters, and whatever a subclass has added
        }

    def __setstate__(self, state: serialization.State) -> None:
        if "version" not in state:
            state = legacy_states.upgrade_estimator_state(state)
        serialization.validate_pickle_version(state)
        vars(self).update(self._get_defaults() | state["attributes"])  # a parameter may be newer
        self.set_output(transform=state["output"])
        if fit_state := serialization.decode_fit_state(state["fit"]):
            self._set_state(fit_state)

    def _get_parameters(self) -> Mapping[str, Any]:
        """Return a mapping that has the current value of each parameter of `PCA`."""
        return vars(self)

    def _get_state(self) -> FitState:
        if (state := self._state) is None:
            raise create_not_fitted_error()
        return state

    def _set_state(self, state: FitState) -> Self:
        pytree.register_class(type(self))
        # One update, so that an interrupt leaves either the old fit or the new one.
        vars(self).update(_state=state, n_features_in_=state.feature_count)
        return self

    @property
    def _model(self) -> Model:
        return self._get_state().get_model()

    @property
    def _whitening(self) -> Whitening:
        parameters = self._get_parameters()
        if parameters["whiten"] is False:
            return NO_WHITENING
        return validate_whitening(parameters["whiten"], parameters["whiten_eps"])

    def _compute_array(self, function: Callable[[Model], Array]) -> Array:
        model = self._model
        with model.backend.enforce_full_precision():
            return function(model)

    def _extract_values(self, x: Any) -> tuple[Any, FeatureNames]:
        """Return the values and the column names of input to a fitted estimator."""
        allows_missing = self._get_state().parameters.get("missing") == "impute"
        return extract_values_and_names(x, allows_missing=allows_missing)

    def _apply_rowwise(
        self, function: RowFunction, values: Any, names: FeatureNames, out: Any = None
    ) -> Array:
        """Return `function(model, source)`. After `missing="impute"`, NaN is filled first."""
        state = self._get_state()
        if is_mapped_row(values) and out is None:
            return self._apply_rowwise(function, values[None], names)[0]
        model = state.get_model()
        if state.parameters.get("missing") == "impute":
            function = functools.partial(_apply_to_filled_rows, function)
        is_stacked = getattr(values, "ndim", 2) > 2 and not model.batch_shape
        stored_rows = create_row_source(values) if is_stacked else None
        source = stored_rows or create_source(values)
        state.validate_columns(source, names)
        result = apply_rowwise(model, source, function, self._get_parameters()["device"], out)
        if stored_rows and out is None:
            return result.reshape(*values.shape[:-1], *result.shape[1:])
        return result

    def _format_output(self, values: Array, get_names: Callable[[], Any], original: Any) -> Any:
        """Return `values` as `set_output` has requested, with the index of `original`."""
        output_format = self._get_output_format()
        if output_format == "default":
            return values
        return dataframes.create_dataframe(values, get_names(), output_format, original)

    def _get_input_names(self) -> list[str]:
        state = self._get_state()
        return list(state.feature_names or (f"x{i}" for i in range(state.feature_count)))


def _apply_to_filled_rows(function: RowFunction, model: Model, source: Source) -> Array:
    return function(model, fill_missing(model, source))

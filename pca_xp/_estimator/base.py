"""The protocols of pickle, scikit-learn and JAX. Importing either library would take a second."""

import copy
import functools
import inspect
import sys
from contextlib import suppress
from typing import Any, Self

import numpy as np

from pca_xp._core.dtype_limits import LIMITS, HostArray, split_mean
from pca_xp._core.errors import create_not_fitted_error
from pca_xp._core.report import FitReport
from pca_xp._data.frames import OUTPUT_FORMATS, are_string_names
from pca_xp._fit.state import FitState
from pca_xp._model.model import ARRAY_NAMES, MIXING_NAMES, ColumnStatistics, Model
from pca_xp._storage.legacy import upgrade_estimator_state
from pca_xp._storage.records import (
    MODEL_SCALAR_KEYS,
    PICKLE_VERSION,
    State,
    decode_fit_state,
    encode_fit_state,
    read_pickled_state,
)


class Estimator:
    """Parameters are the arguments of `__init__`, stored unchanged under their own names."""

    _state: FitState | None = None
    _output_format: str | None = None
    # For each method, how a router passes `sample_weight` to it. A pytree requires a hashable form.
    _weight_requests: tuple[tuple[str, bool | str | None], ...] = ()

    @property
    def fit_state_(self) -> FitState:
        """The fit, for this package. Read it once in a method: another thread may replace it."""
        if (state := self._state) is None:
            raise create_not_fitted_error(type(self).__name__)
        return state

    @fit_state_.setter
    def fit_state_(self, state: FitState) -> None:
        if "jax.tree_util" in sys.modules:
            register_pytree_class(type(self))  # type: ignore[arg-type]
        self._state = state

    @property
    def n_features_in_(self) -> int:
        """The number of columns of the fit, d."""
        return self.fit_state_.feature_count

    @property
    def feature_names_in_(self) -> HostArray:
        """The column names: (d,). It exists only after a fit of a table whose names are strings."""
        if self._state is None or not are_string_names(self._state.feature_names):
            raise AttributeError("feature_names_in_ exists only after a fit of a named table.")
        return np.asarray(self._state.feature_names, dtype=object)

    @classmethod
    def _get_defaults(cls) -> dict[str, Any]:
        return {name: p.default for name, p in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters as a dictionary, by name.

        Parameters
        ----------
        deep : ignored
            No parameter is an estimator.
        """
        return {name: getattr(self, name) for name in self._get_defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change parameters, which the next fit validates, and return this estimator.

        Parameters
        ----------
        **params
            New values, by name.

        Raises
        ------
        ValueError
            If a name is not that of a parameter.
        """
        if unknown := params.keys() - self._get_defaults().keys():
            raise ValueError(
                f"Invalid parameter {min(unknown)!r} for {type(self).__name__}. "
                f"Its parameters are {', '.join(self._get_defaults())}."
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Select the container of results, and return this estimator.

        Parameters
        ----------
        transform : "default", "pandas", "polars", "pyarrow" or None
            "default" returns arrays, and the others return data frames. None changes nothing.
        """
        if transform is not None:
            if transform not in OUTPUT_FORMATS:
                raise ValueError(
                    f"transform must be one of {', '.join(OUTPUT_FORMATS)}; got {transform!r}."
                )
            self._output_format = transform
        return self

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Tell scikit-learn's metadata routing whether `fit` gets weights, and return this
        estimator.

        Parameters
        ----------
        sample_weight : bool, str or None
            True passes them, and False does not. A string is the name under which the router
            receives them. With None, weights raise an error.

        Raises
        ------
        RuntimeError
            If metadata routing is not enabled.
        """
        return self._set_weight_request("fit", sample_weight)

    def set_partial_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Tell scikit-learn's metadata routing whether `partial_fit` gets weights.

        Parameters
        ----------
        sample_weight : bool, str or None
            As for `set_fit_request`.
        """
        return self._set_weight_request("partial_fit", sample_weight)

    def get_metadata_routing(self) -> Any:
        """Return the requests. A router raises for `sample_weight` that has none."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=self)
        for method, alias in {
            "fit": None,
            "partial_fit": None,
            **dict(self._weight_requests),
        }.items():
            getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request

    def _set_weight_request(self, method: str, alias: bool | str | None) -> Self:
        if not (alias is None or isinstance(alias, bool) or str(alias).isidentifier()):
            raise ValueError(f"sample_weight must be True, False, None or a name; got {alias!r}.")
        sklearn = sys.modules.get("sklearn")
        if not (sklearn and sklearn.get_config()["enable_metadata_routing"]):
            raise RuntimeError(
                f"set_{method}_request has no effect without metadata routing. First call "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        self._weight_requests = tuple({**dict(self._weight_requests), method: alias}.items())
        return self

    def __repr__(self) -> str:
        defaults = self._get_defaults()
        changed = [
            f"{k}={v!r}" for k, v in self.get_params().items() if repr(v) != repr(defaults[k])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_clone__(self) -> Self:
        clone = type(self)(**copy.deepcopy(self.get_params()))
        names = vars(self).keys() & {"_output_format", "_weight_requests"}
        vars(clone).update({name: vars(self)[name] for name in names})
        return clone

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True),
        )

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __getstate__(self) -> State:
        attributes = dict(vars(self))
        return {
            "version": PICKLE_VERSION,
            "fit": encode_fit_state(attributes.pop("_state", None)),
            "output": attributes.pop("_output_format", None),
            "attributes": attributes,  # the parameters, and whatever a subclass has added
        }

    def __setstate__(self, state: State) -> None:
        state = read_pickled_state(state, upgrade_estimator_state)
        vars(self).update(self._get_defaults() | state["attributes"])  # a parameter may be newer
        vars(self).pop("n_features_in_", None)  # which releases up to 0.2.0 stored
        self.set_output(transform=state["output"])
        if fit_state := decode_fit_state(state["fit"]):
            self.fit_state_ = fit_state


_LEAF_NAMES = *ARRAY_NAMES, *MIXING_NAMES


@functools.cache
def register_pytree_class(estimator_class: type) -> None:
    """Make `estimator_class` a pytree node. JAX must have been imported."""
    with suppress(ValueError):  # another thread, or the author of a subclass, has registered it
        sys.modules["jax.tree_util"].register_pytree_node(
            estimator_class, _flatten_estimator, _unflatten_estimator
        )


def _flatten_estimator(estimator: Any) -> tuple[Any, Any]:
    """Return the arrays, and everything else in a hashable form. A stream gives its result."""
    attributes = dict(vars(estimator))
    state: FitState | None = attributes.pop("_state", None)
    if state is None:
        return (), (type(estimator), tuple(attributes.items()), None)
    model = state.get_model()
    # A pytree's static part must be hashable, so an array becomes its shape and its values.
    scalars = tuple(
        (name, (value.shape, tuple(value.flat)) if isinstance(value, np.ndarray) else value)
        for name in MODEL_SCALAR_KEYS.values()
        for value in [getattr(model, name)]
    )
    fit = state.feature_count, state.feature_names, tuple(state.parameters.items()), scalars
    arrays = {name: getattr(model, name) for name in _LEAF_NAMES}
    high, low = model.mean_high, model.mean_low
    is_rounded = not sys.modules["jax"].config.jax_enable_x64 and isinstance(high, np.ndarray)
    if is_rounded and high.itemsize == 8 and abs(high).max() < LIMITS[32].largest / 2:
        # JAX may round each leaf to float32, which this form of the mean survives.
        arrays["mean_high"], arrays["mean_low"] = split_mean(high, low, 32)
    leaves = list(arrays.values()), tuple(model.column_statistics), dict(state.results)
    return leaves, (type(estimator), tuple(attributes.items()), (state.estimator_name, *fit))


def _unflatten_estimator(static: Any, leaves: Any) -> Any:
    # JAX also passes placeholders as leaves, so nothing may be computed from them here.
    estimator_class, attributes, fit = static
    estimator = object.__new__(estimator_class)
    vars(estimator).update(attributes)
    if fit is not None:
        estimator_name, feature_count, names, parameters, scalars = fit
        fields: dict[str, Any] = {
            name: np.reshape(value[1], value[0]) if isinstance(value, tuple) else value
            for name, value in scalars
        }
        arrays, column_statistics, results = leaves
        model = Model(
            **dict(zip(_LEAF_NAMES, arrays, strict=True)),
            known_host_vectors=None,
            **fields,
            report=FitReport(),
            column_statistics=ColumnStatistics._make(column_statistics),
        )
        vars(estimator)["_state"] = FitState(
            feature_count=feature_count,
            feature_names=names,
            model=model,
            parameters=dict(parameters),
            estimator_name=estimator_name,
            results=results,
        )
    return estimator

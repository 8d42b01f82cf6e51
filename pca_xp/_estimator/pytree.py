"""Fitted estimators as JAX pytrees. JAX is never imported here."""

import sys
import threading
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import LIMITS, split_mean
from pca_xp._core.report import FitReport
from pca_xp._fit.state import FitState
from pca_xp._model.model import ARRAY_NAMES, MIXING_NAMES, ColumnStatistics, Model
from pca_xp._storage.records import MODEL_SCALAR_KEYS

_LEAF_NAMES = *ARRAY_NAMES, *MIXING_NAMES
_registered_classes: set[type] = set()
_lock = threading.Lock()


def register_class(estimator_class: type) -> None:
    """Make `estimator_class` a pytree node, once JAX has been imported."""
    if estimator_class in _registered_classes or "jax.tree_util" not in sys.modules:
        return
    with _lock:
        if estimator_class not in _registered_classes:
            _registered_classes.add(estimator_class)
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

"""The unversioned pickled states of release 0.1.0, converted to version 1."""

from types import SimpleNamespace
from typing import Any

from pca_xp._backends.registry import get_backend
from pca_xp._core.report import FitReport
from pca_xp._estimator import serialization
from pca_xp._estimator.fit_state import FitState
from pca_xp._estimator.serialization import State
from pca_xp._fit.accumulator import Minibatch, StatisticsAccumulator
from pca_xp._model.model import Model


class LegacyRecord(SimpleNamespace):
    """Receives the attributes of an internal object."""


def upgrade_moments_state(state: State) -> State:
    fields = {name.removeprefix("_"): value for name, value in state.items()}
    fields["resolution"] = 0.0
    feature_names = serialization.encode_feature_names(fields["names"])
    return {"version": 1, "statistics": fields, "feature_names": feature_names}


def upgrade_estimator_state(state: State) -> State:
    attributes, fit_state = dict(state), None
    names = "_result", "_stream", "_stream_options", "_names", "_sklearn_output_config"
    model, stream, options, feature_names, output = (attributes.pop(name, None) for name in names)
    if model or stream:
        model, stream = model and _upgrade_model(model), stream and _upgrade_stream(stream, options)
        described = serialization.describe_fit(model, state) if model else {}
        parameters: State = {
            k: described[k] for k in ("n_components", "standardize") if k in described
        }
        fit_state = FitState(state["n_features_in_"], feature_names, model, stream, parameters)
    return {
        "version": 1,
        "fit": serialization.encode_fit_state(fit_state),
        "output": output and output["transform"],
        "attributes": attributes,
    }


def upgrade_layer_state(state: State) -> State:
    attributes = dict(state)
    names = "_settings", "_stream", "_pending", "_fitted", "_folds_mean"
    settings, stream, is_pending, is_fitted, _ = map(attributes.pop, names)
    return {
        "version": 1,
        "parameters": settings.get_params(),
        "stream": stream and stream.__getstate__()["fit"],
        "pending": is_pending,
        "fitted": is_fitted,
        "annotations": {},
        "attributes": {**attributes, "fit_report_": FitReport()},
    }


def _upgrade_model(model: Any) -> Model:
    to_host = get_backend(model.components).to_host
    rows = {key: getattr(model, key, None) for key in serialization.MODEL_VECTOR_KEYS}
    vectors = {key: to_host(row)[..., 0, :] for key, row in rows.items() if row is not None}
    host_vectors = serialization.decode_model_vectors(vectors)
    return Model.create(model.components, host_vectors, model.count, model.floor, model.route)


def _upgrade_stream(stream: Any, options: Any) -> StatisticsAccumulator:
    summary = stream.summary and stream.summary.__getstate__()["statistics"]
    statistics = summary and serialization.decode_statistics(summary)
    batches = tuple(Minibatch(*batch) for batch in stream.waiting)
    statistics = StatisticsAccumulator(None, statistics, buffered_batches=batches).get_statistics()
    options = serialization.decode_options({**vars(options), "whitens": True})
    return StatisticsAccumulator(options, statistics)

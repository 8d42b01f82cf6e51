"""The unversioned pickled states of earlier releases, converted to version 1."""

from types import SimpleNamespace
from typing import Any

from pca_xp._backends.registry import get_backend
from pca_xp._core.report import FitReport
from pca_xp._fit.state import FitState
from pca_xp._fit.stream import Minibatch, StatisticsAccumulator
from pca_xp._model.model import Model
from pca_xp._storage.records import (
    MODEL_VECTOR_KEYS,
    State,
    decode_model,
    decode_options,
    decode_statistics,
    encode_feature_names,
    encode_fit_state,
    migrate_v1_parameters,
)


class LegacyRecord(SimpleNamespace):
    """Receives the attributes of an internal object."""


def upgrade_moments_state(state: State) -> State:
    fields = {name.removeprefix("_"): value for name, value in state.items()}
    fields["resolution"] = 0.0
    feature_names = encode_feature_names(fields["names"])
    return {"version": 1, "statistics": fields, "feature_names": feature_names}


def upgrade_estimator_state(state: State) -> State:
    attributes, fit_state = dict(state), None
    names = "_result", "_stream", "_stream_options", "_names", "_sklearn_output_config"
    model, stream, options, feature_names, output = (attributes.pop(name, None) for name in names)
    if model or stream:
        model, stream = model and _upgrade_model(model), stream and _upgrade_stream(stream, options)
        described = migrate_v1_parameters(model, state) if model else {}
        parameters: State = {
            k: described[k] for k in ("n_components", "standardize") if k in described
        }
        fit_state = FitState(
            feature_count=state["n_features_in_"],
            feature_names=feature_names,
            model=model,
            accumulator=stream,
            parameters=parameters,
        )
    return {
        "version": 1,
        "fit": encode_fit_state(fit_state),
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


def upgrade_rotation_state(state: State) -> State:
    """Convert the attributes of `RotatedComponents` that release 0.2.0 stored."""
    fields = {name.removeprefix("_"): value for name, value in state.items()}
    return {**fields, **fields["estimator"].__getstate__(), "device": None}


def _upgrade_model(model: Any) -> Model:
    to_host = get_backend(model.components).to_host
    rows = {key: getattr(model, key, None) for key in MODEL_VECTOR_KEYS}
    vectors = {key: to_host(row)[..., 0, :] for key, row in rows.items() if row is not None}
    scalars = {"n_samples": model.count, "floor": model.floor, "solver": model.route}
    return decode_model({"components": model.components, "vectors": vectors, **scalars})


def _upgrade_stream(stream: Any, options: Any) -> StatisticsAccumulator:
    summary = stream.summary and stream.summary.__getstate__()["statistics"]
    statistics = summary and decode_statistics(summary)
    batches = tuple(Minibatch(*batch) for batch in stream.waiting)
    statistics = StatisticsAccumulator(
        options=None, statistics=statistics, buffered_batches=batches
    ).get_statistics()
    options = decode_options({**vars(options), "whitens": True})
    return StatisticsAccumulator(options, statistics)

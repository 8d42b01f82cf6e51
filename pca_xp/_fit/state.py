"""The state of an estimator or a layer, and the two ways to it: a whole fit, or one more batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.options import Options
from pca_xp._data.dispatch import attach_sample_weight
from pca_xp._data.frames import FeatureNames, validate_feature_names
from pca_xp._data.source import Source
from pca_xp._data.transferred import transfer_source
from pca_xp._fit.imputation import fit_incomplete_data
from pca_xp._fit.parallel_analysis import fit_with_parallel_analysis
from pca_xp._fit.pipeline import fit_source
from pca_xp._fit.planner import validate_stream_options
from pca_xp._fit.stream import StatisticsAccumulator
from pca_xp._model.model import Model


@dataclass(kw_only=True, eq=False)
class FitState:
    """A model, a stream, or both. Each fit and each batch creates a new state."""

    feature_count: int
    feature_names: FeatureNames = None
    model: Model | None = None
    accumulator: StatisticsAccumulator | None = None
    # Those of the fit. `set_params` may change those of the estimator afterwards.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    is_weighted: bool = False  # whether any rows had a `sample_weight`
    estimator_name: str = "PCA"  # the public class that applies the model
    # The float64 results of a factor analysis or an ICA that `model` lacks, by stored key.
    results: Mapping[str, HostArray] = field(default_factory=dict)

    @property
    def is_imputing(self) -> bool:
        return self.parameters.get("missing") == "impute"

    @property
    def input_names(self) -> list[str]:
        """The feature names, or x0, x1 and so on."""
        return list(self.feature_names or (f"x{i}" for i in range(self.feature_count)))

    def get_model(self) -> Model:
        """Return the model. For a stream, the first call computes it."""
        if self.model is None:
            assert self.accumulator is not None
            self.accumulator = self.accumulator.flush_buffer()
            self.model = self.accumulator.compute_model()
        return self.model

    def validate_pca(self) -> None:
        """Reject another kind of model, whose scores are not principal components."""
        if self.estimator_name != "PCA":
            raise ValueError(
                f"This model is a {self.estimator_name}, but a PCA is required here. Pass a fitted "
                f"PCA, or use the methods of pca_xp.{self.estimator_name}."
            )

    def validate_resumable(self) -> None:
        if self.accumulator is None:
            raise InvalidStateError(
                "partial_fit cannot add to this model, which keeps only its components, as after "
                "fit or load. Create a new PCA, and pass every batch to partial_fit."
            )

    def validate_columns(self, source: Source, feature_names: FeatureNames) -> None:
        validate_feature_names(self.feature_names, feature_names)
        if source.known_shape[-1] != self.feature_count:
            raise ValueError(
                f"X has {source.known_shape[-1]} features, but {self.estimator_name} is "
                f"expecting {self.feature_count} features as input. Pass the columns that it was "
                "fitted on."
            )


def add_batch(
    state: FitState | None,
    source: Source,
    options: Options | None,
    feature_names: FeatureNames = None,
    sample_weight: object = None,
    device: Any = None,
) -> FitState:
    """Return the state of a stream after one more batch, which is computed on `device`.

    For `options`, see the accumulator.
    """
    feature_count, accumulator = source.known_shape[-1], StatisticsAccumulator(options)
    if state is not None:
        state.validate_resumable()
        assert state.accumulator is not None
        state.validate_columns(source, feature_names)
        feature_names, accumulator = state.feature_names or feature_names, state.accumulator
    if options is not None:
        validate_stream_options(options)
        options.validate_feature_count(feature_count)
    origin, source = source.backend, transfer_source(source.detach_gradients(), device)
    if source.backend is not origin:
        accumulator = replace(accumulator, result_backend=accumulator.result_backend or origin)
    with source.backend.enforce_full_precision():
        accumulator = accumulator.add_batch(attach_sample_weight(source, sample_weight), options)
    is_weighted = sample_weight is not None or (state is not None and state.is_weighted)
    return FitState(
        feature_count=feature_count,
        feature_names=feature_names,
        accumulator=accumulator,
        is_weighted=is_weighted,
    )


def fit_on_device(
    source: Source,
    sample_weight: Any,
    options: Options,
    device: Any,
    fit: Callable[[Source, Options], Model] = fit_source,
) -> Model:
    """Run `fit`, or one of the fits that repeat it. The model is on the backend of `source`."""
    origin = source.backend
    source = source if device is None else transfer_source(source, device)
    with source.backend.enforce_full_precision():
        source = source if sample_weight is None else attach_sample_weight(source, sample_weight)
        fit = fit_with_parallel_analysis if options.n_components == "parallel" else fit
        if options.missing == "impute" and (error := source.find_nonfinite_value()):
            fit = fit_incomplete_data if error.is_nan else fit
        model = fit(source, options)
    if source.backend is origin:
        return model
    dtype = origin.get_float_dtype(source.backend.get_bits(model.dtype))
    with origin.enforce_full_precision():
        return model.convert_arrays(origin, dtype)

"""The public methods of the layer."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Self

import torch

from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import entry_point
from pca_xp._core.errors import InvalidStateError, RangeError, create_not_fitted_error
from pca_xp._core.locks import get_lock
from pca_xp._core.options import Options, validate_integer
from pca_xp._core.progress import create_progress_bar
from pca_xp._core.progress import progress as show_progress
from pca_xp._data.dispatch import attach_sample_weight, create_source
from pca_xp._estimator import layer_state
from pca_xp._estimator import pca as estimator
from pca_xp._estimator.fit_state import FitState, add_batch
from pca_xp._estimator.model_file import ModelFile
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.model import Model
from pca_xp._model.transforms import create_forward_transform, select_shortcuts
from pca_xp.distributed import merge_streams
from pca_xp.nn._batches import Batch, iterate_batches, open_rows
from pca_xp.nn._linear import Float64Linear
from pca_xp.nn._mapping import MappingModule


class PCA(MappingModule):
    """A fixed, differentiable PCA layer whose fit is part of `state_dict`.

    It maps the axis `dim`, of length `in_features`, to `n_components` scores; every other axis
    counts as samples. `options` are parameters of `pca_xp.PCA`. The buffers are float32, or float64
    after a fit of float64 data. Invalid input raises ValueError or TypeError and changes nothing.

    Examples
    --------
    >>> import torch
    >>> maps = torch.randn(8, 32, 5, 5)
    >>> PCA(32, 3, whiten=True, dim=1).fit(maps)(maps).shape
    torch.Size([8, 3, 5, 5])
    """

    def __init__(
        self,
        in_features: int,
        n_components: int | None,
        *,
        whiten: bool | str = False,
        standardize: bool = False,
        dim: int = -1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        count = in_features if n_components is None else n_components
        validate_integer("in_features", in_features, 1)
        self._set_parameters(
            {"n_components": count, "whiten": whiten, "standardize": standardize, **options}
        )
        if not isinstance(self._options.n_components, int) or self._options.batched:
            raise ValueError(
                f"A layer has a fixed size, so it requires an integer n_components and "
                f"batched=False; got {count!r} and {self._options.batched}. For a variance ratio, "
                "fit pca_xp.PCA first and use from_estimator."
            )
        if self._options.missing != "error":
            raise ValueError("A layer cannot impute. Use pca_xp.PCA(missing='impute'), or a mask.")
        self._options.validate_feature_count(in_features)
        self.in_features, self.n_components, self.dim = in_features, self._options.n_components, dim
        self.out_features = in_features if whiten == "zca" else self.n_components

        # The buffers have the same shapes before and after a fit, so that wrappers can copy them.
        dtype = torch.promote_types(dtype or torch.float32, torch.float32)
        model = layer_state.create_placeholder_model(self.n_components, in_features)
        model = model.convert_arrays(get_backend(torch.empty(0, device="cpu")), dtype)
        buffers = layer_state.encode_buffers(model, self._whitening, is_standardized=False)
        for key, buffer in buffers.items():
            self.register_buffer(key, torch.zeros(buffer.shape, dtype=dtype, device=device))

    @classmethod
    @entry_point
    def from_estimator(cls, pca: estimator.PCA, *, dim: int = -1) -> Self:
        """Return a layer with the fit and the parameters of a fitted `pca_xp.PCA`."""
        if (state := estimator.get_fit_state(pca)) is None:
            raise create_not_fitted_error()
        model = state.get_model()
        overrides: dict[str, Any] = {
            "n_components": model.component_count,
            "batched": bool(model.batch_shape),
            "missing": "error",
        }
        dtype = torch.float64 if model.backend.get_bits(model.dtype) == 64 else None
        layer = cls(
            model.feature_count,
            dim=dim,
            dtype=dtype,
            **estimator.get_fit_parameters(pca) | overrides,
        )
        return layer._set_model(model)

    @entry_point
    def to_estimator(self) -> estimator.PCA:
        """Return a fitted `pca_xp.PCA` with a copy of this fit, in tensors on the same device."""
        with get_lock(self):
            self._validate_fitted()
            model = self._decode_model().truncate_components(self.n_components)  # a copy
        parameters = {**self._settings, "standardize": model.scale is not None}
        return estimator.create_estimator(ModelFile(model, parameters, None))

    @entry_point
    def truncate_components(self, n_components: int | float) -> Self:
        """Return a new layer with this count or variance ratio, without reading any data."""
        truncated = self.to_estimator().truncate_components(n_components)
        return self.from_estimator(truncated, dim=self.dim)

    @entry_point
    def fit(
        self,
        data: torch.Tensor | Iterable[Any],
        extract: Callable[[Any], Any] | None = None,
        *,
        mask: Any = None,
        sample_weight: Any = None,
        progress: bool = False,
        process_group: Any = None,
    ) -> Self:
        """Fit a tensor, or batches in one pass. Of a tuple or list, the first item is the batch.

        `mask` and `sample_weight` are as in `partial_fit`. For batches, `extract(batch)` returns a
        tensor, `(tensor, mask)` or `(tensor, mask, sample_weight)`; it runs without gradients. With
        a `process_group`, every rank gets the fit of the rows of all ranks.
        """
        process_group = None if _is_local(process_group) else process_group
        is_tensor, whole = (
            (torch.is_tensor(data) or hasattr(data, "shape")) and not extract,
            Batch(data, mask, sample_weight),
        )
        if not is_tensor and (mask is not None or sample_weight is not None):
            raise ValueError(
                "mask and sample_weight describe one tensor. For batches, pass a function "
                "extract(batch) that returns (tensor, mask) or (tensor, mask, sample_weight)."
            )
        if is_tensor and process_group is None:
            with show_progress() if progress else nullcontext():
                model, stream = self._fit_tensor(whole), None
        else:
            batches: Iterable[Batch] = [whole] if is_tensor else iterate_batches(data, extract)
            if progress:
                total = None if is_tensor else operator.length_hint(data) or None
                batches = create_progress_bar(iterable=batches, total=total, delay=0, leave=True)
            model, stream = self._fit_batches(batches, process_group)
        with get_lock(self):
            self._set_model(model, is_collective=process_group is not None)
            self._stream = stream
        return self

    @entry_point
    def partial_fit(self, batch: Any, *, mask: Any = None, sample_weight: Any = None) -> None:
        """Add a batch. Nothing is decomposed until `finalize`. Several threads may call it.

        `mask` (boolean or 0/1) and `sample_weight` have the shape of the batch without `dim`. A
        sample whose mask is 0 may hold anything. It returns None, because the result of a forward
        hook replaces its module's output.
        """
        with get_lock(self):
            if self._stream is None and self._has_fit():
                raise InvalidStateError(
                    "partial_fit cannot add to this fit, which keeps only its components. Call "
                    "reset_parameters() to start again, or finalize(keep_statistics=True) earlier."
                )
            stream = self._add_batch(self._stream, Batch(batch, mask, sample_weight), self._options)
            vars(self).update(_stream=stream, _is_pending=True)

    @entry_point
    def finalize(self, *, process_group: Any = None, keep_statistics: bool = False) -> Self:
        """Decompose what `partial_fit` has accumulated, and drop it unless `keep_statistics`.

        With a `process_group`, which every rank must pass, each gets the fit of all ranks' rows.
        The statistics that a rank keeps are then its own. Where several ranks exist, it is
        required: "local" fits the rows of this rank alone.
        """
        with get_lock(self):
            if _is_local(process_group):
                self._update_buffers(is_local=True)
            elif process_group is not None:
                local = self._stream or self._accumulate_batches([], None)
                stream = merge_streams(lambda: local, self._options, process_group)
                assert stream.accumulator is not None
                if stream.accumulator.get_statistics().row_count or not self._has_fit():
                    self._set_model(stream.get_model(), is_collective=True)
                self._is_pending = False
            self._update_buffers()
            if not keep_statistics:
                self._stream = None
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return `out_features` scores along `dim`. Floating input keeps its dtype."""
        return self._map_samples(x, self.in_features, "forward")

    def inverse(self, scores: torch.Tensor) -> torch.Tensor:
        """Return the input that has these scores, with `in_features` along `dim`."""
        return self._map_samples(scores, self.out_features, "inverse")

    def compute_residuals(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` minus its reconstruction from the components, in its own shape and units."""
        return self._map_samples(x, self.in_features, "residuals")

    @entry_point
    def to_linear(self) -> torch.nn.Linear:
        """Return the same map as a trainable `nn.Linear`, which acts on the last axis.

        It subtracts the mean last. Where float32 is too inexact for that, it is a `Float64Linear`.
        """
        with get_lock(self):
            self._validate_fitted()
            model = self._decode_model()
        backend, can_fold_mean = (
            model.backend,
            select_shortcuts(model, self._whitening).can_fold_mean,
        )
        dtype = model.dtype if can_fold_mean else backend.accumulation_dtype
        with backend.enforce_full_precision():
            _, matrix, second_factor, bias, _ = create_forward_transform(
                model.convert_arrays(backend, dtype), self._whitening, fold_mean=True
            )
            matrix = matrix if second_factor is None else backend.matmul(matrix, second_factor)
            state = {"weight": matrix.mT.contiguous().clone(), "bias": bias[0].clone()}
        if not (matrix.isfinite().all() and bias.isfinite().all()):
            raise RangeError(f"The weights of this map overflow {dtype}. Rescale the data.")
        linear_class = torch.nn.Linear if dtype == model.dtype else Float64Linear
        linear = linear_class(self.in_features, self.out_features, device="meta")
        linear.load_state_dict(state, assign=True)
        return linear

    def extra_repr(self) -> str:
        defaults = estimator.PCA().get_params()
        changed = [f"{k}={v!r}" for k, v in self._settings.items() if repr(v) != repr(defaults[k])]
        return ", ".join([f"in_features={self.in_features}", *changed, f"dim={self.dim}"])

    def _fit_tensor(self, batch: Batch) -> Model:
        with open_rows(batch, self.dim, self.in_features, is_stream=False) as rows:
            source, _, weights = rows
            with source.backend.enforce_full_precision():
                return fit_source(attach_sample_weight(source, weights), self._options)

    def _fit_batches(self, batches: Iterable[Batch], process_group: Any) -> tuple[Model, FitState]:
        """Return the model of all ranks, and the stream of this one."""
        if process_group is None:
            stream = self._accumulate_batches(batches, self._options)
            return stream.get_model(), stream
        # Without options, because no rank knows the eigenvalues of the whole.
        accumulate = functools.cache(lambda: self._accumulate_batches(batches, None))
        model = merge_streams(accumulate, self._options, process_group).get_model()
        return model, self._accumulate_batches([], self._options, accumulate())

    def _add_batch(
        self, stream: FitState | None, batch: Batch, options: Options | None
    ) -> FitState:
        with open_rows(batch, self.dim, self.in_features, is_stream=True) as (
            source,
            names,
            weights,
        ):
            return add_batch(stream, source, options, names, weights)

    def _accumulate_batches(
        self, batches: Iterable[Batch], options: Options | None, stream: FitState | None = None
    ) -> FitState:
        device = "cpu" if self.components.is_meta else self.components.device
        no_rows = torch.empty(0, self.in_features, dtype=torch.float32, device=device)
        stream = add_batch(stream, create_source(no_rows), options)
        for batch in batches:
            stream = self._add_batch(stream, batch, options)
        return stream


def _is_local(process_group: Any) -> bool:
    if isinstance(process_group, str) and process_group != "local":
        raise ValueError(f"process_group must be a group, 'local' or None; got {process_group!r}.")
    return isinstance(process_group, str)

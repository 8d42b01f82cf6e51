"""The PCA layer. `_buffers.py` defines its stored state, and applies it to tensors."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from pca_xp._backends.executor import create_progress_bar
from pca_xp._backends.executor import progress as show_progress
from pca_xp._backends.registry import get_backend
from pca_xp._backends.torch_autograd import is_wrapped
from pca_xp._core.entry import entry_point, get_lock
from pca_xp._core.errors import InvalidStateError, RangeError
from pca_xp._core.options import Options, validate_integer, validate_whitening
from pca_xp._core.report import FitReport
from pca_xp._data.dispatch import create_source
from pca_xp._data.validation import validate_not_nested
from pca_xp._estimator import pca as estimator
from pca_xp._estimator.arguments import validate_component_indices
from pca_xp._fit.planner import create_options
from pca_xp._fit.state import FitState, add_batch, fit_on_device
from pca_xp._model.model import ColumnStatistics, Model
from pca_xp._model.ranges import select_working_dtype
from pca_xp._model.transforms import (
    create_forward_transform,
    fold_mean_into_bias,
    select_optimizations,
)
from pca_xp._storage.legacy import upgrade_layer_state
from pca_xp._storage.records import (
    PICKLE_VERSION,
    STREAM_KEYS,
    State,
    decode_column_statistics,
    decode_fit_state,
    encode_fit_state,
    read_pickled_state,
)
from pca_xp.distributed import get_rank_among_several, merge_streams
from pca_xp.nn._batches import Batch, iterate_batches, open_rows, validate_feature_axis
from pca_xp.nn._buffers import (
    BUFFER_KEYS,
    STATE_DICT_VERSION,
    STREAM_KEY_PATTERN,
    BufferMap,
    MapName,
    StateFlags,
    create_placeholder_model,
    decode_buffers,
    decode_stream_entries,
    encode_buffers,
    encode_stream_entries,
    find_rounding_error,
    find_state_error,
    read_flags,
    select_stream_entries,
)


class PCA(torch.nn.Module):
    """A fixed, differentiable PCA layer whose fit is part of `state_dict`.

    It maps the axis `dim` of a tensor to scores, and every other axis counts as samples. Invalid
    input raises ValueError or TypeError, and changes nothing. `fit_report_` describes the last fit.

    Parameters
    ----------
    in_features : int
        The length of the axis `dim`.
    n_components : int or None
        The number of scores. None keeps `in_features`.
    whiten, standardize
        As for `pca_xp.PCA`.
    dim : int, default -1
        The axis of the features.
    device, dtype
        Those of the buffers. They are at least float32, and become float64 in a fit of
        float64 data.
    **options
        Further parameters of `pca_xp.PCA`.

    Examples
    --------
    >>> import torch
    >>> maps = torch.randn(8, 32, 5, 5)
    >>> PCA(32, 3, whiten=True, dim=1).fit(maps)(maps).shape
    torch.Size([8, 3, 5, 5])
    """

    _version = STATE_DICT_VERSION  # PyTorch stores it in the metadata of `state_dict`
    components: torch.Tensor
    n_samples: torch.Tensor
    fit_report_ = FitReport()
    # Present while partial_fit can continue. It is no buffer, so that DDP does not overwrite it.
    _stream: FitState | None = None
    _is_pending = False  # whether the stream has rows that the buffers do not reflect
    # The buffer `n_samples` once it is known to hold a fit, so that only one call reads the device.
    _validated_count: torch.Tensor | None = None
    # They apply only while the buffers have these singular values.
    _column_statistics: tuple[ColumnStatistics, Any] = ColumnStatistics(), None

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
        model = create_placeholder_model(self.n_components, in_features)
        model = model.convert_arrays(get_backend(torch.empty(0, device="cpu")), dtype)
        buffers = encode_buffers(model, self._whitening, is_standardized=False)
        for key, buffer in buffers.items():
            self.register_buffer(key, torch.zeros(buffer.shape, dtype=dtype, device=device))

    @classmethod
    @entry_point
    def from_estimator(cls, pca: estimator.PCA, *, dim: int = -1) -> Self:
        """Return a layer with a copy of the fit and the parameters of an estimator.

        Parameters
        ----------
        pca : pca_xp.PCA
            A fitted estimator of any array library.
        dim : int, default -1
            The axis of the features.

        Raises
        ------
        ValueError
            If `pca` is batched or not fitted.
        """
        pca.fit_state_.validate_pca()
        model = pca.fit_state_.get_model()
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
        return estimator.create_estimator(
            FitState(feature_count=self.in_features, model=model, parameters=parameters)
        )

    @entry_point
    def truncate_components(self, n_components: int | float) -> Self:
        """Return a new layer with only the leading components, without reading any data.

        Parameters
        ----------
        n_components : int or float
            A count, or a fraction of the variance to exceed.

        Raises
        ------
        ValueError
            If that requires more components than this layer has.
        """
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
        """Fit a tensor, or an iterable of batches in one pass, and return this layer.

        Parameters
        ----------
        data : tensor or iterable
            The samples. Of a batch that is a tuple or a list, the first item is used.
        extract : callable, optional
            A function of each batch that returns a tensor, `(tensor, mask)` or `(tensor, mask,
            sample_weight)`. It runs without gradients.
        mask : tensor, optional
            Boolean, or 0 and 1, in the shape of the input without the axis `dim`. A sample whose
            mask is 0 is skipped, and may hold anything.
        sample_weight : tensor, optional
            How many times each sample counts. It has the shape of the input without the axis
            `dim`.
        progress : bool, default False
            Show a progress bar.
        process_group : process group, optional
            Every rank of it must call `fit`, and gets the fit of the samples of all ranks.

        Raises
        ------
        ValueError
            If the samples are invalid, or `mask` or `sample_weight` accompanies an iterable.
        """
        process_group = None if _is_local(process_group) else process_group
        is_tensor = (torch.is_tensor(data) or hasattr(data, "shape")) and not extract
        whole = Batch(data, mask, sample_weight)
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
        """Add a batch. Nothing is decomposed until a result is needed.

        It returns None, because the result of a forward hook would replace the output of its
        module. Several threads may call it at once.

        Parameters
        ----------
        batch : tensor
            The samples, with `in_features` along `dim`.
        mask : tensor, optional
            Boolean, or 0 and 1, in the shape of the input without the axis `dim`. A sample whose
            mask is 0 is skipped, and may hold anything.
        sample_weight : tensor, optional
            How many times each sample counts. It has the shape of the input without the axis
            `dim`.

        Raises
        ------
        ValueError
            If the batch is invalid, or the layer has a fit without its statistics.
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
        """Decompose what `partial_fit` has accumulated, and return this layer.

        Parameters
        ----------
        process_group : process group or "local", optional
            Every rank of a group must call `finalize`, and gets the fit of the samples of all
            ranks. "local" fits those of this rank alone. With several ranks, one of the two is
            required.
        keep_statistics : bool, default False
            Keep this rank's d × d statistics, so that `partial_fit` can continue.

        Raises
        ------
        ValueError
            If there are too few samples, or several ranks and no `process_group`.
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

    @entry_point
    def reset_parameters(self) -> None:
        """Discard the fit and the stream."""
        with get_lock(self):
            self._buffers.update(
                {key: torch.zeros_like(self.get_buffer(key)) for key in self._keys}
            )
            vars(self).update(_stream=None, _is_pending=False, _validated_count=None)
            self.fit_report_ = FitReport()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the scores.

        Parameters
        ----------
        x : tensor
            Real values, with `in_features` along `dim`.

        Returns
        -------
        tensor
            It has `out_features` along `dim`. Floating input keeps its dtype.
        """
        return self._map_samples(x, self.in_features, "forward")

    def inverse(self, scores: torch.Tensor) -> torch.Tensor:
        """Return the input that has these scores.

        Parameters
        ----------
        scores : tensor
            Scores, with `out_features` along `dim`.

        Returns
        -------
        tensor
            It has `in_features` along `dim`. Floating input keeps its dtype.
        """
        return self._map_samples(scores, self.out_features, "inverse")

    def compute_residuals(self, x: torch.Tensor) -> torch.Tensor:
        """Return the input minus its reconstruction from the components and the mean.

        Parameters
        ----------
        x : tensor
            Real values, with `in_features` along `dim`.

        Returns
        -------
        tensor
            In the shape and the units of `x`.
        """
        return self._map_samples(x, self.in_features, "residuals")

    def remove_components(self, x: torch.Tensor, indices: Any) -> torch.Tensor:
        """Return `x` without its variation along some components. The mean and the rest remain.

        It is differentiable, and it can be compiled if `indices` are Python values.

        Parameters
        ----------
        x : torch.Tensor
            The input, with `in_features` along `dim`.
        indices : int, sequence or array of int, or slice
            The components to remove, counted from 0. Negative indices count from the end.

        Returns
        -------
        torch.Tensor
            A tensor with the shape and the units of `x`, whose scores are 0 for `indices` and
            unchanged for all other components. Floating input keeps its dtype.

        Raises
        ------
        ValueError
            If the layer is not fitted, an index is not an integer in range, or `x` has another
            length along `dim`.
        """
        indices = validate_component_indices(indices, self.n_components)
        return self._map_samples(x, self.in_features, "residuals", indices)

    @property
    def components_(self) -> torch.Tensor:
        """The principal axes as orthonormal rows: a copy of shape (n_components, in_features)."""
        return self.to_estimator().components_

    @property
    def explained_variance_(self) -> torch.Tensor:
        """The variance along each component, divided by n − 1: (n_components,)."""
        return self.to_estimator().explained_variance_

    @property
    def explained_variance_ratio_(self) -> torch.Tensor:
        """Each component's fraction of the total variance: (n_components,)."""
        return self.to_estimator().explained_variance_ratio_

    @entry_point
    def to_linear(self) -> torch.nn.Linear:
        """Return the same map as a trainable `nn.Linear`, which acts on the last axis.

        It subtracts the mean last. Where float32 is too inexact for that, it is a `Float64Linear`.
        """
        with get_lock(self):
            self._validate_fitted()
            model = self._decode_model()
        backend = model.backend
        can_fold_mean = select_optimizations(model, self._whitening).can_fold_mean
        dtype = model.dtype if can_fold_mean else backend.accumulation_dtype
        with backend.enforce_full_precision():
            transform = create_forward_transform(
                model.convert_arrays(backend, dtype), self._whitening
            )
            _, matrix, second_factor, bias, _ = fold_mean_into_bias(backend, transform)
            matrix = (
                matrix if second_factor is None else backend.linalg.matmul(matrix, second_factor)
            )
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

    # Applying the fit

    def _map_samples(
        self, x: torch.Tensor, length: int, name: MapName, indices: list[int] | None = None
    ) -> torch.Tensor:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        buffers, has_stream = self._buffers, self._stream is not None
        buffer_map = BufferMap(
            name,
            buffers,
            whitening=self._whitening,
            is_standardized=self._options.standardize,
            indices=indices,
        )
        is_ready = not (is_traced or has_stream) and self._validated_count is buffers["n_samples"]
        if is_ready and self.dim == -1 and (result := buffer_map.map_few_samples(x)) is not None:
            return result
        # While a stream is open, another thread may replace the buffers.
        with get_lock(self) if has_stream and not is_traced else nullcontext():
            self._validate_fitted()
            if not isinstance(x, torch.Tensor) or x.is_complex():
                kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
                raise TypeError(f"The input is of type {kind}. Pass a tensor of real numbers.")
            validate_not_nested(x)
            validate_feature_axis(x.shape, self.dim, length)
            return buffer_map.map_samples(x, self.dim, is_traced=is_traced)

    def _has_fit(self) -> bool:
        count = self.n_samples
        return not count.is_meta and (count is self._validated_count or bool(count.item()))

    def _validate_fitted(self) -> None:
        dtype = self.components.dtype
        if dtype.itemsize < 4:
            raise InvalidStateError(
                f"The buffers of this PCA layer were rounded to {dtype}, which holds neither a "
                "mean nor a component. With FSDP, set buffer_dtype=None, or ignore this module."
            )
        # A compiled graph cannot compare tensors by identity.
        is_validated = (
            self._validated_count is not None
            if torch.compiler.is_compiling()
            else self._validated_count is self.n_samples
        )
        if self._is_pending or not is_validated:
            self._inspect_buffers()

    @entry_point
    def _inspect_buffers(self) -> None:
        """Raise unless the buffers hold a fit, which a wrapper or a checkpoint may have copied."""
        self._update_buffers()
        if is_wrapped(self.n_samples):  # such as the buffers of several layers, under vmap
            return
        vars(self)["_validated_count"] = None
        if not self._has_fit():
            raise InvalidStateError(
                "This PCA layer is not fitted. Call fit or partial_fit, or load a state_dict."
            )
        if error := find_rounding_error(self._buffers):
            raise InvalidStateError(f"This PCA layer cannot be used: {error}.")
        vars(self)["_validated_count"] = self.n_samples

    # Fitting

    def _set_parameters(self, parameters: dict[str, Any]) -> None:
        self._settings = settings = estimator.PCA(**parameters).get_params()
        self._options = create_options(settings)
        self._whitening = validate_whitening(settings["whiten"], settings["whiten_eps"])

    def _update_buffers(self, *, is_local: bool = False) -> None:
        """Decompose what `partial_fit` has accumulated, and keep the stream."""
        with get_lock(self):
            if not self._is_pending or self._stream is None:
                return
            if not is_local and get_rank_among_several() is not None:
                raise InvalidStateError(
                    "This rank has only its own rows, and DistributedDataParallel would overwrite "
                    "their fit. Call finalize(process_group=torch.distributed.group.WORLD) on "
                    "every rank, or finalize(process_group='local') to fit this rank's rows alone."
                )
            self._set_model(self._stream.get_model())

    def _fit_tensor(self, batch: Batch) -> Model:
        with open_rows(batch, self.dim, self.in_features, is_stream=False) as rows:
            return fit_on_device(rows.source, rows.sample_weight, self._options, device=None)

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
        with open_rows(batch, self.dim, self.in_features, is_stream=True) as rows:
            return add_batch(stream, rows.source, options, rows.feature_names, rows.sample_weight)

    def _accumulate_batches(
        self, batches: Iterable[Batch], options: Options | None, stream: FitState | None = None
    ) -> FitState:
        device = "cpu" if self.components.is_meta else self.components.device
        no_rows = torch.empty(0, self.in_features, dtype=torch.float32, device=device)
        stream = add_batch(stream, create_source(no_rows), options)
        for batch in batches:
            stream = self._add_batch(stream, batch, options)
        return stream

    # The buffers

    @property
    def _keys(self) -> list[str]:
        """Those of the buffers of the fit. A subclass may have others."""
        return [key for key in self._buffers if key in BUFFER_KEYS]

    def _decode_model(self) -> Model:
        model = decode_buffers(dict(self._buffers), self.components.dtype)
        details: dict[str, Any] = {}
        column_statistics, singular_values = self._column_statistics
        if np.array_equal(singular_values, model.host_vectors.singular_values):
            attempts = self.fit_report_.attempts
            details |= {"column_statistics": column_statistics, "report": self.fit_report_}
            details["solver_name"] = attempts[-1].solver if attempts else ""
        if model.scale is None and self._options.standardize:
            vectors = model.host_vectors._replace(scale=model.host_vectors.mean_high * 0 + 1)
            details |= {"scale": self.get_buffer("scale"), "known_host_vectors": vectors}
        return replace(model, **details)

    def _set_model(self, model: Model, *, is_collective: bool = False) -> Self:
        """Store a fit on this layer's device, or on that of the fit if the layer is on the CPU."""
        device = self.components.device
        if device.type in ("cpu", "meta"):
            is_tensor = isinstance(model.components, torch.Tensor)
            device = model.components.device if is_tensor else torch.get_default_device()
        buffers = self._encode_model(model, device)
        if not is_collective:
            self._validate_dtype_change(buffers["components"].dtype)
        self._set_buffers(model, buffers)
        self.fit_report_, self._is_pending = model.report, False
        return self

    def _encode_model(
        self, model: Model, device: torch.device, dtype: torch.dtype | None = None
    ) -> dict[str, torch.Tensor]:
        """Return the buffers for `model`. By default they are as precise as it and this layer."""
        backend = get_backend(torch.empty(0, device=device))
        bits = max(model.backend.get_bits(model.dtype), 8 * self.components.itemsize)
        with backend.enforce_full_precision(), torch.no_grad():
            dtype = select_working_dtype(model, backend, dtype or backend.get_float_dtype(bits))
            return encode_buffers(
                model.convert_arrays(backend, dtype),
                self._whitening,
                is_standardized=self._options.standardize,
            )

    def _validate_dtype_change(self, dtype: torch.dtype) -> None:
        is_changed = dtype.itemsize > max(self.components.itemsize, 4)
        if is_changed and get_rank_among_several() is not None:
            raise ValueError(
                f"This fit requires {dtype} buffers, but those of other ranks may remain "
                f"{self.components.dtype}, which aborts a broadcast. Create the layer with "
                f"dtype={dtype} on every rank."
            )

    def _set_buffers(self, model: Model, buffers: dict[str, torch.Tensor]) -> None:
        singular_values = model.host_vectors.singular_values.astype(
            f"f{buffers['components'].itemsize}"
        )
        self._buffers.update(buffers)
        vars(self).update(
            _column_statistics=(model.column_statistics, singular_values),
            _validated_count=buffers["n_samples"],
        )

    # The protocols of `torch.nn.Module` and of pickle

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def convert_tensor(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            if converted is tensor or id(tensor) not in own_ids:
                return converted
            if converted.itemsize < 4:  # half precision holds neither a variance nor a component
                converted = torch.empty_like(tensor, device=converted.device)
            # `to_empty` returns uninitialized memory.
            return converted.zero_() if tensor.is_meta else converted.copy_(tensor)

        with get_lock(self):
            with suppress(InvalidStateError):  # with too few rows so far, there is no fit yet
                self._update_buffers()
            original, is_validated = self.components, self._validated_count is self.n_samples
            is_cast = fn(original.new_empty(0)).itemsize in {4, 8} - {original.itemsize}
            model = self._decode_model() if is_cast and self._has_fit() else None
            own_ids = {id(self._buffers[key]) for key in self._keys}
            super()._apply(convert_tensor, recurse)
            current = self.components
            is_validated = is_validated and (current.is_meta or not original.is_meta)
            vars(self)["_validated_count"] = self.n_samples if is_validated else None
            if model and not current.is_meta:
                # Rounding each buffer separately would lose the last digits of a large mean.
                self._set_buffers(model, self._encode_model(model, current.device, current.dtype))
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("components_", "explained_variance_", "explained_variance_ratio_"):
            self._validate_fitted()  # Python has discarded the AttributeError of the property
        # `get_model_state_dict` looks up an attribute for each key of the `state_dict`.
        is_stream_key = name.startswith("stream_") and STREAM_KEY_PATTERN.fullmatch(name)
        return None if is_stream_key else super().__getattr__(name)

    @entry_point
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with get_lock(self):
            with suppress(InvalidStateError):
                self._update_buffers()
            super()._save_to_state_dict(destination, prefix, keep_vars)
            if self._stream is None:
                return
            flags = StateFlags.STREAM + StateFlags.PENDING_ROWS * self._is_pending
            whitening = self.get_buffer("whitening")
            entries = {"whitening": whitening + whitening.new_tensor([flags, 0])}
            entries |= encode_stream_entries(self._stream)
            destination.update({prefix + key: tensor for key, tensor in entries.items()})

    @entry_point
    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        # As the last pre-hook, the conversion sees what the caller's own hooks have renamed.
        hook = PCA._convert_state_dict
        with get_lock(self), self.register_load_state_dict_pre_hook(hook):
            super()._load_from_state_dict(*arguments, **options)
            # Now, so that a compiled or captured call need not read the buffers.
            vars(self)["_validated_count"] = None
            is_valid = self._has_fit() and not find_rounding_error(self._buffers)
            vars(self)["_validated_count"] = self.n_samples if is_valid else None

    def _convert_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_messages: list[str],
    ) -> None:
        """Leave in `state_dict` all buffers of a valid fit, or else those that the layer has."""
        names = (key.removeprefix(prefix) for key in list(state_dict) if key.startswith(prefix))
        own_names = [
            name
            for name in names
            if name in (*self._keys, "folded_bias") or STREAM_KEY_PATTERN.fullmatch(name)
        ]
        state = {name: state_dict.pop(prefix + name) for name in own_names}
        buffers = {key: self.get_buffer(key) for key in self._keys}
        try:
            # Version 1 lacks "resolved".
            if absent_keys := [key for key in buffers if key not in (*state, "resolved")]:
                missing_keys += [prefix + key for key in absent_keys]
            else:
                buffers = self._load_state(state, buffers, metadata)
        except ValueError as cause:
            error_messages.append(f"The PCA layer {prefix!r} cannot load this state: {cause}.")
        state_dict.update({prefix + key: buffer for key, buffer in buffers.items()})

    def _load_state(
        self,
        state: dict[str, torch.Tensor],
        buffers: dict[str, torch.Tensor],
        metadata: dict[str, Any],
    ) -> dict[str, torch.Tensor]:
        """Set the stream, and return what to copy into the buffers, or raise ValueError."""
        if error := find_state_error(state, buffers, self._whitening, metadata.get("version") or 1):
            raise ValueError(error)
        flags, entries = read_flags(state), select_stream_entries(state)
        if (entries or StateFlags.STREAM in flags) and (
            absent_keys := set(STREAM_KEYS) - set(entries)
        ):
            raise ValueError(
                f"it was saved with an open stream, but lacks {min(absent_keys)}. "
                "torch.distributed.checkpoint loads only the keys that a layer has, so first call "
                "partial_fit with an empty batch. To store only the fit, call finalize() before "
                "saving"
            )
        is_assigned = self.components.is_meta or metadata.get("assign_to_params_buffers")
        device = (state["components"] if is_assigned else self.components).device
        stream = decode_stream_entries(entries, state, self._options, device) if entries else None
        if is_fitted := bool(state["n_samples"].item()):
            dtype = torch.promote_types(state["components"].dtype, torch.float32)
            loaded = self._encode_model(decode_buffers(state, dtype), device)
        else:
            loaded = {
                key: torch.zeros_like(buffer, device=device) for key, buffer in buffers.items()
            }
        self._validate_dtype_change(loaded["components"].dtype)
        if self.components.is_meta or loaded["components"].dtype != self.components.dtype:
            self._buffers.update(loaded)  # the present buffers cannot hold the fit
        is_pending = stream is not None and (not is_fitted or StateFlags.PENDING_ROWS in flags)
        vars(self).update(_stream=stream, _is_pending=is_pending, fit_report_=FitReport())
        return loaded

    def __getstate__(self) -> State:
        attributes, is_fitted = dict(super().__getstate__()), self._has_fit()
        for name in "_options", "_whitening", "_validated_count", "_column_statistics":
            attributes.pop(name, None)
        return {
            "version": PICKLE_VERSION,
            "parameters": attributes.pop("_settings"),
            "stream": encode_fit_state(attributes.pop("_stream", None)),
            "pending": attributes.pop("_is_pending", False),
            "fitted": is_fitted,
            "annotations": (
                self._decode_model().column_statistics if is_fitted else ColumnStatistics()
            )._asdict(),
            "attributes": attributes,  # the public ones, and those of `torch.nn.Module`
        }

    def __setstate__(self, state: State) -> None:
        state = read_pickled_state(state, upgrade_layer_state)
        super().__setstate__(state["attributes"])
        self._set_parameters(state["parameters"])
        self._buffers.pop("folded_bias", None)  # which releases up to 0.2.0 stored
        if state["fitted"] and not self.components.is_meta:
            column_statistics = decode_column_statistics(state["annotations"])
            model = replace(self._decode_model(), column_statistics=column_statistics)
            self._set_buffers(model, self._encode_model(model, self.components.device, model.dtype))
        elif "resolved" not in self._buffers:  # which release 0.1.0 lacks
            self.register_buffer("resolved", torch.zeros_like(self.get_buffer("singular_values")))
        self._stream = decode_fit_state(state["stream"])
        self._is_pending = state["pending"]


def _is_local(process_group: Any) -> bool:
    if isinstance(process_group, str) and process_group != "local":
        raise ValueError(f"process_group must be a group, 'local' or None; got {process_group!r}.")
    return isinstance(process_group, str)


class Float64Linear(torch.nn.Linear):
    """An `nn.Linear` with float64 parameters, which returns the dtype of its input.

    `PCA.to_linear` returns one where float32 is too inexact. It has the arguments of `nn.Linear`.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return the affine map of `input`, (..., in_features), computed in float64."""
        return super().forward(input.to(self.weight.dtype)).to(input.dtype)

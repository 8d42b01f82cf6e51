"""The state of the layer: its buffers, its stream, and how both are stored and converted."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from pca_xp._backends.registry import get_backend
from pca_xp._backends.torch_guards import is_wrapped
from pca_xp._core.entry import entry_point
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.locks import get_lock
from pca_xp._core.options import validate_whitening
from pca_xp._core.report import FitReport
from pca_xp._estimator import layer_state, legacy_states, serialization
from pca_xp._estimator import pca as estimator
from pca_xp._estimator.arguments import create_options
from pca_xp._estimator.fit_state import FitState
from pca_xp._estimator.layer_state import StateFlags
from pca_xp._estimator.stream_tensors import STREAM_KEYS
from pca_xp._model import ranges
from pca_xp._model.model import Annotations, Model
from pca_xp.distributed import get_rank_among_several
from pca_xp.nn import _checkpoints


class StatefulModule(torch.nn.Module):
    """The stream is no buffer, so that DistributedDataParallel does not overwrite it."""

    _version = layer_state.STATE_DICT_VERSION  # PyTorch stores it in the metadata of `state_dict`
    components: torch.Tensor
    n_samples: torch.Tensor
    in_features: int
    fit_report_ = FitReport()
    _stream: FitState | None = None  # present while partial_fit can continue
    _is_pending = False  # whether the stream has rows that the buffers do not reflect
    # The buffer `n_samples` once it is known to hold a fit, so that only one call reads the device.
    _validated_count: torch.Tensor | None = None
    # They apply only while the buffers have these singular values.
    _annotations: tuple[Annotations, Any] = Annotations(), None

    def __getattr__(self, name: str) -> Any:
        # `get_model_state_dict` looks up an attribute for each key of the `state_dict`.
        is_stream_key = name.startswith("stream_") and _checkpoints.STREAM_KEY_PATTERN.fullmatch(
            name
        )
        return None if is_stream_key else super().__getattr__(name)

    def __getstate__(self) -> serialization.State:
        attributes, is_fitted = dict(super().__getstate__()), self._has_fit()
        for name in "_options", "_whitening", "_validated_count", "_annotations":
            attributes.pop(name, None)
        return {
            "version": serialization.PICKLE_VERSION,
            "parameters": attributes.pop("_settings"),
            "stream": serialization.encode_fit_state(attributes.pop("_stream", None)),
            "pending": attributes.pop("_is_pending", False),
            "fitted": is_fitted,
            "annotations": (
                self._decode_model().annotations if is_fitted else Annotations()
            )._asdict(),
            "attributes": attributes,  # the public ones, and those of `torch.nn.Module`
        }

    def __setstate__(self, state: serialization.State) -> None:
        if "version" not in state:
            state = legacy_states.upgrade_layer_state(state)
        serialization.validate_pickle_version(state)
        super().__setstate__(state["attributes"])
        self._set_parameters(state["parameters"])
        self._buffers.pop("folded_bias", None)  # which releases up to 0.2.0 stored
        if state["fitted"] and not self.components.is_meta:
            annotations = serialization.decode_annotations(state["annotations"])
            model = replace(self._decode_model(), annotations=annotations)
            self._set_buffers(model, self._encode_model(model, self.components.device, model.dtype))
        elif "resolved" not in self._buffers:  # which release 0.1.0 lacks
            self.register_buffer("resolved", torch.zeros_like(self.get_buffer("singular_values")))
        self._stream = serialization.decode_fit_state(state["stream"])
        self._is_pending = state["pending"]

    @entry_point
    def reset_parameters(self) -> None:
        """Discard the fit and the stream."""
        with get_lock(self):
            self._buffers.update(
                {key: torch.zeros_like(self.get_buffer(key)) for key in self._keys}
            )
            vars(self).update(_stream=None, _is_pending=False, _validated_count=None)
            self.fit_report_ = FitReport()

    @property
    def _keys(self) -> list[str]:
        """Those of the buffers of the fit. A subclass may have others."""
        return [key for key in self._buffers if key in layer_state.BUFFER_KEYS]

    def _set_parameters(self, parameters: dict[str, Any]) -> None:
        self._settings = settings = estimator.PCA(**parameters).get_params()
        self._options = create_options(settings)
        self._whitening = validate_whitening(settings["whiten"], settings["whiten_eps"])

    def _has_fit(self) -> bool:
        count = self.n_samples
        return not count.is_meta and (count is self._validated_count or bool(count.item()))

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
        if error := layer_state.find_rounding_error(self._buffers):
            raise InvalidStateError(f"This PCA layer cannot be used: {error}.")
        vars(self)["_validated_count"] = self.n_samples

    def _decode_model(self) -> Model:
        model = layer_state.decode_buffers(dict(self._buffers), self.components.dtype)
        details: dict[str, Any] = {}
        annotations, singular_values = self._annotations
        if np.array_equal(singular_values, model.host_vectors.singular_values):
            attempts = self.fit_report_.attempts
            details |= {"annotations": annotations, "report": self.fit_report_}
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
            dtype = ranges.select_working_dtype(
                model, backend, dtype or backend.get_float_dtype(bits)
            )
            return layer_state.encode_buffers(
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
            _annotations=(model.annotations, singular_values), _validated_count=buffers["n_samples"]
        )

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
            entries |= _checkpoints.encode_stream_entries(self._stream)
            destination.update({prefix + key: tensor for key, tensor in entries.items()})

    @entry_point
    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        # As the last pre-hook, the conversion sees what the caller's own hooks have renamed.
        hook = type(self)._convert_state_dict  # noqa: SLF001
        with get_lock(self), self.register_load_state_dict_pre_hook(hook):
            super()._load_from_state_dict(*arguments, **options)
            # Now, so that a compiled or captured call need not read the buffers.
            vars(self)["_validated_count"] = None
            is_valid = self._has_fit() and not layer_state.find_rounding_error(self._buffers)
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
            if name in (*self._keys, "folded_bias")
            or _checkpoints.STREAM_KEY_PATTERN.fullmatch(name)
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
        if error := layer_state.find_state_error(
            state, buffers, self._whitening, metadata.get("version") or 1
        ):
            raise ValueError(error)
        flags, entries = layer_state.read_flags(state), _checkpoints.select_stream_entries(state)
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
        stream = (
            _checkpoints.decode_stream_entries(entries, state, self._options, device)
            if entries
            else None
        )
        if is_fitted := bool(state["n_samples"].item()):
            dtype = torch.promote_types(state["components"].dtype, torch.float32)
            loaded = self._encode_model(layer_state.decode_buffers(state, dtype), device)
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

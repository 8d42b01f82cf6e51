"""The state of the layer: its buffers, its stream, and how both are stored and converted."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch

from pca_xp._backends.registry import get_backend
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.locks import get_lock
from pca_xp._core.options import validate_whitening
from pca_xp._core.report import FitReport
from pca_xp._estimator import layer_state, legacy_states, serialization
from pca_xp._estimator import pca as estimator
from pca_xp._estimator.arguments import create_options
from pca_xp._estimator.fit_state import FitState
from pca_xp._estimator.stream_tensors import STREAM_KEYS, decode_stream, encode_stream
from pca_xp._model import ranges
from pca_xp._model.model import Annotations, Model
from pca_xp._model.transforms import Shortcuts, select_shortcuts

_NAMES_KEY = "stream_names"


class StatefulModule(torch.nn.Module):
    """The stream is no buffer, so that DistributedDataParallel does not overwrite it."""

    _version = layer_state.STATE_DICT_VERSION  # PyTorch stores it in the metadata of `state_dict`
    components: torch.Tensor
    n_samples: torch.Tensor
    in_features: int
    fit_report_ = FitReport()
    _stream: FitState | None = None  # present while partial_fit can continue
    _is_pending = False  # whether the stream has rows that the buffers do not reflect
    _is_fitted = False
    # What `_set_buffers` knows on the host. The defaults suit buffers that a wrapper has copied.
    _shortcuts = Shortcuts(can_fold_mean=False, can_split=False)
    _magnitudes = ranges.ResultMagnitudes()
    _annotations = Annotations()
    _has_scale = True

    def __getstate__(self) -> serialization.State:
        attributes = dict(super().__getstate__())
        for name in "_options", "_whitening", "_shortcuts", "_magnitudes", "_has_scale":
            attributes.pop(name, None)
        return {
            "version": serialization.PICKLE_VERSION,
            "parameters": attributes.pop("_settings"),
            "stream": serialization.encode_fit_state(attributes.pop("_stream", None)),
            "pending": attributes.pop("_is_pending", False),
            "fitted": attributes.pop("_is_fitted", False),
            "annotations": attributes.pop("_annotations", Annotations())._asdict(),
            "attributes": attributes,  # the public ones, and those of `torch.nn.Module`
        }

    def __setstate__(self, state: serialization.State) -> None:
        if "version" not in state:
            state = legacy_states.upgrade_layer_state(state)
        serialization.validate_pickle_version(state)
        super().__setstate__(state["attributes"])
        self._set_parameters(state["parameters"])
        self._annotations = serialization.decode_annotations(state["annotations"])
        if state["fitted"] and not self.components.is_meta:
            self._set_buffers(self._decode_model(), self.components.device)
        elif "resolved" not in self._buffers:  # which release 0.1.0 lacks
            self.register_buffer("resolved", torch.zeros_like(self.get_buffer("singular_values")))
        self._stream = serialization.decode_fit_state(state["stream"])
        self._is_pending, self._is_fitted = state["pending"], state["fitted"]

    def reset_parameters(self) -> None:
        """Discard the fit and the stream."""
        with get_lock(self):
            for key, buffer in self._buffers.items():
                self._buffers[key] = torch.zeros_like(buffer)  # type: ignore[arg-type]
            self._stream, self._is_fitted, self._is_pending = None, False, False
            self.fit_report_ = FitReport()

    def _set_parameters(self, parameters: dict[str, Any]) -> None:
        self._settings = settings = estimator.PCA(**parameters).get_params()
        self._options = create_options(settings)
        self._whitening = validate_whitening(settings["whiten"], settings["whiten_eps"])

    def _update_buffers(self) -> None:
        """Decompose what `partial_fit` has accumulated, and keep the stream."""
        if not self._is_pending:
            return
        if torch.compiler.is_compiling():
            raise InvalidStateError("Call finalize() after partial_fit and before compiling.")
        with get_lock(self):
            if self._is_pending and self._stream is not None:
                self._set_model(self._stream.get_model())

    def _validate_fitted(self) -> None:
        self._update_buffers()
        if not self._is_fitted:
            # A wrapper such as DistributedDataParallel may have copied a fit into the buffers.
            if torch.compiler.is_compiling() or self.n_samples.is_meta or not self.n_samples.item():
                raise InvalidStateError(
                    "This PCA layer is not fitted. Call fit or partial_fit, or load a state_dict."
                )
            self._set_buffers(self._decode_model(), self.components.device)

    def _decode_model(self) -> Model:
        model = layer_state.decode_buffers(dict(self._buffers), self.components.dtype)
        attempts = self.fit_report_.attempts
        details = {
            "solver_name": attempts[-1].solver if attempts else "",
            "report": self.fit_report_,
        }
        if model.scale is None and self._options.standardize:
            vectors = model.host_vectors._replace(scale=model.host_vectors.mean_high * 0 + 1)
            details |= {"scale": self.get_buffer("scale"), "known_host_vectors": vectors}
        return replace(model, annotations=self._annotations, **details)  # type: ignore[arg-type]

    def _set_model(self, model: Model) -> Self:
        """Store a fit on this layer's device, or on that of the fit if the layer is on the CPU."""
        device = self.components.device
        if device.type in ("cpu", "meta"):
            is_tensor = isinstance(model.components, torch.Tensor)
            device = model.components.device if is_tensor else torch.get_default_device()
        self._set_buffers(model, device)
        self.fit_report_, self._is_pending = model.report, False
        return self

    def _set_buffers(
        self, model: Model, device: torch.device, dtype: torch.dtype | None = None
    ) -> None:
        backend = get_backend(torch.empty(0, device=device))
        is_float64 = model.backend.get_bits(model.dtype) == 64
        dtype = dtype or (backend.accumulation_dtype if is_float64 else self.components.dtype)
        with backend.enforce_full_precision(), torch.no_grad():
            model = model.convert_arrays(
                backend, ranges.select_working_dtype(model, backend, dtype)
            )
            shortcuts = select_shortcuts(model, self._whitening)
            buffers = layer_state.encode_buffers(
                model, self._whitening, fold_scale=shortcuts.can_fold_scale
            )
            magnitudes = ranges.estimate_result_magnitudes(model, self._whitening)
        self._buffers.update(buffers)
        vars(self).update(
            _shortcuts=shortcuts,
            _magnitudes=magnitudes,
            _annotations=model.annotations,
            _has_scale=model.scale is not None,
            _is_fitted=True,
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def convert_buffer(buffer: torch.Tensor) -> torch.Tensor:
            converted = fn(buffer)
            if converted.itemsize < 4:  # half precision holds neither a variance nor a component
                converted = torch.empty_like(buffer, device=converted.device)
            if converted is buffer:
                return buffer
            # `to_empty` returns uninitialized memory.
            return converted.zero_() if buffer.is_meta else converted.copy_(buffer)

        with get_lock(self):
            with suppress(InvalidStateError):  # with too few rows so far, there is no fit yet
                self._update_buffers()
            originals = dict(self._buffers)
            original = self.components
            super()._apply(convert_buffer, recurse)
            current = self.components
            if original.is_meta:
                self._is_fitted = self._is_fitted and current.is_meta
            elif self._is_fitted and current.dtype != original.dtype and not current.is_meta:
                # Rounding each buffer separately would lose the last digits of a large mean.
                model = layer_state.decode_buffers(originals, original.dtype)
                model = replace(model, annotations=self._annotations)
                self._set_buffers(model, current.device, current.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with get_lock(self):
            with suppress(InvalidStateError):
                self._update_buffers()
            super()._save_to_state_dict(destination, prefix, keep_vars)
            if self._stream is not None and self._stream.accumulator is not None:
                for key, array in encode_stream(self._stream.accumulator).items():
                    destination[prefix + key] = torch.from_numpy(array)
                if names := serialization.encode_feature_names(self._stream.feature_names):
                    text = list(json.dumps(names).encode())
                    destination[prefix + _NAMES_KEY] = torch.tensor(
                        text, dtype=torch.uint8, device="cpu"
                    )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load all of a fit or none of it, in its own precision."""
        buffers, version = dict(self._buffers), local_metadata.get("version") or 1
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        unexpected_keys += [
            prefix + key for key in state if key not in (*buffers, *STREAM_KEYS, _NAMES_KEY)
        ]
        required = [key for key in buffers if key != "resolved"]  # which version 1 lacks
        required += STREAM_KEYS if state.keys() & STREAM_KEYS else ()
        if absent_keys := [prefix + key for key in required if key not in state]:
            missing_keys += absent_keys
            return
        try:
            if error := layer_state.find_state_error(state, buffers, self._whitening, version):
                raise ValueError(error)
            with get_lock(self):
                self._load_state(state)
        except ValueError as cause:
            error_msgs.append(f"The PCA layer {prefix!r} cannot load this state: {cause}.")

    def _load_state(self, state: dict[str, torch.Tensor]) -> None:
        device = (state["components"] if self.components.is_meta else self.components).device
        stream = self._decode_stream(state, device) if "stream_counts" in state else None
        if is_fitted := bool(state["n_samples"].item()):
            dtype = torch.promote_types(state["components"].dtype, torch.float32)
            self._set_buffers(layer_state.decode_buffers(state, dtype), device)
        else:
            self.to_empty(device=device).reset_parameters()
        self._stream, self.fit_report_ = stream, FitReport()
        self._is_pending = stream is not None and not is_fitted

    def _decode_stream(self, state: dict[str, torch.Tensor], device: torch.device) -> FitState:
        arrays = {key: state[key].double().numpy(force=True) for key in STREAM_KEYS}
        is_cast = state["stream_scatter"].dtype != torch.float64
        if is_cast or len(arrays["stream_shift"]) != self.in_features:
            raise ValueError("its stream was cast or resized. Call finalize() before that")
        if state["singular_values"].any():
            is_centered = bool(state["shift"].any()) if arrays["stream_shift"].any() else None
            saved = {"standardize": bool((state["scale"] != 1).any()), "center": is_centered}
            for name, value in saved.items():
                if value not in (None, getattr(self._options, name)):
                    raise ValueError(
                        f"its stream has {name}={value}. Create the layer with the same"
                    )
        names = json.loads(bytes(state[_NAMES_KEY].tolist())) if _NAMES_KEY in state else None
        backend = get_backend(torch.empty(0, device=device))
        accumulator = decode_stream(arrays, backend, self._options)
        return FitState(
            self.in_features, serialization.decode_feature_names(names), None, accumulator
        )

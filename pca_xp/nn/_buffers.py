"""The buffers of `pca_xp.nn.PCA`, which are its `state_dict`, and the maps that they define.

The keys never change. A map depends on the buffers alone, because wrappers and checkpoints write
into them.
"""

import json
import math
import re
from collections.abc import Mapping
from enum import IntFlag
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from pca_xp._backends.arrays import AffineTransform, Array, Preprocessing
from pca_xp._backends.registry import find_dense_backend, get_backend
from pca_xp._backends.torch_autograd import is_plain_tensor
from pca_xp._core.options import Options, Whitening
from pca_xp._data.dense import DenseSource
from pca_xp._data.source import TransformVariants
from pca_xp._fit.state import FitState
from pca_xp._model.diagnostics import create_subtraction
from pca_xp._model.model import HostVectors, Model, add_significance_mask
from pca_xp._model.transforms import (
    apply_to_few_rows,
    create_forward_transform,
    create_inverse_transform,
    fold_mean_into_bias,
    select_optimizations,
)
from pca_xp._storage.records import (
    MODEL_VECTOR_KEYS,
    STREAM_KEYS,
    decode_feature_names,
    decode_model,
    decode_stream,
    encode_feature_names,
    encode_stream,
)
from pca_xp.distributed import get_rank_among_several

STATE_DICT_VERSION = 3
_WHITENING_KINDS = False, True, "zca"
# The keys of the fields of each `AffineTransform`. A layer has "then" only for a low-rank ZCA.
TRANSFORM_KEYS = {
    "forward": ("shift", "matrix", "then", "bias"),
    "inverse": ("", "inverse_matrix", "inverse_then", "inverse_bias"),
}
_NAMES_KEY = "stream_names"
# From this size on, a pass over the input takes longer than finding out whether it is needed.
_MIN_INSPECTED_ELEMENTS = 1 << 20


BUFFER_KEYS = {
    *("components", "n_samples", "floor", "whitening", *MODEL_VECTOR_KEYS),
    *(key for keys in TRANSFORM_KEYS.values() for key in keys if key),
}


class StateFlags(IntFlag):
    """What the first entry of "whitening" adds to the index of the kind of whitening.

    `torch.distributed.checkpoint` loads only the keys that a new layer has, in that layer's dtype,
    so only an entry that always exists can reveal what it has dropped.
    """

    FLOAT64 = 4
    STREAM = 8
    PENDING_ROWS = 16  # of the stream, which the buffers do not reflect yet


def read_flags(buffers: Mapping[str, Array]) -> StateFlags:
    return StateFlags(int(buffers["whitening"][0]) & ~3)


def divides_by_scale(is_standardized: bool, bits: int) -> bool:
    """Return whether "matrix" omits the scale, whose reciprocal could overflow float64."""
    return is_standardized and bits == 64


def encode_buffers(
    model: Model, whitening: Whitening, *, is_standardized: bool
) -> dict[str, Array]:
    """Return new tensors for a model of tensors."""
    with model.backend.enforce_full_precision():
        model, bits = add_significance_mask(model), model.backend.get_bits(model.dtype)
        fold_scale = not divides_by_scale(is_standardized, bits)
        transforms: dict[str, AffineTransform] = {
            "forward": create_forward_transform(model, whitening, fold_scale=fold_scale),
            "inverse": create_inverse_transform(model, whitening),
        }
        kind, sqrt_eps = _encode_whitening(whitening)
        create_tensor = model.discarded_norm.new_tensor
        buffers = {
            "components": model.components,
            **{key: getattr(model, field) for key, field in MODEL_VECTOR_KEYS.items()},
            "n_samples": create_tensor(float(model.weight_sum)),
            "floor": create_tensor(model.floor),
            "whitening": create_tensor([kind + StateFlags.FLOAT64 * (bits == 64), sqrt_eps]),
        }
        if model.scale is None:
            buffers["scale"] = model.mean_high.new_ones(model.mean_high.shape)
        if model.max_whitening_count is not None:
            buffers["resolved"][..., model.max_whitening_count :] = -1
        for name, keys in TRANSFORM_KEYS.items():
            buffers |= {key: a for key, a in zip(keys, transforms[name], strict=False) if key}
        return {k: b.detach().contiguous().clone() for k, b in buffers.items() if b is not None}


def create_placeholder_model(component_count: int, feature_count: int) -> Model:
    """Return a NumPy model with the shapes of a fit, but meaningless values."""
    row, components = np.ones(feature_count), np.broadcast_to(0.0, (component_count, feature_count))
    vectors = HostVectors(
        mean_high=row,
        mean_low=row,
        scale=row,
        singular_values=np.ones(component_count),
        discarded_norm=np.ones(1),
    )
    return Model.create(components, vectors, weight_sum=np.array(2.0), floor=0)


def decode_buffers(buffers: Mapping[str, Array], dtype: object) -> Model:
    keys = MODEL_VECTOR_KEYS.keys() & buffers.keys()  # version 1 lacks "resolved"
    vectors = {key: buffers[key].to(dtype).numpy(force=True)[0] for key in keys}
    if (vectors["scale"] == 1).all():
        del vectors["scale"]
    is_unknown = vectors.get("resolved", np.zeros(1)) < 0
    record = {
        "components": buffers["components"].to(dtype),
        "vectors": vectors,
        "n_samples": buffers["n_samples"].item(),
        "floor": buffers["floor"].item(),
        "max_whitening_count": int(is_unknown.argmax()) if is_unknown.any() else None,
    }
    return decode_model(record)


def find_state_error(
    state: Mapping[str, Array], buffers: Mapping[str, Array], whitening: Whitening, version: int
) -> str | None:
    """Return why a layer with these `buffers` cannot load `state`, or None if it can."""
    if version > STATE_DICT_VERSION:
        return (
            f"it has version {version}, but this release reads {STATE_DICT_VERSION}. Upgrade pca-xp"
        )
    for key, buffer in buffers.items():
        if key in state and state[key].shape != buffer.shape:
            return (
                f"{key} has the shape {tuple(state[key].shape)}, not {tuple(buffer.shape)}. "
                "Create the layer with the sizes that it was saved with"
            )
        if key in state and not state[key].isfinite().all():
            return f"{key} is not finite. Save the state without casting it to half precision"
    (kind, sqrt_eps) = state["whitening"].tolist()
    (layer_kind, layer_sqrt_eps) = _encode_whitening(whitening)
    kind = int(kind) & 3
    is_same = kind == layer_kind and math.isclose(sqrt_eps, layer_sqrt_eps, rel_tol=0.01)
    if state["n_samples"].item() and not is_same:
        settings = f"whiten={_WHITENING_KINDS[kind]!r}, whiten_eps={sqrt_eps**2:.3g}"
        return f"it was saved with {settings}. Create the layer with the same"
    return find_rounding_error(state)


def find_rounding_error(buffers: Mapping[str, Array]) -> str | None:
    if StateFlags.FLOAT64 in read_flags(buffers) and buffers["components"].itemsize < 8:
        return (
            f"its float64 fit was rounded to {buffers['components'].dtype}. Load it into a layer "
            "with dtype=torch.float64; float() then converts it without losing the mean"
        )
    return None


def _encode_whitening(whitening: Whitening) -> list[float]:
    return [_WHITENING_KINDS.index(whitening.kind), whitening.eps**0.5]


# A distributed checkpoint keeps one tensor for each key, so each rank has keys of its own.
STREAM_KEY_PATTERN = re.compile(rf"({'|'.join((*STREAM_KEYS, _NAMES_KEY))})(_rank\d+)?")

type Entries = dict[str, torch.Tensor]


def get_rank_suffix() -> str:
    rank = get_rank_among_several()
    return "" if rank is None else f"_rank{rank}"


def encode_stream_entries(stream: FitState) -> Entries:
    assert stream.accumulator is not None
    entries = {key: torch.from_numpy(x) for key, x in encode_stream(stream.accumulator).items()}
    if names := encode_feature_names(stream.feature_names):
        text = list(json.dumps(names).encode())
        entries[_NAMES_KEY] = torch.tensor(text, dtype=torch.uint8, device="cpu")
    return {key + get_rank_suffix(): tensor for key, tensor in entries.items()}


def select_stream_entries(state: Mapping[str, torch.Tensor]) -> Entries:
    """Return the entries of the stream that this process continues, without their suffix."""
    streams: dict[str, Entries] = {}
    for match in filter(None, map(STREAM_KEY_PATTERN.fullmatch, state)):
        streams.setdefault(match[2] or "", {})[match[1]] = state[match[0]]
    own_suffix = get_rank_suffix()
    if entries := streams.get(own_suffix) or streams.get(""):
        return entries
    if len(streams) > (0 if own_suffix else 1):
        raise ValueError(
            f"it has the stream of {', '.join(suffix[1:] for suffix in streams)}, which is not "
            "this process. Load the checkpoint of each rank on that rank, or call "
            "finalize(process_group=...) before saving"
        )
    return next(iter(streams.values()), {})


def decode_stream_entries(
    entries: Entries, state: Mapping[str, torch.Tensor], options: Options, device: torch.device
) -> FitState:
    """Return the stream of a layer whose buffers are `state`. Raises ValueError."""
    arrays = {key: entries[key].double().numpy(force=True) for key in STREAM_KEYS}
    feature_count = state["components"].shape[-1]
    if (
        entries["stream_scatter"].dtype != torch.float64
        or len(arrays["stream_shift"]) != feature_count
    ):
        raise ValueError("its stream was cast or resized. Call finalize() before that")
    if state["singular_values"].any():
        is_centered = bool(state["shift"].any()) if arrays["stream_shift"].any() else None
        saved = {"standardize": bool((state["scale"] != 1).any()), "center": is_centered}
        for name, value in saved.items():
            if value not in (None, getattr(options, name)):
                raise ValueError(f"its stream has {name}={value}. Create the layer with the same")
    names = json.loads(bytes(entries[_NAMES_KEY].tolist())) if _NAMES_KEY in entries else None
    accumulator = decode_stream(arrays, get_backend(torch.empty(0, device=device)), options)
    return FitState(
        feature_count=feature_count,
        feature_names=decode_feature_names(names),
        accumulator=accumulator,
    )


type MapName = Literal["forward", "inverse", "residuals"]


class BufferMap(NamedTuple):
    """One of the maps that the buffers of a fitted layer define."""

    name: MapName
    buffers: Mapping[str, Any]
    whitening: Whitening
    is_standardized: bool
    indices: list[int] | None = None  # of the only components that "residuals" subtracts

    def map_few_samples(self, x: Any) -> torch.Tensor | None:
        """Return the result for a small input that needs no conversion; otherwise None."""
        if self.name == "residuals" or not isinstance(x, torch.Tensor):
            return None
        backend = x.itemsize >= 4 and not x.is_nested and find_dense_backend(x)
        return apply_to_few_rows(backend, x, self._get_transform()) if backend else None

    def map_samples(self, x: torch.Tensor, dim: int, *, is_traced: bool) -> torch.Tensor:
        """Map the axis `dim` of `x`, whose length has been validated."""
        own_dtype, is_last = self.buffers["components"].dtype, dim in (-1, x.ndim - 1)
        result_dtype = x.dtype if x.is_floating_point() else own_dtype
        dtype = torch.promote_types(result_dtype, own_dtype)
        if x.itemsize >= 4 and not x.is_floating_point() and x.device.type != "mps":
            dtype = torch.float64  # which long integers need, whatever the buffers are
        rows = x if is_last else x.movedim(dim, -1)
        if is_traced:
            result = self._trace_rows(rows, dtype).to(result_dtype)
        else:
            matrix = rows if rows.ndim == 2 else rows.reshape(-1, rows.shape[-1])
            source = DenseSource(matrix, get_backend(x))
            compute = self._compute_residuals if self.name == "residuals" else self._transform_rows
            with source.backend.enforce_full_precision():
                result = compute(source, dtype, result_dtype)
                source.validate_result(result)
            if rows.ndim != 2:
                result = result.reshape(*rows.shape[:-1], result.shape[-1])
        return (result if is_last else result.movedim(-1, dim)).contiguous()

    def _trace_rows(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        from pca_xp._backends import torch_tracing  # which imports the compiler

        def compute_result(dtype: torch.dtype) -> torch.Tensor:
            if self.name != "residuals":
                transform = _cast_transform(self._get_transform(), dtype)
                return torch_tracing.trace_affine_transform(rows, transform)
            projection = self._get_projection(dtype)
            subtract = create_subtraction(torch_tracing.OPS, *projection, self.indices)
            return subtract(rows).reshape(rows.shape)

        return torch_tracing.trace_at_full_precision(compute_result, rows, dtype)

    def _compute_residuals(
        self, source: DenseSource, dtype: torch.dtype, result_dtype: torch.dtype
    ) -> torch.Tensor:
        backend, (preprocessing, components) = source.backend, self._get_projection(dtype)
        if self._has_small_mean(source):  # then `mean_low` is negligible, and the scale is readable
            scale = None if (self.buffers["scale"] == 1).all() else preprocessing.scale
            preprocessing = Preprocessing(preprocessing.mean_high, scale=scale)
        subtract = create_subtraction(backend, preprocessing, components, self.indices)
        component_count, feature_count = components.shape
        return source.map_blocks(
            lambda rows: backend.cast(subtract(rows), result_dtype),
            feature_count,
            8 * component_count,
        )

    def _transform_rows(
        self, source: DenseSource, dtype: torch.dtype, result_dtype: torch.dtype
    ) -> torch.Tensor:
        portable = exact = _cast_transform(self._get_transform(), dtype)
        if self.name == "forward" and exact.scale is None and self._has_small_mean(source):
            portable = fold_mean_into_bias(source.backend, exact)
        # Whether whitening magnifies the error of 16-bit terms too much depends on the buffers.
        can_split = self.name == "inverse" or not self.whitening.kind
        variants = TransformVariants(portable, exact if can_split else None)
        return source.map_transform(*source.select_transform_kernels(variants), result_dtype)

    def _has_small_mean(self, source: DenseSource) -> bool:
        """Return whether the mean may be subtracted last. False where the test costs too much."""
        if source.backend.cost_model.read_seconds or source.array.numel() < _MIN_INSPECTED_ELEMENTS:
            return False
        if not all(is_plain_tensor(buffer) for buffer in self.buffers.values()):
            return False
        model = decode_buffers(self.buffers, self.buffers["components"].dtype)
        return select_optimizations(model, self.whitening).can_fold_mean

    def _get_transform(self) -> AffineTransform:
        buffers = self.buffers
        mean_key, matrix_key, second_key, bias_key = TRANSFORM_KEYS[self.name]
        mean, matrix, scale = buffers.get(mean_key), buffers[matrix_key], None
        if self.is_standardized and mean_key and divides_by_scale(True, 8 * matrix.itemsize):
            scale = buffers["scale"]
        return AffineTransform(
            mean, matrix, second_factor=buffers.get(second_key), bias=buffers[bias_key], scale=scale
        )

    def _get_projection(self, dtype: torch.dtype) -> tuple[Preprocessing, torch.Tensor]:
        keys = "shift", "offset", "scale", "components"
        mean_high, mean_low, scale, components = (self.buffers[key].to(dtype) for key in keys)
        return Preprocessing(mean_high, mean_low, scale), components


def _cast_transform(transform: AffineTransform, dtype: torch.dtype) -> AffineTransform:
    return AffineTransform(
        *[x if x is None or x.dtype == dtype else x.to(dtype) for x in transform]
    )

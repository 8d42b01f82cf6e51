"""The buffers of `pca_xp.nn.PCA`, which are its `state_dict`. The keys never change."""

import json
import math
import re
from collections.abc import Mapping
from enum import IntFlag

import numpy as np
import torch

from pca_xp._backends.arrays import AffineTransform, Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.options import Options, Whitening
from pca_xp._fit.state import FitState
from pca_xp._model.model import HostVectors, Model, add_significance_mask
from pca_xp._model.transforms import create_forward_transform, create_inverse_transform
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

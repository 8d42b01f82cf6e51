"""The entries of a layer's `state_dict` that are not buffers: those of an open stream."""

import json
import re
from collections.abc import Mapping

import torch

from pca_xp._backends.registry import get_backend
from pca_xp._core.options import Options
from pca_xp._estimator import serialization
from pca_xp._estimator.fit_state import FitState
from pca_xp._estimator.stream_tensors import STREAM_KEYS, decode_stream, encode_stream
from pca_xp.distributed import get_rank_among_several

_NAMES_KEY = "stream_names"
# A distributed checkpoint keeps one tensor for each key, so each rank has keys of its own.
STREAM_KEY_PATTERN = re.compile(rf"({'|'.join((*STREAM_KEYS, _NAMES_KEY))})(_rank\d+)?")

type Entries = dict[str, torch.Tensor]


def get_rank_suffix() -> str:
    rank = get_rank_among_several()
    return "" if rank is None else f"_rank{rank}"


def encode_stream_entries(stream: FitState) -> Entries:
    assert stream.accumulator is not None
    entries = {key: torch.from_numpy(x) for key, x in encode_stream(stream.accumulator).items()}
    if names := serialization.encode_feature_names(stream.feature_names):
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
    return FitState(feature_count, serialization.decode_feature_names(names), None, accumulator)

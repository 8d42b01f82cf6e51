"""Applying the buffers to the samples of a tensor, eagerly or under a compiler.

The result depends on the buffers alone, because wrappers and checkpoints write into them.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from pca_xp._backends.arrays import AffineTransform, Preprocessing
from pca_xp._backends.registry import find_dense_backend, get_backend
from pca_xp._backends.torch_autograd import is_plain_tensor
from pca_xp._core.options import Whitening
from pca_xp._data.dense import DenseSource
from pca_xp._data.source import TransformVariants
from pca_xp._model.diagnostics import create_subtraction
from pca_xp._model.transforms import apply_to_few_rows, fold_mean_into_bias, select_optimizations
from pca_xp.nn._buffers import TRANSFORM_KEYS, decode_buffers, divides_by_scale

# From this size on, a pass over the input takes longer than finding out whether it is needed.
_MIN_INSPECTED_ELEMENTS = 1 << 20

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

"""Applying the buffers to the samples of a tensor, eagerly or under a compiler."""

import functools
from contextlib import nullcontext
from typing import Any

import torch

from pca_xp._backends.preprocessing import AffineTransform, Preprocessing
from pca_xp._backends.registry import find_dense_backend, get_backend
from pca_xp._backends.selection import get_fast_kernels
from pca_xp._core.locks import get_lock
from pca_xp._data.dense import DenseSource
from pca_xp._data.local import TransformVariants
from pca_xp._estimator import layer_state
from pca_xp._model.diagnostics import subtract_reconstruction
from pca_xp._model.ranges import validate_result, validate_result_dtype
from pca_xp._model.transforms import apply_to_few_rows
from pca_xp.nn._batches import validate_feature_axis
from pca_xp.nn._state import StatefulModule


class MappingModule(StatefulModule):
    dim: int
    n_components: int

    def _map_samples(self, x: torch.Tensor, length: int, name: str) -> torch.Tensor:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if not is_traced and (result := self._map_few_samples(x, name)) is not None:
            return result
        # While a stream is open, another thread may replace the buffers.
        with nullcontext() if is_traced or self._stream is None else get_lock(self):
            self._validate_fitted()
            if not isinstance(x, torch.Tensor) or x.is_complex():
                kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
                raise TypeError(f"The input is of type {kind}. Pass a tensor of real numbers.")
            validate_feature_axis(x.shape, self.dim, length)
            own_dtype, is_last = self.components.dtype, self.dim in (-1, x.ndim - 1)
            result_dtype = x.dtype if x.is_floating_point() else own_dtype
            dtype, rows = (
                torch.promote_types(result_dtype, own_dtype),
                x if is_last else x.movedim(self.dim, -1),
            )
            if x.itemsize >= 4 and not x.is_floating_point() and x.device.type != "mps":
                dtype = torch.float64  # which long integers need, whatever the buffers are
            magnitudes, is_inverse = self._magnitudes, name == "inverse"
            if result_dtype != own_dtype:
                validate_result_dtype(magnitudes, result_dtype, is_inverse=is_inverse)
            if is_traced:
                result = self._trace_rows(rows, name, dtype).to(result_dtype)
            else:
                source = DenseSource(
                    rows if rows.ndim == 2 else rows.reshape(-1, length), get_backend(x)
                )
                with source.backend.enforce_full_precision():
                    result = self._compute_rows(source, name, dtype, result_dtype)
                    validate_result(source, result, lambda: magnitudes, is_inverse=is_inverse)
                if rows.ndim != 2:
                    result = result.reshape(*rows.shape[:-1], result.shape[-1])
            return (result if is_last else result.movedim(-1, self.dim)).contiguous()

    def _map_few_samples(self, x: Any, name: str) -> torch.Tensor | None:
        """Return the result for a small input that needs no conversion; otherwise None."""
        is_ready = self._is_fitted and self._stream is None and self.dim == -1
        if not is_ready or name == "residuals" or not (backend := find_dense_backend(x)):
            return None
        return apply_to_few_rows(backend, x, self._select_transform(name, None))

    def _trace_rows(self, rows: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        from pca_xp._backends import torch_tracing  # which imports the compiler

        def compute_result(dtype: torch.dtype) -> torch.Tensor:
            if name == "residuals":
                residuals = subtract_reconstruction(
                    torch_tracing.OPS, *self._get_projection(dtype), rows
                )
                return residuals.reshape(rows.shape)
            return torch_tracing.trace_affine_transform(rows, self._select_transform(name, dtype))

        return torch_tracing.trace_at_full_precision(compute_result, rows, dtype)

    def _compute_rows(
        self, source: DenseSource, name: str, dtype: torch.dtype, result_dtype: torch.dtype
    ) -> torch.Tensor:
        backend = source.backend
        if name == "residuals":
            subtract = functools.partial(
                subtract_reconstruction, backend, *self._get_projection(dtype)
            )
            return source.map_blocks(
                lambda rows: backend.cast(subtract(rows), result_dtype),
                self.in_features,
                8 * self.n_components,
            )
        can_split = self._shortcuts.can_split and get_fast_kernels(backend)
        split = self._get_transform(name, dtype) if can_split else None
        kernels, transform = source.select_transform_kernels(
            TransformVariants(self._select_transform(name, dtype), split)
        )
        return source.map_transform(kernels, transform, result_dtype)

    def _select_transform(self, name: str, dtype: torch.dtype | None) -> AffineTransform:
        is_folded = name == "forward" and self._shortcuts.can_fold_mean
        return self._get_transform("folded" if is_folded else name, dtype)

    def _get_transform(self, name: str, dtype: torch.dtype | None) -> AffineTransform:
        is_divided = name == "forward" and not self._shortcuts.can_fold_scale
        keys = *layer_state.TRANSFORM_KEYS[name], "scale" if is_divided else None
        return AffineTransform(*self._get_buffers(keys, dtype))

    def _get_projection(self, dtype: torch.dtype) -> tuple[Preprocessing, torch.Tensor]:
        offset_key = None if self._shortcuts.can_fold_mean else "offset"  # which is then negligible
        keys = "shift", offset_key, "scale" if self._has_scale else None, "components"
        *terms, components = self._get_buffers(keys, dtype)
        return Preprocessing(*terms), components

    def _get_buffers(self, keys: tuple[str | None, ...], dtype: torch.dtype | None) -> list[Any]:
        """Return the buffers of `keys` in `dtype`. None keeps their own."""
        buffers = list(map(self._buffers.get, keys))  # type: ignore[arg-type]
        if dtype is None:
            return buffers
        return [b if b is None or b.dtype == dtype else b.to(dtype) for b in buffers]

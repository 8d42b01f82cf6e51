"""Applying the buffers to the samples of a tensor, eagerly or under a compiler.

The result depends on the buffers alone, because wrappers and checkpoints write into them.
"""

import functools
from contextlib import nullcontext
from typing import Any

import torch

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import AffineTransform, Preprocessing
from pca_xp._backends.registry import find_dense_backend, get_backend
from pca_xp._backends.torch_guards import is_plain_tensor
from pca_xp._core.locks import get_lock
from pca_xp._data.dense import DenseSource
from pca_xp._data.local import TransformVariants
from pca_xp._data.validation import validate_not_nested
from pca_xp._estimator import layer_state
from pca_xp._model.diagnostics import subtract_reconstruction
from pca_xp._model.transforms import apply_to_few_rows, select_shortcuts
from pca_xp.nn._batches import validate_feature_axis
from pca_xp.nn._state import StatefulModule

# From this size on, a pass over the input takes longer than finding out whether it is needed.
_MIN_INSPECTED_ELEMENTS = 1 << 20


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
            validate_not_nested(x)
            validate_feature_axis(x.shape, self.dim, length)
            own_dtype, is_last = self.components.dtype, self.dim in (-1, x.ndim - 1)
            result_dtype = x.dtype if x.is_floating_point() else own_dtype
            dtype = torch.promote_types(result_dtype, own_dtype)
            if x.itemsize >= 4 and not x.is_floating_point() and x.device.type != "mps":
                dtype = torch.float64  # which long integers need, whatever the buffers are
            rows = x if is_last else x.movedim(self.dim, -1)
            if is_traced:
                result = self._trace_rows(rows, name, dtype).to(result_dtype)
            else:
                matrix = rows if rows.ndim == 2 else rows.reshape(-1, length)
                source = DenseSource(matrix, get_backend(x))
                with source.backend.enforce_full_precision():
                    result = self._compute_rows(source, name, dtype, result_dtype)
                    source.validate_result(result)
                if rows.ndim != 2:
                    result = result.reshape(*rows.shape[:-1], result.shape[-1])
            return (result if is_last else result.movedim(-1, self.dim)).contiguous()

    def _map_few_samples(self, x: Any, name: str) -> torch.Tensor | None:
        """Return the result for a small input that needs no conversion; otherwise None."""
        is_ready = self._validated_count is self._buffers["n_samples"] and self._stream is None
        if not is_ready or self.dim != -1 or name == "residuals" or not isinstance(x, torch.Tensor):
            return None
        backend = x.itemsize >= 4 and not x.is_nested and find_dense_backend(x)
        return apply_to_few_rows(backend, x, self._get_transform(name)) if backend else None

    def _trace_rows(self, rows: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        from pca_xp._backends import torch_tracing  # which imports the compiler

        def compute_result(dtype: torch.dtype) -> torch.Tensor:
            if name == "residuals":
                *terms, components = _cast_tensors(self._get_projection(), dtype)
                subtract = functools.partial(subtract_reconstruction, torch_tracing.OPS)
                return subtract(Preprocessing(*terms), components, rows).reshape(rows.shape)
            transform = AffineTransform(*_cast_tensors(self._get_transform(name), dtype))
            return torch_tracing.trace_affine_transform(rows, transform)

        return torch_tracing.trace_at_full_precision(compute_result, rows, dtype)

    def _compute_rows(
        self, source: DenseSource, name: str, dtype: torch.dtype, result_dtype: torch.dtype
    ) -> torch.Tensor:
        backend = source.backend
        has_small_mean = name != "inverse" and self._has_small_mean(backend, source.array)
        if name == "residuals":
            mean_high, mean_low, scale, components = _cast_tensors(self._get_projection(), dtype)
            if has_small_mean:  # then the second term is negligible, and the buffers are readable
                mean_low, scale = None, None if (scale == 1).all() else scale
            preprocessing = Preprocessing(mean_high, mean_low, scale)
            subtract = functools.partial(
                subtract_reconstruction, backend, preprocessing, components
            )
            return source.map_blocks(
                lambda rows: backend.cast(subtract(rows), result_dtype),
                self.in_features,
                8 * self.n_components,
            )
        portable = exact = AffineTransform(*_cast_tensors(self._get_transform(name), dtype))
        if has_small_mean and exact.scale is None:
            folded_mean = backend.matmul(exact.mean, exact.matrix)
            if exact.second_factor is not None:
                folded_mean = backend.matmul(folded_mean, exact.second_factor)
            portable = exact._replace(mean=None, bias=exact.bias - folded_mean)
        # Whether whitening magnifies the error of 16-bit terms too much depends on the buffers.
        can_split = name == "inverse" or not self._whitening.kind
        variants = TransformVariants(portable, exact if can_split else None)
        return source.map_transform(*source.select_transform_kernels(variants), result_dtype)

    def _has_small_mean(self, backend: Backend, x: torch.Tensor) -> bool:
        """Return whether the mean may be subtracted last. False where the test costs too much."""
        if backend.cost_model.read_seconds or x.numel() < _MIN_INSPECTED_ELEMENTS:
            return False
        if not all(is_plain_tensor(buffer) for buffer in self._buffers.values()):
            return False
        return select_shortcuts(self._decode_model(), self._whitening).can_fold_mean

    def _get_transform(self, name: str) -> AffineTransform:
        mean, matrix, second_factor, bias = map(self._buffers.get, layer_state.TRANSFORM_KEYS[name])  # type: ignore[arg-type]
        assert matrix is not None
        is_divided = name == "forward" and layer_state.divides_by_scale(
            self._options.standardize, 8 * matrix.itemsize
        )
        scale = self._buffers["scale"] if is_divided else None
        return AffineTransform(mean, matrix, second_factor, bias, scale)

    def _get_projection(self) -> list[Any]:
        return [self._buffers[key] for key in ("shift", "offset", "scale", "components")]


def _cast_tensors(tensors: Any, dtype: torch.dtype) -> list[Any]:
    return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]

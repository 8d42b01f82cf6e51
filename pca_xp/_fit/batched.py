"""Independent fits of an array of shape (..., n, d), a few blocks of matrices at a time."""

import math
import operator
from collections.abc import Callable

from pca_xp._core.errors import NonFiniteError
from pca_xp._core.slicing import split_range
from pca_xp._data.dense import DenseSource
from pca_xp._data.validation import validate_row_count
from pca_xp._model.model import Model, concatenate_batches

MAX_BATCH_SIZE = 8192  # the batched routines of cuSOLVER fail above about 32,000 matrices
_MAX_WORKSPACE_BYTES = 1_200_000_000


def fit_batches(source: DenseSource, fit_part: Callable[[DenseSource], Model]) -> Model:
    backend = source.backend
    *batch_shape, row_count, feature_count = source.shape
    batch_size = math.prod(batch_shape)
    if not batch_size:
        raise ValueError(
            f"X has the shape {source.shape}, an empty batch. Pass at least one matrix."
        )
    matrices = backend.xp.reshape(source.array, (batch_size, row_count, feature_count))
    model = backend.cost_model
    part_size = min(
        model.block_bytes // max(2 * row_count * feature_count, 1),
        _MAX_WORKSPACE_BYTES // max(model.batched_eigh_workspace_bytes, 1),
    )
    weights = source.weights
    validate_row_count(source.positive_weight_row_count, source.weight_sum)

    def select_part(indices: slice) -> DenseSource:
        part = source.replace_array(matrices[indices, ...])
        if weights is None or weights.ndim == 1:
            return part
        return part.attach_weights(backend.xp.reshape(weights, (-1, row_count))[indices, ...])

    try:
        models = backend.reduce_blocks(
            lambda indices: [fit_part(select_part(indices))],
            split_range(batch_size, min(max(part_size, 1), MAX_BATCH_SIZE)),
            operator.iadd,
        )
    except NonFiniteError:
        source.validate_finite()  # a part knows only its own indices
        raise
    return concatenate_batches(models, tuple(batch_shape))

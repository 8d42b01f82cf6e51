"""The truncated singular value decomposition: an uncentered fit, and its left singular vectors."""

from dataclasses import replace
from typing import Any, NamedTuple

from pca_xp._backends.arrays import Array
from pca_xp._core.entry import entry_point
from pca_xp._core.errors import NonFiniteError
from pca_xp._core.options import validate_integer
from pca_xp._data.dispatch import create_source, create_training_source, is_dask_array
from pca_xp._data.frames import extract_values_and_names
from pca_xp._estimator.arguments import is_batch_iterable
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.rows import RowMapper
from pca_xp._model.transforms import compute_left_vectors, multiply_components


class SVDResult(NamedTuple):
    """The result of `pca_xp.svd`. `U * S[..., None, :] @ Vh` is the best approximation of rank k.

    Attributes
    ----------
    U : array of shape (..., m, k)
        The left singular vectors, as orthonormal columns.
    S : array of shape (..., k)
        The singular values, in descending order.
    Vh : array of shape (..., k, n)
        The right singular vectors, as orthonormal rows. The largest entry of each is positive.
    """

    U: Array
    S: Array
    Vh: Array


@entry_point
def svd(A: Any, k: int, *, device: Any = None) -> SVDResult:
    """Return the `k` largest singular values of `A`, and their singular vectors.

    `S` and `Vh` have the accuracy guarantee of `PCA(k, center=False)`. If `A` is a dense tensor
    that requires grad, all three results have first derivatives in reverse mode.

    Parameters
    ----------
    A : array of shape (..., m, n)
        A real matrix in any container that `PCA.fit` can read repeatedly, such as a sparse matrix
        or a memory map. A dense array may have leading batch axes.
    k : int
        The number of singular values, from 1 to min(m, n). It may exceed the rank of `A`.
    device : str or None, default None
        The device that computes, as in `PCA`. None computes where `A` is.

    Returns
    -------
    SVDResult
        The named tuple `(U, S, Vh)` of dense arrays, in the library and on the device of `A`. They
        are float64 if `A` has float64 values or 32- or 64-bit integers, or if `S` is above 1e34 or
        near 1e-31 and below. Otherwise they are float32, also for half precision.

    Raises
    ------
    ValueError
        If `k` is out of range, or `A` has fewer than two axes, or complex or non-finite values.
    TypeError
        If `A` is an iterable of batches.
    MemoryError
        If the solver does not fit on the device.

    Examples
    --------
    >>> import numpy as np
    >>> U, S, Vh = svd(np.array([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]]), 1)
    >>> S, (U * S @ Vh).round(6) + 0
    (array([4.]), array([[ 0.,  0.], [ 0., -4.], [ 0.,  0.]]))
    """
    validate_integer("k", k, 1)
    if is_batch_iterable(A):
        raise TypeError(
            f"A is an iterable of matrices ({type(A).__name__}), but svd reads one array twice. "
            "Concatenate or stack the matrices, or call PCA(k, center=False).fit(A) for S and Vh."
        )
    values, _ = extract_values_and_names(A)
    *batch_shape, _, column_count = create_source(values).known_shape
    source = create_training_source(values, is_batched=bool(batch_shape))
    if k > min(row_count := source.traits.row_count, column_count):
        raise ValueError(
            f"k={k} exceeds the size of A, which has {row_count} rows and {column_count} columns. "
            f"Pass k <= {min(row_count, column_count)}."
        )
    pca = PCA(k, center=False, batched=bool(batch_shape), device=device)
    try:
        # A fit requires weights that sum to more than 1. A weight of 4 doubles S exactly.
        state = pca.fit(values, sample_weight=[4.0] if row_count == 1 else None).fit_state_
    except NonFiniteError as error:
        raise ValueError(
            f"A contains {'NaN' if error.is_nan else 'infinity'} at the index {error.index}. "
            "An SVD requires finite values: replace that entry."
        ) from None
    model = state.get_model()
    if row_count == 1:
        model = replace(model, singular_values=model.singular_values / 2)
    images = RowMapper(state, device, requested_format="default").map_source(
        multiply_components, source
    )
    with model.backend.enforce_full_precision():
        left = compute_left_vectors(model, images.compute() if is_dask_array(images) else images)
        return SVDResult(U=left, S=model.singular_values[..., 0, :], Vh=model.components)

"""The result of `PCA.rotate_components`."""

from typing import Any

import numpy as np

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.preprocessing import Array
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.floating_point import HostArray
from pca_xp._core.options import Whitening
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.dispatch import create_source, get_result_dtype
from pca_xp._data.local import LocalSource
from pca_xp._data.source import Source
from pca_xp._estimator.base import BaseEstimator
from pca_xp._estimator.tables import create_feature_table, format_component_names
from pca_xp._fit.postprocessing import normalize_signs
from pca_xp._model.interpretation import (
    compute_rounding_norm,
    find_varying_columns,
    get_loading_error,
    get_scaled_column_norms,
)
from pca_xp._model.model import Model, get_resolved_mask
from pca_xp._model.ranges import compute_deviations, widen_for_squares
from pca_xp._model.rotation import (
    compute_promax_rotation,
    compute_varimax_rotation,
    validate_rotation,
)
from pca_xp._model.transforms import apply_transform

_ROTATIONS = {"varimax": compute_varimax_rotation, "promax": compute_promax_rotation}
ROTATION_METHODS = tuple(_ROTATIONS)
_PREFIX = "RC"


@wrap_public_members
class RotatedComponents:
    """The rotated components of a fit, by descending variance. A later fit does not change them.

    Arrays have the library, device and dtype of the fit, and each read returns a new one.
    """

    def __init__(self, estimator: BaseEstimator, method: str, *, normalize: bool) -> None:
        if not (isinstance(method, str) and method in _ROTATIONS):
            raise ValueError(f"method must be 'varimax' or 'promax'; got {method!r}.")
        if not isinstance(normalize, bool | np.bool_):
            raise ValueError(f"normalize must be True or False; got {normalize!r}.")
        self.method = method
        self._estimator = object.__new__(type(estimator))
        vars(self._estimator).update(vars(estimator))
        loadings = _read_relative_loadings(self._model)
        tolerance = get_tolerance(self._model.backend.get_bits(self._model.dtype))
        rotate = _ROTATIONS[method]
        is_loaded = _find_loaded_features(self._model, loadings)
        matrix = rotate(loadings[is_loaded], normalize=normalize)
        self._matrix, self._relative_variances = _order_columns(self._model, loadings, matrix)
        validate_rotation(self._matrix, self._relative_variances, tolerance.rtol)

    def __repr__(self) -> str:
        return f"RotatedComponents(method={self.method!r}, n_components={len(self._matrix)})"

    @property
    def loadings_(self) -> Array:
        """`pca.loadings_ @ rotation_matrix_`; for promax, the pattern matrix: (d, k)."""
        loadings = _read_relative_loadings(self._model) @ self._matrix
        return self._upload_array(loadings * compute_deviations(self._model)[0])

    @property
    def rotation_matrix_(self) -> Array:
        """Orthogonal for varimax: (k, k)."""
        return self._upload_array(self._matrix)

    @property
    def explained_variance_(self) -> Array:
        """The variance that each component accounts for; the sum is that of the PCA: (k,)."""
        model = widen_for_squares(self._model)
        variances = self._relative_variances * compute_deviations(model)[0] ** 2
        return self._upload_array(variances, model.dtype)

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's fraction of the total variance: (k,)."""
        vectors = self._model.host_vectors
        norms = np.append(vectors.singular_values, vectors.discarded_norm)
        return self._upload_array(self._relative_variances / np.sum((norms / norms[0]) ** 2))

    @property
    def component_correlations_(self) -> Array:
        """The correlations of the scores; the identity for varimax: (k, k)."""
        return self._upload_array(_compute_score_correlations(self._matrix))

    def transform(self, X: Any) -> Any:
        """Return scores of unit variance: (..., d) gives (..., k).

        Their product with `loadings_.T` is the reconstruction of the centered and scaled rows.
        """
        estimator, names = self._estimator, format_component_names(len(self._matrix), _PREFIX)
        values = estimator._extract_values(X)  # noqa: SLF001
        scores = estimator._apply_rowwise(self._transform_rows, *values)  # noqa: SLF001
        return estimator._format_output(scores, lambda: names, X)  # noqa: SLF001

    def create_feature_table(self) -> Any:
        """Return `loadings_` as a data frame, like `PCA.create_feature_table`."""
        names = self._estimator._get_input_names()  # noqa: SLF001
        output_format = self._estimator._get_output_format()  # noqa: SLF001
        return create_feature_table(self.loadings_, names, output_format, _PREFIX)

    @property
    def _model(self) -> Model:
        return self._estimator._model  # noqa: SLF001

    def _upload_array(self, values: HostArray, dtype: Any = None) -> Array:
        backend = self._model.backend
        with backend.select_device():
            return backend.from_host(values.copy(), self._model.dtype if dtype is None else dtype)

    def _transform_rows(self, model: Model, source: Source) -> Array:
        weights, dtype = np.linalg.inv(self._matrix).T, get_result_dtype(source)

        def rotate_scores(chunk: LocalSource) -> Array:
            backend, product_dtype = chunk.backend, chunk.backend.get_product_dtype(chunk.dtype)
            matrix = backend.from_host(weights, product_dtype)
            return chunk.map_blocks(
                lambda rows: backend.cast(backend.cast(rows, product_dtype) @ matrix, dtype),
                len(weights),
                len(weights),
            )

        whitened = create_source(apply_transform(model, source, Whitening(True)))
        return whitened.map_chunks(rotate_scores, len(weights), dtype)


def _read_relative_loadings(model: Model) -> HostArray:
    """Return the loadings on the host, divided by the first standard deviation."""
    vectors = model.host_vectors
    rank = int(get_resolved_mask(vectors, model.floor).sum())
    if rank < model.component_count:
        remedy = f"Fit with n_components <= {rank}" if rank else "Fit data that vary"
        raise ValueError(
            f"Only {rank} of the {model.component_count} components have a nonzero variance, and "
            f"a rotation would mix in the others. {remedy}."
        )
    components = model.backend.to_host(model.components).astype(np.float64)
    return components.T * (vectors.singular_values / vectors.singular_values[0])


def _find_loaded_features(model: Model, loadings: HostArray) -> HostArray:
    """Exclude the features whose loadings are rounding errors, which normalizing would magnify."""
    lengths, largest = np.linalg.norm(loadings, axis=1), model.host_vectors.singular_values[0]
    if model.annotations.column_norms is None:  # as in a file of release 0.1.0
        return lengths > compute_rounding_norm(model) / largest
    min_lengths = model.floor * get_scaled_column_norms(model) / largest + 8 * get_loading_error(
        model
    )
    is_centered = model.annotations.column_means is None
    return (lengths > min_lengths) & (find_varying_columns(model) | (not is_centered))


def _compute_score_correlations(matrix: HostArray) -> HostArray:
    inverse = np.linalg.inv(matrix)
    return inverse @ inverse.T


def _order_columns(
    model: Model, loadings: HostArray, matrix: HostArray
) -> tuple[HostArray, HostArray]:
    """Return `matrix` with the order and the signs of components, and the variances."""
    rotated = loadings @ matrix
    # diag(ΦLᵀL), which for an orthogonal rotation is each column's sum of squares.
    variances = np.sum(_compute_score_correlations(matrix) * (rotated.T @ rotated), axis=1)
    directions = (rotated / np.linalg.norm(rotated, axis=0)).T
    tolerance = get_tolerance(model.backend.get_bits(model.dtype))
    signs = np.sign(np.vecdot(normalize_signs(NUMPY_BACKEND, directions, tolerance), directions))
    order = np.argsort(-variances, kind="stable")
    return (matrix * signs)[:, order], variances[order]

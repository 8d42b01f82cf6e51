"""The result of `PCA.rotate_components`."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.options import Whitening
from pca_xp._data.frames import create_feature_table, format_component_names
from pca_xp._estimator.rows import RowMapper
from pca_xp._model.model import Model
from pca_xp._model.ranges import compute_deviations, promote_variance_dtype
from pca_xp._model.rotation import (
    compute_score_correlations,
    read_relative_loadings,
    rotate_model,
)
from pca_xp._model.transforms import apply_transform
from pca_xp._storage.legacy import upgrade_rotation_state
from pca_xp._storage.records import (
    PICKLE_VERSION,
    State,
    decode_fit_state,
    encode_fit_state,
    read_pickled_state,
)

_PREFIX = "RC"


@wrap_public_members
class RotatedComponents:
    """The rotated components of a fit, by descending variance. A later fit does not change them.

    Arrays have the library, device and dtype of the fit, and each read returns a new one.
    """

    def __init__(self, mapper: RowMapper, method: str, *, normalize: bool) -> None:
        self._mapper, self.method = mapper, method
        self._matrix, self._relative_variances = rotate_model(
            self._model, method, normalize=normalize
        )

    def __getstate__(self) -> State:
        return {
            "version": PICKLE_VERSION,
            "fit": encode_fit_state(self._mapper.state),
            "device": self._mapper.device,
            "output": self._mapper.requested_format,
            "method": self.method,
            "matrix": self._matrix,
            "relative_variances": self._relative_variances,
        }

    def __setstate__(self, state: State) -> None:
        state = read_pickled_state(state, upgrade_rotation_state)
        fit_state = decode_fit_state(state["fit"])
        assert fit_state is not None
        self._mapper = RowMapper(
            state=fit_state, device=state["device"], requested_format=state["output"]
        )
        self.method, self._matrix = state["method"], state["matrix"]
        self._relative_variances = state["relative_variances"]

    def __repr__(self) -> str:
        return f"RotatedComponents(method={self.method!r}, n_components={len(self._matrix)})"

    @property
    def loadings_(self) -> Array:
        """`pca.loadings_ @ rotation_matrix_`; for promax, the pattern matrix: (d, k)."""
        loadings = read_relative_loadings(self._model) @ self._matrix
        return self._upload_array(loadings * compute_deviations(self._model)[0])

    @property
    def rotation_matrix_(self) -> Array:
        """Orthogonal for varimax: (k, k)."""
        return self._upload_array(self._matrix)

    @property
    def explained_variance_(self) -> Array:
        """The variance that each component accounts for; the sum is that of the PCA: (k,)."""
        model = promote_variance_dtype(self._model)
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
        return self._upload_array(compute_score_correlations(self._matrix))

    def transform(self, X: Any) -> Any:
        """Return the rotated scores, which have unit variance.

        Parameters
        ----------
        X : array or data frame of shape (..., n, d)
            Rows with the columns of the fit, in any array library.

        Returns
        -------
        array of shape (..., n, k)
            Their product with `loadings_.T` is the reconstruction of the centered and scaled
            rows.
        """
        transform = functools.partial(apply_transform, whitening=Whitening(kind=True))
        scores = self._rotated_mapper.map_rows(transform, X)
        names = format_component_names(len(self._matrix), _PREFIX)
        return self._mapper.format_output(scores, lambda: names, X)

    def create_feature_table(self) -> Any:
        """Return `loadings_` as a data frame, like `PCA.create_feature_table`."""
        names, output_format = self._mapper.state.input_names, self._mapper.output_format
        return create_feature_table(self.loadings_, names, output_format, _PREFIX)

    @property
    def _model(self) -> Model:
        return self._mapper.state.get_model()

    def _upload_array(self, values: HostArray, dtype: Any = None) -> Array:
        backend = self._model.backend
        with backend.enforce_full_precision():
            return backend.from_host(values.copy(), self._model.dtype if dtype is None else dtype)

    @functools.cached_property
    def _rotated_mapper(self) -> RowMapper:
        matrix = self._matrix
        model = self._model.attach_mixing(unmixing=np.linalg.inv(matrix).T, mixing=matrix.T)
        return self._mapper._replace(state=replace(self._mapper.state, model=model))

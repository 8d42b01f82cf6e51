"""scikit-learn's `IncrementalPCA`, on the exact stream."""

from collections.abc import Mapping
from typing import Any, Self

from pca_xp._backends.arrays import Array
from pca_xp._core.entry import get_lock, wrap_public_members
from pca_xp._core.options import validate_integer
from pca_xp._data.frames import FeatureNames
from pca_xp._data.statistics import convert_to_sample_count
from pca_xp._estimator.pca import PCA
from pca_xp._fit.state import FitState
from pca_xp._model.ranges import promote_variance_dtype

_DEFAULTS = PCA().get_params()


@wrap_public_members
class IncrementalPCA(PCA):
    """A `PCA` with the signature of scikit-learn's class, whose `fit` can be continued.

    The result is that of one exact fit of all rows, whatever the batches. It keeps d × d matrices.

    Parameters
    ----------
    n_components : int or None, default None
        None keeps min(n, d), for the n rows so far.
    whiten : bool, default False
        True gives scores of unit variance.
    copy, batch_size
        Validated as in scikit-learn. They have no effect: input is never modified, and `fit` reads
        it by blocks.
    """

    _output_prefix = "incrementalpca"
    _accepts_variance_ratio = False

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size

    def partial_fit(
        self, X: Any, y: Any = None, check_input: bool = True, *, sample_weight: Any = None
    ) -> Self:
        """Add a batch of rows, and return this estimator. It may also follow `fit`.

        Parameters
        ----------
        X : array or data frame of shape (n, d)
            The batch.
        y : ignored
            It exists for scikit-learn's pipelines.
        check_input : ignored
            The batch is always checked.
        sample_weight : array of shape (n,), optional
            How many times each row counts. The weights are nonnegative.

        Raises
        ------
        ValueError
            If the batch is invalid.
        """
        with get_lock(self):
            self.fit_state_ = self._add_batch(self._state, X, sample_weight)
        return self

    @property
    def n_samples_seen_(self) -> Any:
        """The number of rows so far, or the sum of their weights."""
        accumulator = self.fit_state_.accumulator
        fit = accumulator.get_statistics() if accumulator else self._model
        return convert_to_sample_count(fit.weight_sum)

    @property
    def batch_size_(self) -> int:
        """`batch_size`, or scikit-learn's default for it."""
        return self.batch_size or 5 * self.fit_state_.feature_count

    @property
    def var_(self) -> Array:
        """The variance of each column, divided by n: (d,)."""
        model = promote_variance_dtype(self._model)
        assert model.column_statistics.column_norms is not None
        variances = (model.column_statistics.column_norms / model.weight_sum**0.5) ** 2
        return model.backend.from_host(variances, model.dtype)

    def _get_parameters(self) -> Mapping[str, Any]:
        for name in "n_components", "batch_size":
            if (value := getattr(self, name)) is not None:
                validate_integer(name, value, 1, " or None")
        return _DEFAULTS | vars(self)

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> FitState:
        state = self._add_batch(None, values, sample_weight)
        state.feature_names = names
        state.get_model()  # so that too few rows raise now
        return state

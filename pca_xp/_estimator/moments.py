"""The public, mergeable summary of a set of rows."""

from dataclasses import dataclass
from typing import Any

from pca_xp._backends.arrays import Array
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import entry_point, wrap_public_members
from pca_xp._data.dispatch import attach_sample_weight, create_training_source
from pca_xp._data.factor import merge_without_loss
from pca_xp._data.first_pass import compute_streaming_statistics
from pca_xp._data.frames import FeatureNames, extract_values_and_names
from pca_xp._data.statistics import SufficientStatistics, convert_to_sample_count
from pca_xp._data.validation import validate_row_count
from pca_xp._fit.stream import StatisticsAccumulator, validate_stream_memory
from pca_xp._model.ranges import select_square_dtype
from pca_xp._storage.files import (
    FileFormat,
    PathLike,
    Tensors,
    read_tensor_file,
    validate_name_count,
    write_tensor_file,
)
from pca_xp._storage.legacy import upgrade_moments_state
from pca_xp._storage.records import (
    PICKLE_VERSION,
    State,
    decode_feature_names,
    decode_statistics,
    decode_stream,
    encode_feature_names,
    encode_statistics,
    encode_stream,
    read_pickled_state,
)

_FORMAT = FileFormat(
    "pca_xp.moments", version=2, description="saved Moments", writer="Moments.save"
)


@wrap_public_members
@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The count, mean and covariance of some rows, as returned by `pca_xp.moments`.

    `a + b` summarizes the rows of both, or raises ValueError if their columns differ. `PCA.fit`
    accepts the result.
    """

    statistics: SufficientStatistics  # internal; `count`, `mean` and `covariance` describe it
    feature_names: FeatureNames = None

    @property
    def count(self) -> float:
        """The number of rows, or the sum of their weights."""
        return convert_to_sample_count(self.statistics.weight_sum)

    @property
    def mean(self) -> Array:
        """The mean of each column: (d,), in the dtype of a fit. Raises ValueError without rows."""
        statistics = self.statistics
        if not statistics.row_count:
            raise ValueError("These moments summarize 0 rows, which have no mean. Add some rows.")
        mean = statistics.mean_high + statistics.mean_low
        return statistics.backend.from_host(mean, statistics.dtype)

    @property
    def covariance(self) -> Array:
        """The covariance, divided by count − 1: (d, d). Raises ValueError if count <= 1."""
        statistics = self.statistics
        validate_row_count(statistics.row_count, statistics.weight_sum)
        origin = get_backend(statistics.scatter_matrix)
        with origin.enforce_full_precision():
            covariance = statistics.compute_scatter_matrix((statistics.weight_sum - 1) ** 0.5)
            deviation = float(statistics.standard_deviations.max())
            dtype = select_square_dtype(statistics.backend, statistics.dtype, deviation, deviation)
            return statistics.backend.transfer_array(covariance, origin, dtype)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `pca_xp.load_moments` reads.

        Parameters
        ----------
        path : str or path
            The file. It is replaced only once the new content is complete.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        tensors = encode_stream(StatisticsAccumulator(options=None, statistics=self.statistics))
        write_tensor_file(path, _FORMAT, tensors, self.feature_names, {})

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, n_features={self.statistics.feature_count})"

    def __radd__(self, other: Any) -> "Moments":
        return self if other == 0 else NotImplemented  # the start value of `sum`

    @entry_point
    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        left, right = self.statistics, other.statistics
        left_names, right_names = self.feature_names, other.feature_names
        if left.feature_count != right.feature_count:
            raise ValueError(
                f"Moments of {left.feature_count} and of {right.feature_count} features cannot be "
                "merged. Summarize the same columns in both."
            )
        for left_name, right_name in zip(left_names or (), right_names or (), strict=False):
            if left_name != right_name:
                raise ValueError(
                    f"These moments cannot be merged: one has the column {left_name!r} where the "
                    f"other has {right_name!r}. Select the same columns in the same order."
                )
        return Moments(merge_without_loss(left, right), left_names or right_names)

    def __getstate__(self) -> State:
        return {
            "version": PICKLE_VERSION,
            "statistics": encode_statistics(self.statistics),
            "feature_names": encode_feature_names(self.feature_names),
        }

    def __setstate__(self, state: State) -> None:
        state = read_pickled_state(state, upgrade_moments_state)
        vars(self).update(
            statistics=decode_statistics(state["statistics"]),
            feature_names=decode_feature_names(state["feature_names"]),
        )


@entry_point
def moments(x: Any, sample_weight: Any = None) -> Moments:
    """Return the count, mean and covariance of some rows, as a summary that can be merged.

    Parameters
    ----------
    x : array or data frame of shape (n, d)
        The rows, in any real dtype.
    sample_weight : array of shape (n,), optional
        How many times each row counts. The weights are nonnegative.

    Returns
    -------
    Moments
        `a + b` and `sum` merge them, and `PCA.fit` accepts the result.

    Raises
    ------
    ValueError
        If `x` is invalid, or has a value that is not finite.
    MemoryError
        If a few d × d matrices exceed the memory of the device.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([[1.0, 2.0], [3.0, 6.0], [5.0, 10.0]])
    >>> (moments(x[:1]) + moments(x[1:])).covariance.round(6)
    array([[ 4.,  8.],
           [ 8., 16.]])
    """
    values, feature_names = extract_values_and_names(x)
    source = create_training_source(values, is_stream=True)
    validate_stream_memory(source.backend, source.known_shape[-1])
    with source.backend.enforce_full_precision():
        source = attach_sample_weight(source, sample_weight)
        statistics = merge_without_loss(None, compute_streaming_statistics(source), source)
    return Moments(statistics, feature_names)


@entry_point
def load_moments(path: PathLike, like: Array | None = None) -> Moments:
    """Read what `Moments.save` wrote.

    Parameters
    ----------
    path : str or path
        The file.
    like : array, optional
        An array in the library and on the device to load into. The default is NumPy.

    Returns
    -------
    Moments
        They can be added to others, or fitted.

    Raises
    ------
    OSError
        If the file cannot be read.
    ValueError
        If the file is damaged, or a newer release wrote it.
    """

    def decode_contents(tensors: Tensors, names: FeatureNames, _: Any) -> Moments:
        backend = NUMPY_BACKEND if like is None else get_backend(like)
        statistics = decode_stream(tensors, backend, None).get_statistics()
        validate_name_count(names, statistics.feature_count)
        return Moments(statistics, names)

    return read_tensor_file(path, _FORMAT, decode_contents)

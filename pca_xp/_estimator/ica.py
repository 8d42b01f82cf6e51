"""The `FastICA` estimator."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.options import (
    Options,
    validate_choice,
    validate_integer,
    validate_nonnegative,
)
from pca_xp._data.dense import DenseSource
from pca_xp._data.dispatch import create_training_source
from pca_xp._data.frames import FeatureNames, extract_values_and_names
from pca_xp._data.transferred import transfer_source
from pca_xp._estimator.arguments import iterate_matrices
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.reduction import LinearReduction
from pca_xp._fit import ica
from pca_xp._fit.planner import create_options
from pca_xp._fit.state import FitState, fit_on_device
from pca_xp._model.model import Model
from pca_xp._model.transforms import create_forward_transform, create_inverse_transform


@wrap_public_members
class FastICA(LinearReduction):
    """Independent component analysis by the symmetric fixed-point iteration (Hyvärinen 1999).

    The sources have unit variance, with the divisor n − 1. They are ordered by the variance that
    each adds to the data, and the largest entry of each row of `components_` is positive. The
    fitted arrays have the library, device and dtype that those of `PCA` would have.

    Parameters
    ----------
    n_components : int or None, default None
        The number of sources, k, which are sought within the first k principal components. None is
        the rank of the centered data. A count above that rank raises ValueError.
    fun : "logcosh", "exp" or "cube", default "logcosh"
        The measure of non-Gaussianity. "exp" is the least sensitive to outliers, "cube" the most.
    tol : float, default 1e-4
        The fit ends once no unmixing direction turns by an angle with 1 − cos above this.
    max_iter : int, default 200
        After this many iterations over all rows, the fit raises `numpy.linalg.LinAlgError`.
    random_state : int, NumPy generator or None, default None
        Seeds the initial rotation. None is a fixed seed.
    device : str or None, default None
        The device that computes, as for `PCA`. It must have memory for the n × k scores.

    Examples
    --------
    >>> import numpy as np
    >>> sources = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, (50_000, 2))
    >>> FastICA().fit(sources @ [[3, 1], [1, 2]]).mixing_.round(1)
    array([[3., 1.],
           [1., 2.]])
    """

    _estimator_name, _output_prefix = "FastICA", "fastica"
    _fit_parameter_names = "n_components", "fun", "tol", "max_iter", "random_state"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        fun: str = "logcosh",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.fun = fun
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    @property
    def components_(self) -> Array:
        """The unmixing matrix: (k, d). The sources are `(X - mean_) @ components_.T`."""
        return self._compute_array(self._compute_unmixing_matrix)

    @property
    def mixing_(self) -> Array:
        """The pseudoinverse of `components_`: (d, k). A column is one source's effect on `X`."""
        return self._compute_array(lambda m: create_inverse_transform(m, self._whitening).matrix.mT)

    @property
    def whitening_(self) -> Array:
        """The matrix whose rows give the whitened principal components: (k, d)."""
        return self._compute_array(
            lambda model: self._compute_unmixing_matrix(replace(model, unmixing=None))
        )

    @property
    def n_iter_(self) -> int:
        """The number of iterations over all rows. `fit_report_` also has those over a sample."""
        return int(self.fit_state_.results["iterations"])

    def _compute_unmixing_matrix(self, model: Model) -> Array:
        return create_forward_transform(model, self._whitening).matrix.mT

    def _create_options(self) -> tuple[Options, ica.IcaOptions]:
        if self.n_components is not None:
            validate_integer("n_components", self.n_components, 1, " or None")
        validate_integer("max_iter", self.max_iter, 1)
        pca = PCA(self.n_components, whiten=True, random_state=self.random_state)
        return create_options(vars(pca)), ica.IcaOptions(
            contrast=ica.CONTRASTS[validate_choice("fun", self.fun, tuple(ica.CONTRASTS))],
            tol=validate_nonnegative("tol", self.tol),
            max_iterations=self.max_iter,
        )

    def _fit_values(self, values: Any, names: FeatureNames, sample_weight: Any) -> FitState:
        options, ica_options = self._create_options()
        source = create_training_source(values, is_stream=True)
        fit = functools.partial(ica.fit_ica, ica=ica_options, sample_weight=sample_weight)
        model = fit_on_device(source, sample_weight, options, self.device, fit)
        return self._finish_fit(model, names)

    def _fit_stream(self, batches: Iterable[Any]) -> FitState:
        options, ica_options = self._create_options()
        if isinstance(batches, Iterator):
            raise ValueError(
                "FastICA reads its batches twice, but X is an iterator, which yields them once. "
                "Pass list(X), or an iterable that starts again, such as a DataLoader."
            )
        pca = PCA(self.n_components, whiten=True, device=self.device).fit(batches).fit_state_
        model, parts = ica.truncate_to_rank(pca.get_model(), options), list[DenseSource]()
        for batch in iterate_matrices(batches):
            values, names = extract_values_and_names(batch)
            source = create_training_source(values, is_stream=True).detach_gradients()
            pca.validate_columns(source, names)
            if source.traits.row_count:
                source = transfer_source(source, parts[0].backend if parts else self.device)
                with source.backend.enforce_full_precision():
                    parts.append(ica.compute_whitened_scores(model, source))
        if (row_count := sum(part.shape[0] for part in parts)) != model.weight_sum:
            raise ValueError(
                f"X yielded {model.weight_sum:.0f} rows, and then {row_count}. FastICA reads its "
                "batches twice, so they must not change: pass list(X)."
            )
        with parts[0].backend.enforce_full_precision():
            model = ica.unmix_scores(model, parts, options, ica_options)
        return self._finish_fit(model, pca.feature_names)

    def _fit_moments(self, moments: Moments) -> FitState:
        raise ValueError(
            "Moments contain only a mean and a covariance, which do not determine independent "
            "sources. Pass the rows to FastICA.fit."
        )

    def _finish_fit(self, model: Model, names: FeatureNames) -> FitState:
        count = model.report.attempts[-1].iteration_count
        return self._create_state(model, names, {"iterations": np.array(float(count))})

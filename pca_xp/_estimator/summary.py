"""The table of how much variance each component explains."""

from dataclasses import dataclass

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._model.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Prints as a table. Its columns are float64 NumPy arrays of shape (k,)."""

    standard_deviation: HostArray
    share: HostArray

    @property
    def cumulative_share(self) -> HostArray:
        return np.cumsum(self.share)

    def __repr__(self) -> str:
        columns = self.standard_deviation, self.share, self.cumulative_share
        lines = [
            f"{f'PC{number}':<7}{deviation:>16.8g}{share:>10.4f}{cumulative:>12.4f}"
            for number, (deviation, share, cumulative) in enumerate(zip(*columns, strict=True), 1)
        ]
        return "\n".join([f"{'':<7}{'Std. deviation':>16}{'Share':>10}{'Cumulative':>12}", *lines])


def create_summary(model: Model) -> Summary:
    if model.batch_shape:
        raise ValueError(
            "summary describes one PCA, but this fit is batched. "
            "Read explained_variance_ratio_ instead."
        )
    with model.backend.enforce_full_precision():
        rows = model.backend.read_arrays(model.standard_deviations, model.variance_ratios)
    deviations, ratios = (row[0].astype(np.float64) for row in rows)
    return Summary(standard_deviation=deviations, share=ratios)

"""Fits of incomplete data beside statsmodels, with the error on the hidden entries."""

import numpy as np
import pytest

from benchmarks import workloads
from pca_xp import PCA


def generate_low_rank_data(row_count, column_count, rank):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((row_count, rank)) @ rng.standard_normal((rank, column_count))
    return signal + rng.standard_normal(signal.shape)


@pytest.mark.parametrize("name", ["pca_xp", "statsmodels fill-em"])
@pytest.mark.parametrize("missing_fraction", [0.1, 0.3])
@pytest.mark.parametrize(("spectrum", "k"), [("low rank", 10), ("low rank", 50), ("1/i", 10)])
def test_imputation(measure, size, spectrum, k, missing_fraction, name):
    shape = max(int(5000 / size.shrink_factor), 60), max(int(500 / size.shrink_factor), 20)
    k = max(int(k / size.shrink_factor), 2)
    if spectrum == "low rank":
        complete = generate_low_rank_data(*shape, k)
    else:
        complete = workloads.generate_data(*shape, "float64")
    is_hidden = np.random.default_rng(1).random(shape) < missing_fraction
    x = np.where(is_hidden, np.nan, complete)
    peer = None if name == "pca_xp" else pytest.importorskip("statsmodels.multivariate.pca")

    def fit_model():
        if peer is None:
            return PCA(k, missing="impute").fit(x)
        return peer.PCA(x, k, standardize=False, missing="fill-em")

    def describe_error(model):
        completed = model._adjusted_data if peer else model.impute_missing(x)
        return {"note": f"RMSE {np.sqrt(np.mean((completed - complete)[is_hidden] ** 2)):.6f}"}

    case = f"{shape[0]:,} × {shape[1]}, {spectrum}, k = {k}, {missing_fraction:.0%} missing"
    measure(fit_model, "Missing values", case, name, describe=describe_error)

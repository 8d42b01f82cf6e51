import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA, load
from tests.analysis.tables import WINE, hide_entries, make_low_rank_matrix
from tests.support.libraries import to_numpy


def fit_parallel(x, **options):
    return PCA("parallel", **{"standardize": True, **options}).fit(x)


def test_each_backend_selects_the_same_components(xp):
    pca = fit_parallel(xp.asarray(WINE))
    assert_allclose(
        to_numpy(pca.singular_values_), PCA(3, standardize=True).fit(WINE).singular_values_
    )
    assert_allclose(to_numpy(pca.parallel_variances_), fit_parallel(WINE).parallel_variances_)


@pytest.mark.parametrize(("shape", "standardize"), [((60, 8), True), ((12, 40), False)])
def test_thresholds_match_direct_simulation(shape, standardize):
    x = make_low_rank_matrix(*shape, 2)
    samples = np.random.default_rng(1).standard_normal((1000, *shape))
    samples -= samples.mean(axis=1, keepdims=True)
    samples *= (1 if standardize else x.std(axis=0, ddof=1)) / samples.std(1, ddof=1, keepdims=True)
    expected = np.quantile(np.linalg.svdvals(samples) ** 2, 0.95, axis=0) / (shape[0] - 1)
    thresholds = fit_parallel(x, standardize=standardize).parallel_variances_
    assert_allclose(thresholds, expected, rtol=0.05, atol=1e-9)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("fraction", [0, 0.2])
def test_rank_of_signal_is_selected(standardize, fraction):
    x = hide_entries(make_low_rank_matrix(200, 30, 4), fraction)
    pca = fit_parallel(x, standardize=standardize, missing="impute")
    expected = PCA(4, standardize=standardize, missing="impute").fit(x)
    assert_allclose(pca.loadings_, expected.loadings_, atol=1e-7)


def test_shared_missing_rows_raise_thresholds():
    x = np.random.default_rng(0).standard_normal((400, 12))
    complete_threshold = fit_parallel(x).parallel_variances_[0]
    x[12:, :6] = np.nan  # these columns correlate by chance over 12 rows, not 400
    pca = fit_parallel(x, missing="impute")
    assert pca.n_components_ == 1
    assert pca.parallel_variances_[0] > 1.5 * complete_threshold


def test_thresholds_are_repeatable_and_saved(tmp_path):
    pca = fit_parallel(WINE)
    pca.save(tmp_path / "model.safetensors")
    for other in fit_parallel(WINE), load(tmp_path / "model.safetensors"):
        assert_array_equal(other.parallel_variances_, pca.parallel_variances_)
    assert fit_parallel(WINE, random_state=1).parallel_variances_[0] != pca.parallel_variances_[0]
    assert not hasattr(PCA(2).fit(WINE), "parallel_variances_")


@pytest.mark.parametrize("x", [np.ones((5, 3)), WINE[:, :1], WINE[:2]])
def test_degenerate_data_keep_one_component(x):
    assert fit_parallel(x).n_components_ == 1


def test_parallel_analysis_requires_centering():
    with pytest.raises(ValueError, match="requires center=True"):
        fit_parallel(WINE, center=False)

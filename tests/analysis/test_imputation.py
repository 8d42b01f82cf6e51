import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA, load
from pca_xp._fit import imputation
from tests.analysis.tables import ARREST_NAMES, ARRESTS, WINE, hide_entries, make_low_rank_matrix
from tests.support.libraries import to_numpy

INCOMPLETE = ARRESTS.copy()
INCOMPLETE[np.arange(0, 50, 5), np.arange(10) % 4] = np.nan
IS_MISSING = np.isnan(INCOMPLETE)
# imputePCA(INCOMPLETE, k, scale=standardize, threshold=1e-16), by k and standardize.
MISSMDA_VALUES = {
    (2, True): "9.9698246 238.9160336 64.4430781 17.9514941 5.0949802 133.9657087 73.3738929 "
    "20.2099251 5.3940113 176.5277152",
    (2, False): "10.74832 284.6687437 66.5594503 17.3802487 5.9886199 137.0348654 73.6493103 "
    "20.1657567 4.9611009 173.3152814",
    (3, True): "10.7791057 221.6634832 59.3087731 17.8792395 5.356324 128.2591176 74.4649221 "
    "20.2191645 5.0790672 177.9609749",
}


def get_missmda_values(k=2, standardize=True):
    return np.array(MISSMDA_VALUES[k, standardize].split(), float)


def create_estimator(k=2, **options):
    return PCA(k, **{"standardize": True, "missing": "impute", **options})


def impute_by_definition(x, k, *, center=True):
    """Alternate an SVD and a shrunk reconstruction, without any acceleration."""
    is_missing, (n, d) = np.isnan(x), x.shape
    completed, change = np.where(is_missing, np.nanmean(x, axis=0), x), np.inf
    while change > 1e-9:
        mean = completed.mean(axis=0) * center
        left, values, right = np.linalg.svd(completed - mean, full_matrices=False)
        noise = n * d / min(d, n - 1) * np.sum(values[k:] ** 2) / ((n - 1 - k) * (d - k))
        shrunk = values[:k] - min(noise, values[k] ** 2) / values[:k]
        updated = np.where(is_missing, left[:, :k] * shrunk @ right[:k] + mean, x)
        completed, change = updated, abs(updated - completed).max()
    return completed


def test_imputation_matches_missmda_on_each_backend(xp, dtype):
    x = xp.asarray(INCOMPLETE.astype(dtype))
    pca = create_estimator().fit(x)
    completed, rtol = pca.impute_missing(x), 1e-6 if dtype == "float64" else 1e-4
    assert xp.owns(completed)
    assert completed.dtype == x.dtype
    assert_array_equal(to_numpy(x), INCOMPLETE.astype(dtype))
    assert_array_equal(to_numpy(completed)[~IS_MISSING], to_numpy(x)[~IS_MISSING])
    assert_allclose(to_numpy(completed)[IS_MISSING], get_missmda_values(), rtol)
    ordinary = PCA(2, standardize=True).fit(completed)
    assert_allclose(to_numpy(pca.transform(x)), to_numpy(ordinary.transform(completed)), 0, rtol)


@pytest.mark.parametrize(("k", "standardize"), [(2, False), (3, True)])
def test_imputation_matches_missmda_for_other_options(k, standardize):
    completed = (
        create_estimator(k, standardize=standardize).fit(INCOMPLETE).impute_missing(INCOMPLETE)
    )
    assert_allclose(completed[IS_MISSING], get_missmda_values(k, standardize), 1e-5)


@pytest.mark.parametrize(
    ("shape", "k", "center"), [((120, 30), 3, True), ((25, 90), 2, True), ((80, 20), 4, False)]
)
def test_imputation_reaches_fixed_point_of_definition(shape, k, center, small_blocks):
    x = hide_entries(make_low_rank_matrix(*shape, 3))
    pca, expected = (
        PCA(k, center=center, missing="impute").fit(x),
        impute_by_definition(x, k, center=center),
    )
    assert_allclose(pca.loadings_, PCA(k, center=center).fit(expected).loadings_, atol=1e-6)
    if shape[0] > shape[1]:  # for wide data, the definition shrinks the rows too much
        assert_allclose(pca.impute_missing(x), expected, atol=1e-6)


def test_scores_of_sparsely_observed_wide_rows_do_not_shrink():
    rng = np.random.default_rng(0)
    frequencies = np.clip(rng.uniform(0.1, 0.9, 2000) + rng.normal(0, 0.1, (3, 2000)), 0.01, 0.99)
    complete = rng.binomial(2, frequencies[np.arange(120) % 3]).astype(float)
    x = np.r_[hide_entries(complete[:12], 0.9), complete[12:]]
    pca = PCA(2, missing="impute").fit(x)
    scores, expected = pca.transform(x[:12]), pca.transform(complete[:12])
    assert 0.85 < np.vdot(scores, expected) / np.vdot(expected, expected) < 1.05


def test_rows_without_an_observed_value_are_not_samples():
    padded = np.r_[INCOMPLETE, np.full((25, 4), np.nan)]
    pca, expected = create_estimator().fit(padded), create_estimator().fit(INCOMPLETE)
    assert pca.n_samples_ == 50
    assert_allclose(pca.explained_variance_, expected.explained_variance_, 1e-6)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_long_integers_with_a_null_keep_their_digits(library):
    nw, _ = pytest.importorskip("narwhals"), pytest.importorskip(library)
    if np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is float64 on this platform")

    def fit_with_offset(offset):
        values = [None if i == 7 else offset + i for i in range(50)]
        table = pytest.importorskip("pyarrow").table({"t": values, "u": ARRESTS[:, 0]})
        if library == "pandas":
            table = table.to_pandas(types_mapper=pytest.importorskip("pandas").ArrowDtype)
        elif library == "polars":
            table = nw.from_arrow(table, backend=library).to_native()
        return PCA(1, missing="impute").fit(table).explained_variance_

    # At 2⁶⁰ the estimate rounds by up to 1/16, and it lies less than 25 from the mean.
    assert_allclose(fit_with_offset(2**60), fit_with_offset(0), atol=2 * 25 / 16 / 49)


def test_many_components_agree_with_direct_row_solves(xp):
    if xp.name == "jax":
        pytest.skip("compiling each operation for these shapes takes 10 s")
    x = hide_entries(make_low_rank_matrix(150, 70, 20), 0.05)
    x[0, 5:], x[1] = np.nan, np.nan  # conjugate gradients are slow on the first of these rows
    pca = PCA(20, missing="impute").fit(xp.asarray(x))
    completed = pca.impute_missing(x)
    assert_allclose(completed[1], to_numpy(pca.mean_))
    assert_allclose(
        to_numpy(pca.loadings_), PCA(20).fit(np.delete(completed, 1, 0)).loadings_, atol=1e-6
    )


def test_hidden_entry_error_is_below_that_of_statsmodels():
    peer = pytest.importorskip("statsmodels.multivariate.pca")
    complete = make_low_rank_matrix(200, 30, 4)
    x = hide_entries(complete, 0.3)
    expected = peer.PCA(x, 4, standardize=False, missing="fill-em")._adjusted_data
    completed = PCA(4, missing="impute").fit(x).impute_missing(x)
    assert np.linalg.norm(completed - complete) < np.linalg.norm(expected - complete)


@pytest.mark.parametrize("k", [3, 6])
def test_exact_low_rank_data_are_recovered(k):
    complete = make_low_rank_matrix(60, 20, 3, noise=0)
    x = hide_entries(complete, 0.3)
    assert_allclose(create_estimator(k).fit(x).impute_missing(x), complete, atol=1e-6)


def test_fit_converges_with_dominant_columns():
    x = hide_entries(WINE * np.logspace(0, 7, 13))
    pca = PCA(4, missing="impute").fit(x)
    expected = PCA(4).fit(pca.impute_missing(x)).singular_values_
    assert_allclose(pca.singular_values_, expected, 1e-6)


@pytest.mark.parametrize(("factor", "offset"), [(1e-120, 0), (1e150, 0), (1, 1e9)])
@pytest.mark.parametrize("standardize", [True, False])
def test_imputation_follows_units_of_data(factor, offset, standardize):
    x = INCOMPLETE * factor + offset
    completed = create_estimator(standardize=standardize).fit(x).impute_missing(x)
    expected = get_missmda_values(2, standardize)
    assert_allclose((completed[IS_MISSING] - offset) / factor, expected, 1e-5)


def test_constant_columns_stay_constant():
    x = hide_entries(np.c_[np.zeros(178), WINE, np.full(178, 0.1)])
    pca = create_estimator().fit(x)
    assert_allclose(pca.components_[:, [0, -1]], 0, atol=1e-12)
    assert_allclose(pca.impute_missing(x)[:, [0, -1]] - [0, 0.1], 0, atol=1e-12)


def test_constant_data_are_completed():
    x = hide_entries(np.ones((10, 3)))
    assert_allclose(create_estimator(1).fit(x).impute_missing(x), 1)


def test_weights_count_repetitions():
    weights = np.arange(50) % 3
    weighted = create_estimator().fit(INCOMPLETE, sample_weight=weights)
    repeated = create_estimator().fit(np.repeat(INCOMPLETE, weights, axis=0))
    assert_allclose(weighted.impute_missing(INCOMPLETE), repeated.impute_missing(INCOMPLETE), 1e-6)


@pytest.mark.reference_costs
def test_complete_data_give_ordinary_fit():
    pca, ordinary = create_estimator(None).fit(ARRESTS), PCA(standardize=True).fit(ARRESTS)
    assert_array_equal(pca.components_, ordinary.components_)
    assert pca.fit_report_ == ordinary.fit_report_
    assert not np.shares_memory(pca.impute_missing(ARRESTS), ARRESTS)
    # With every component, the estimate is the Gaussian conditional mean.
    design = np.c_[np.ones(50), ARRESTS[:, 1:]]
    predictions = design @ np.linalg.lstsq(design, ARRESTS[:, 0])[0]
    assert_allclose(pca.impute_missing(ARRESTS * [np.nan, 1, 1, 1])[:, 0], predictions)


@pytest.mark.reference_costs
def test_report_gives_iteration_count():
    pca = create_estimator().fit(INCOMPLETE)
    first, *_, last = pca.fit_report_.attempts
    assert (first.solver, first.outcome) == ("imputation", "converged")
    assert 1 < first.iteration_count < 30
    assert pca.svd_solver_ == last.solver
    loose = create_estimator(tol=1e-3).fit(INCOMPLETE).fit_report_.attempts[0]
    assert loose.iteration_count < first.iteration_count


def test_saved_model_imputes(tmp_path):
    pca = create_estimator().fit(INCOMPLETE)
    pca.save(tmp_path / "model.safetensors")
    for restored in load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(pca)):
        assert_allclose(restored.impute_missing(INCOMPLETE), pca.impute_missing(INCOMPLETE))


def test_masked_cells_are_missing():
    masked = np.ma.array(ARRESTS, mask=IS_MISSING)
    completed = create_estimator().fit(masked).impute_missing(masked)
    assert_allclose(completed[IS_MISSING], get_missmda_values(), 1e-6)


def test_data_frames_keep_names_and_index():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(INCOMPLETE, np.arange(50)[::-1], ARREST_NAMES).convert_dtypes()
    pca = create_estimator().set_output(transform="pandas").fit(table)
    completed, residuals = pca.impute_missing(table), pca.compute_residuals(table)
    reconstruction = pca.inverse_transform(pca.transform(table))
    for result in completed, residuals, reconstruction:
        assert list(result.columns) == ARREST_NAMES
        assert result.index.equals(table.index)
    assert_allclose(completed.to_numpy()[IS_MISSING], get_missmda_values(), 1e-6)
    assert_allclose(reconstruction + residuals, completed)


def test_transform_accepts_leading_axes_and_dask():
    pca = create_estimator().fit(INCOMPLETE)
    expected = pca.transform(INCOMPLETE)
    assert_allclose(pca.transform(INCOMPLETE.reshape(5, 10, 4)).reshape(50, 2), expected)
    lazy = pytest.importorskip("dask.array").from_array(INCOMPLETE, (17, 2))
    assert_allclose(pca.transform(lazy).compute(), expected)
    assert_allclose(pca.impute_missing(lazy).compute(), pca.impute_missing(INCOMPLETE))
    with pytest.raises(ValueError, match="does not support Dask"):
        create_estimator().fit(lazy)


def test_transform_is_differentiable_but_fit_is_not():
    torch = pytest.importorskip("torch")
    pca, x = create_estimator().fit(INCOMPLETE), torch.tensor(ARRESTS[:6], requires_grad=True)
    mask = torch.tensor(IS_MISSING[:6])
    assert torch.autograd.gradcheck(lambda x: pca.transform(x.masked_fill(mask, np.nan)), x)
    with pytest.raises(ValueError, match="does not support gradients"):
        create_estimator().fit(x.masked_fill(mask, np.nan))


def test_transform_works_inside_jit():
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(INCOMPLETE, "float32")
    pca = create_estimator().fit(to_numpy(x))
    assert_allclose(jax.jit(pca.transform)(x), pca.transform(INCOMPLETE), atol=1e-4)


def replace_entries(index, value):
    x = INCOMPLETE.copy()
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (INCOMPLETE, {"missing": "error"}, "missing='impute'"),
        (replace_entries((slice(None), 2), np.nan), {}, "no observed value in column 2"),
        (replace_entries((7, 1), -np.inf), {}, "infinity at row 7, column 1"),
        (INCOMPLETE, {"n_components": 4}, "integer <= 3"),
        (INCOMPLETE, {"n_components": None}, "got None"),
        (INCOMPLETE, {"n_components": 0.9}, "got 0.9"),
        (INCOMPLETE[:, :1], {"n_components": 1}, "at least 3 rows and 2 columns"),
        (INCOMPLETE, {"center": False}, "standardize=True with center=False"),
        (INCOMPLETE.reshape(2, 25, 4), {"batched": True}, "batched=True"),
        (scipy.sparse.csr_array(INCOMPLETE), {}, "sparse"),
    ],
)
def test_fit_rejects_unsupported_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        create_estimator().set_params(**options).fit(x)


def test_row_methods_reject_infinity():
    pca = create_estimator().fit(INCOMPLETE)
    for method in pca.transform, pca.impute_missing, pca.compute_outlier_limits:
        with pytest.raises(ValueError, match="infinity at row 5, column 3"):
            method(replace_entries((5, 3), np.inf))


def test_impute_missing_requires_imputing_fit():
    with pytest.raises(ValueError, match="requires a fit with missing='impute'"):
        PCA(2).fit(ARRESTS).impute_missing(INCOMPLETE)


def test_nonconvergence_raises_and_keeps_previous_fit(monkeypatch):
    pca = create_estimator().fit(WINE)
    monkeypatch.setattr(imputation, "MAX_ITERATIONS", 3)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge in 3 iterations"):
        pca.fit(INCOMPLETE)
    assert pca.n_features_in_ == 13

"""scikit-learn's protocol, and data frames."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._wine import load_wine

sklearn = pytest.importorskip("sklearn")
nw = pytest.importorskip("narwhals")
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

WINE = load_wine()


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def library(request):
    return pytest.importorskip(request.param).__name__


def make_wine_frame(library, **overrides):
    columns = {**dict(zip(WINE.feature_names, WINE.data.T, strict=True)), **overrides}
    return nw.from_dict(columns, backend=pytest.importorskip(library))


@pytest.mark.filterwarnings("ignore:Estimator PCA does not inherit", "ignore:Skipping check")
def test_estimator_passes_sklearn_checks():
    results = check_estimator(PCA(n_components=2))
    assert sum(result["status"] == "passed" for result in results) > 45


def test_grid_search_tunes_n_components_in_pipeline():
    pipeline = make_pipeline(PCA(standardize=True), LogisticRegression())
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 5]}).fit(WINE.data, WINE.cultivar)
    assert search.best_params_ == {"pca__n_components": 5}
    assert search.best_score_ > 0.95


def test_clone_copies_parameters_but_not_fitted_state():
    frame = make_wine_frame("pandas").to_native()
    cloned = clone(PCA(2, whiten="zca").set_output(transform="pandas").fit(WINE.data))
    assert repr(cloned) == "PCA(n_components=2, whiten='zca')"
    with pytest.raises(NotFittedError):
        cloned.transform(WINE.data)
    assert list(cloned.fit_transform(frame)) == WINE.feature_names


def test_feature_names_propagate_from_data_frame(library):
    frame = make_wine_frame(library, magnesium=WINE.data[:, 4].astype(int)).to_native()
    pca = PCA(2).fit(frame)
    assert list(pca.feature_names_in_) == WINE.feature_names
    assert_allclose(pca.transform(frame), PCA(2).fit_transform(WINE.data), atol=1e-9)
    scores = pca.set_output(transform=library).transform(frame)
    assert type(scores) is type(frame)
    assert nw.from_native(scores).columns == ["pca0", "pca1"]
    assert pca.inverse_transform(scores).shape == (178, 13)
    assert list(PCA(2).fit(pca_xp.moments(frame)).feature_names_in_) == WINE.feature_names
    assert not hasattr(pca.fit(WINE.data), "feature_names_in_")


def test_pandas_output_preserves_index():
    frame = make_wine_frame("pandas").to_native().set_axis([f"wine {i}" for i in range(178)])
    assert (
        make_pipeline(PCA(2))
        .set_output(transform="pandas")
        .fit_transform(frame)
        .index.equals(frame.index)
    )
    with sklearn.config_context(transform_output="pandas"):
        assert PCA(2).fit_transform(frame).index.equals(frame.index)


def test_errors_name_mismatched_columns(library):
    frame = make_wine_frame(library)
    names = frame.columns
    pca = PCA(2).partial_fit(frame.to_native())
    for method in pca.transform, pca.partial_fit, pca.score:
        with pytest.raises(ValueError, match="another order: 'malic_acid', 'alcohol'"):
            method(frame.select(names[1], names[0], *names[2:]).to_native())
        with pytest.raises(ValueError, match="missing: 'ash'"):
            method(frame.drop("ash").to_native())
    with pytest.raises(ValueError, match="are not numeric: 'region'"):
        pca.fit(make_wine_frame(library, region=["north"] * 178).to_native())
    with pytest.raises(ValueError, match="column 'alcohol' where the other has 'proline'"):
        pca_xp.moments(frame.to_native()) + pca_xp.moments(frame.select(names[::-1]).to_native())


def test_error_locates_null_cell(library):
    frame = nw.from_dict({"a": [1, 2, 4], "b": [1, None, 3]}, backend=library).to_native()
    for variant in frame, frame.convert_dtypes() if library == "pandas" else frame:
        with pytest.raises(ValueError, match="NaN at row 1, column 1"):
            PCA().fit(variant)


def test_fit_accepts_integer_labels_and_boolean_columns():
    frame = pytest.importorskip("pandas").DataFrame({0: [1.5, 2, 4], 1: [True, False, True]})
    pca = PCA().fit(frame)
    assert_allclose(pca.mean_, [2.5, 2 / 3])
    assert not hasattr(pca, "feature_names_in_")


def test_transform_validates_non_string_labels():
    frame = pytest.importorskip("pandas").DataFrame(WINE.data, columns=range(2000, 2013))
    with pytest.raises(ValueError, match="another order: '2012'"):
        PCA(2).fit(frame).transform(frame.iloc[:, ::-1])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="requires a long double")
def test_mixed_frame_preserves_nanosecond_timestamps(library):
    columns = {"time": np.arange(178) ** 2, "ash": WINE.data[:, 2]}
    expected = PCA().fit_transform(np.column_stack(list(columns.values())))
    columns["time"] += 1_700_000_000_000_000_000
    scores = PCA().fit_transform(nw.from_dict(columns, backend=library).to_native())
    assert_allclose(scores, expected, atol=1e-8)


def test_pandas_output_rejects_three_dimensional_scores():
    with pytest.raises(ValueError, match="cannot become a pandas table"):
        PCA(2).fit(WINE.data).set_output(transform="pandas").transform(np.ones((2, 2, 13)))


def test_metadata_routing_passes_weights_only_on_request():
    weights = np.arange(178) % 4

    def fit_pipeline(pca):
        classifier = LogisticRegression().set_fit_request(sample_weight=True)
        return clone(make_pipeline(pca, classifier)).fit(
            WINE.data, WINE.cultivar, sample_weight=weights
        )[0]

    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        PCA().set_fit_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(ValueError, match=r"PCA\.set_fit_request"):
            fit_pipeline(PCA(2, standardize=True))
        for is_requested, expected in (True, weights.sum()), (False, 178):
            pca = PCA(2, standardize=True).set_fit_request(sample_weight=is_requested)
            assert fit_pipeline(pickle.loads(pickle.dumps(pca))).n_samples_ == expected


def test_labeled_xarray_features_must_keep_their_order():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(WINE.data, {"feature": WINE.feature_names}, ("wine", "feature"))
    pca = PCA(2).fit(x)
    assert_allclose(pca.transform(x), pca.transform(WINE.data))
    with pytest.raises(ValueError, match="in another order"):
        pca.transform(x[:, ::-1])


def test_record_batches_and_128_bit_integers_are_tables():
    batches = pytest.importorskip("pyarrow").table(make_wine_frame("pyarrow")).to_batches(50)
    assert_allclose(PCA(2).fit(batches).components_, PCA(2).fit(WINE.data).components_, atol=1e-9)
    polars, values = pytest.importorskip("polars"), np.round(WINE.data).astype(int)
    table = polars.DataFrame(values).cast(polars.Int128)
    assert_allclose(PCA(2).fit_transform(table), PCA(2).fit_transform(values), atol=1e-9)


def test_incremental_pca_truncates_to_a_variance_ratio():
    truncated = pca_xp.IncrementalPCA(4).fit(WINE.data).truncate_components(0.5)
    assert_allclose(truncated.transform(WINE.data), PCA(1).fit_transform(WINE.data), atol=1e-9)

"""Threads, arrays that a caller edits, and parameters that change after a fit."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.counters import count_operations
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
X = make_matrix_with_spectrum(4000, 20)
ARRAY_ATTRIBUTES = (
    *("components_", "singular_values_", "explained_variance_", "explained_variance_ratio_"),
    *("loadings_", "mean_", "scale_"),
)


@pytest.fixture
def frequent_thread_switches():
    original = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(original)


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.usefixtures("frequent_thread_switches")
def test_concurrent_batches_and_reads_keep_every_row(is_layer):
    pca, x = (pca_xp.nn.PCA(20, 3), torch.tensor(X)) if is_layer else (PCA(3), X)

    def add_batch(index):
        pca.partial_fit(x[20 * index : 20 * index + 20])
        if index % 5 == 0:
            assert (pca(x[:2]) if is_layer else pca.transform(x[:2])).shape == (2, 3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_batch, range(200)))
    fitted = pca.to_estimator() if is_layer else pca
    assert fitted.n_samples_ == 4000
    assert_accuracy_guarantee(fitted, X)


@pytest.mark.parametrize("name", ARRAY_ATTRIBUTES)
def test_editing_a_fitted_array_does_not_change_the_model(xp, name):
    x = xp.asarray(X[:100])
    pca = PCA(3, whiten=True, standardize=True).fit(x)
    expected, array = to_numpy(getattr(pca, name)).copy(), getattr(pca, name)
    if xp.name != "numpy" or array.flags.writeable:
        array *= 55
    assert_array_equal(to_numpy(getattr(pca, name)), expected)
    assert_allclose(to_numpy(pca.transform(x)).std(axis=0, ddof=1), 1)


def test_a_file_and_a_layer_have_the_parameters_of_the_fit(tmp_path):
    pca = PCA().fit(X).set_params(n_components=8, standardize=True, center=False, whiten=True)
    pickle.loads(pickle.dumps(pca)).save(tmp_path / "model")
    for restored in (
        pca_xp.load(tmp_path / "model"),
        pca_xp.nn.PCA.from_estimator(pca).to_estimator(),
    ):
        assert restored.n_components in (None, 20)
        assert (restored.standardize, restored.center, restored.whiten) == (False, True, True)
        assert_allclose(restored.transform(X), pca.transform(X), atol=1e-12)


def test_integer_labels_stay_labels_in_a_file(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X[:, :3], columns=[2020, 2021, 2022])
    PCA().fit(frame).save(tmp_path / "model")
    loaded = pca_xp.load(tmp_path / "model")
    assert not hasattr(loaded, "feature_names_in_")
    with pytest.raises(ValueError, match="another order"):
        loaded.transform(frame[[2021, 2020, 2022]])


def test_alternating_batches_and_transforms_take_constant_work():
    pca, batch = PCA(3), torch.tensor(X[:20])

    def add_and_transform():
        pca.partial_fit(batch).transform(batch)

    counts = [count_operations(add_and_transform) for _ in range(30)]
    assert counts[-1].operations == counts[2].operations
    assert len(pickle.dumps(pca)) < 4 * 8 * 20**2  # the scatter matrix and its factor


@pytest.mark.parametrize("row_count", [50, 4000])
def test_stored_statistics_contain_no_row(row_count, tmp_path):
    x = X[:row_count]
    PCA(3).partial_fit(x).save(tmp_path / "stream", resumable=True)
    contents = pickle.dumps([PCA(3).partial_fit(x), pca_xp.moments(x)])
    contents += (tmp_path / "stream").read_bytes()
    assert not any(row[:2].tobytes() in contents for row in x)

"""What `FactorAnalysis` and `FastICA` share with `PCA`: protocols, containers and storage."""

import pickle
import pickletools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pca_xp
from pca_xp import FactorAnalysis, FastICA
from tests.support.mixtures import simulate_mixture

_rng = np.random.default_rng(1)
X = simulate_mixture(2000, 2)[0] @ _rng.normal(size=(2, 6)) + _rng.normal(3, 0.3, (2000, 6))


@pytest.fixture(params=["FactorAnalysis", "FastICA"])
def estimator(request):
    return (
        FastICA(2, fun="exp")
        if request.param == "FastICA"
        else FactorAnalysis(2, rotation="promax")
    )


def read_attributes(estimator):
    names = {n for n in dir(estimator) if n.endswith("_") and not n.startswith("_")}
    return {n: getattr(estimator, n, None) for n in names - {"fit_state_", "fit_report_"}}


@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit", "ignore:Skipping check")
@pytest.mark.parametrize("checked", [FactorAnalysis(1), FastICA(), FastICA(2)], ids=repr)
def test_sklearn_checks_pass(checked):
    results = pytest.importorskip("sklearn.utils.estimator_checks").check_estimator(checked)
    assert sum(result["status"] == "passed" for result in results) > 45


@pytest.mark.parametrize("container", ["sparse", "dask", "memmap", "list", "gradient"])
def test_containers_give_the_same_fit(estimator, container, tmp_path):
    np.save(tmp_path / "x.npy", X)
    create_data = {
        "sparse": lambda: scipy.sparse.csr_array(X),
        "dask": lambda: pytest.importorskip("dask.array").from_array(X, (700, 6)),
        "memmap": lambda: np.load(tmp_path / "x.npy", mmap_mode="r"),
        "list": X.tolist,
        "gradient": lambda: pytest.importorskip("torch").tensor(X, requires_grad=True),
    }
    expected = estimator.fit(X).components_
    assert_allclose(estimator.fit(create_data[container]()).components_, expected, atol=1e-7)


@pytest.mark.parametrize("as_batches", [False, True])
def test_results_return_from_the_device(estimator, as_batches):
    pytest.importorskip("torch")
    expected = estimator.fit_transform(X)
    estimator.set_params(device="cpu").fit(np.array_split(X, 3) if as_batches else X)
    assert type(estimator.components_) is np.ndarray
    assert_allclose(estimator.transform(X), expected, atol=1e-7)


def test_frames_keep_their_names(estimator):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdef"))
    scores = estimator.set_output(transform="pandas").fit_transform(frame)
    assert list(scores) == [f"{type(estimator).__name__.lower()}{i}" for i in range(2)]
    assert list(estimator.inverse_transform(scores)) == list(estimator.feature_names_in_)
    with pytest.raises(ValueError, match="in another order"):
        estimator.transform(frame.iloc[:, ::-1])


def test_files_and_pickles_keep_the_fit(estimator, dtype, tmp_path):
    x, path = X.astype(dtype), tmp_path / "model.safetensors"
    estimator.fit(x).save(path)
    content = pickle.dumps(estimator)
    assert not any("pca_xp._" in str(argument) for _, argument, _ in pickletools.genops(content))
    assert pickle.loads(content).fit_report_ == estimator.fit_report_
    for restored in pca_xp.load(path), pickle.loads(content):
        assert repr(restored) == repr(estimator)
        assert_array_equal(restored.transform(x), estimator.transform(x))
        np.testing.assert_equal(read_attributes(restored), read_attributes(estimator))
    torch = pytest.importorskip("torch")
    components = pca_xp.load(path, like=torch.empty(0)).components_
    assert torch.is_tensor(components)
    assert_allclose(components, estimator.components_, atol=1e-5)


@pytest.mark.parametrize("key", ["mixing", "unmixing"])
def test_a_file_without_a_matrix_is_damaged(estimator, key, tmp_path):
    estimator.fit(X).save(path := tmp_path / "model.safetensors")
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata["version"] == "4"  # which release 0.2.0 refuses, instead of reading a PCA
    save_file({k: v.copy() for k, v in load_file(path).items() if k != key}, path, metadata)
    with pytest.raises(ValueError, match="damaged"):
        pca_xp.load(path)


def test_editing_an_attribute_does_not_change_the_model(estimator):
    expected = pickle.dumps(estimator.fit(X))
    for values in read_attributes(estimator).values():
        if isinstance(values, np.ndarray) and values.flags.writeable:
            values[...] = 0
    assert pickle.dumps(estimator) == expected


def test_a_jax_function_can_take_the_estimator(estimator, require_library):
    x, jax = require_library("jax").asarray(X), pytest.importorskip("jax")
    expected = estimator.fit_transform(X)
    assert_allclose(jax.jit(lambda e, rows: e.transform(rows))(estimator, x), expected, atol=1e-9)


def test_the_layer_rejects_another_kind_of_model(estimator):
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="a PCA is required"):
        pca_xp.nn.PCA.from_estimator(estimator.fit(X))

"""Everything that release 0.1.0 stored still loads, and new pickles name only public classes."""

import copy
import functools
import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp.migrations import load_pickle

torch = pytest.importorskip("torch")
from safetensors.torch import load_file

DIRECTORY = Path(__file__).parents[1] / "data" / "e3ba122"
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))
X, TENSOR = EXPECTED["x"], torch.tensor(EXPECTED["x"], dtype=torch.float32)
DATA = {
    "fit-numpy": X,
    "fit-labels": X,
    "fit-torch": TENSOR,
    "fit-batched": X.reshape(3, 20, 5).astype("f4"),
}


def assert_same_scores(scores, name):
    expected = EXPECTED[name]
    assert np.asarray(scores).dtype == expected.dtype
    assert_allclose(scores, expected, atol=100 * np.finfo(expected.dtype).eps * abs(expected).max())


def repickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", DATA)
def test_old_estimators_give_the_same_scores(name):
    pytest.importorskip("pandas"), pytest.importorskip("narwhals")
    pickled, saved = (
        load_pickle(DIRECTORY / f"{name}.pickle"),
        pca_xp.load(DIRECTORY / f"{name}.safetensors"),
    )
    assert (type(pickled), pickled.get_params()) == (PCA, saved.get_params())
    for pca in pickled, repickle(pickled), saved:
        assert_same_scores(pca.transform(DATA[name]), name)
        assert (pca.svd_solver_, pca.n_features_in_) == ("covariance_eigh", 5)
    assert hasattr(repickle(pickled), "feature_names_in_") == (name == "fit-numpy")
    assert hasattr(repickle(pickled).transform(DATA[name]), "columns") == (name == "fit-numpy")


class CustomPCA(PCA):
    pass


def test_an_old_pickle_of_a_subclass_loads():
    class RenamingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return CustomPCA if name == "PCA" else super().find_class(module, name)

    pca = load_pickle(DIRECTORY / "fit-torch.pickle", lambda file: RenamingUnpickler(file).load())
    assert type(pca) is CustomPCA
    assert_same_scores(pca.transform(TENSOR), "fit-torch")


def test_an_old_unfitted_estimator_keeps_its_parameters():
    pca = load_pickle(DIRECTORY / "unfitted.pickle")
    assert repr(pca) == "PCA(n_components=2, whiten=True)"
    assert not hasattr(pca, "components_")


@pytest.mark.parametrize(("name", "data"), [("stream-numpy", X), ("stream-torch", TENSOR)])
def test_old_streams_resume(name, data):
    pca = load_pickle(DIRECTORY / f"{name}.pickle")
    for resumed in repickle(pca), pca:
        assert_same_scores(resumed.partial_fit(data[40:]).transform(data), name)


@pytest.mark.parametrize("name", ["moments-numpy", "moments-torch", "moments-scaled"])
def test_old_moments_give_the_same_fit(name):
    moments = load_pickle(DIRECTORY / f"{name}.pickle") + load_pickle(
        DIRECTORY / "moments-empty.pickle"
    )
    for own in moments, repickle(moments):
        assert_same_scores(PCA(3).fit(own).singular_values_, name)
        assert isinstance(own.mean, torch.Tensor) == (name == "moments-torch")
        assert hasattr(PCA().fit(own), "feature_names_in_") == (name == "moments-numpy")


@pytest.mark.parametrize(
    ("name", "options"), [("layer", {"standardize": True}), ("layer-zca", {"whiten": "zca"})]
)
def test_old_state_dicts_load_and_keep_their_keys(name, options):
    layer, state = pca_xp.nn.PCA(5, 2, **options), torch.load(DIRECTORY / f"{name}-state.pt")
    layer.load_state_dict(state)
    assert_same_scores(layer(TENSOR), name)
    assert set(layer.state_dict()) == {*state, "resolved"} - {"folded_bias"}


def test_an_old_pickled_layer_resumes():
    load = functools.partial(torch.load, weights_only=False)
    model = load_pickle(DIRECTORY / "layer-stream-module.pt", load)
    for resumed in copy.deepcopy(model), model:
        resumed[0].partial_fit(TENSOR[40:])
        assert_same_scores(resumed(TENSOR), "layer-stream")


@pytest.mark.filterwarnings("ignore:Trying to unpickle", "ignore:Setting the shape")
def test_an_old_joblib_pipeline_loads():
    pytest.importorskip("sklearn")
    pipeline = load_pickle(DIRECTORY / "pipeline.joblib", pytest.importorskip("joblib").load)
    assert_same_scores(pipeline.transform(X), "pipeline")


def test_the_old_names_exist_only_during_a_migration():
    load_pickle(DIRECTORY / "stream-numpy.pickle")
    assert "pca_xp._data.stream" not in sys.modules
    with pytest.raises(ImportError, match="load_pickle"):
        pickle.loads((DIRECTORY / "fit-numpy.pickle").read_bytes())


def test_pickles_name_only_public_modules_and_contain_no_rows():
    layer = pca_xp.nn.PCA(5, 2).fit(TENSOR.split(30))
    content = pickle.dumps([PCA(2).fit(X), PCA(2).partial_fit(X), pca_xp.moments(X), layer])
    texts = {text for _, text, _ in pickletools.genops(content) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("pca_xp")} == {"pca_xp", "pca_xp.nn"}
    assert X[7].tobytes() not in content


def test_newer_versions_are_rejected():
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        PCA().__setstate__({**PCA().__getstate__(), "version": 2})
    layer = pca_xp.nn.PCA(5, 2).fit(TENSOR)
    state = layer.state_dict()
    state._metadata[""]["version"] = 4
    with pytest.raises(RuntimeError, match=r"version 4.*Upgrade"):
        layer.load_state_dict(state)


def test_files_of_release_0_2_load_and_resume():
    directory, expected = DIRECTORY.parent / "version-0.2", PCA(2).fit_transform(X)
    scores = pca_xp.load(directory / "graded.safetensors").transform(X * [1e15, 1, 1, 1, 1])
    assert_allclose(np.cov(scores.T), np.eye(5), atol=1e-6)
    stream = pca_xp.load(directory / "stream.safetensors").partial_fit(X[20:])
    moments = pca_xp.load_moments(directory / "moments.safetensors") + pca_xp.moments(X[20:])
    layer = pca_xp.nn.PCA(5, 2)
    layer.load_state_dict(load_file(directory / "layer-stream.safetensors"))
    layer.partial_fit(torch.tensor(X[20:]))
    for pca in stream, PCA(2).fit(moments), layer.to_estimator():
        assert_allclose(pca.transform(X), expected, atol=1e-9)

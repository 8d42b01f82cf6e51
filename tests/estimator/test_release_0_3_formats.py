"""The formats that release 0.3.0 introduced still load, whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA

DIRECTORY = Path(__file__).parents[1] / "data" / "release-0.3.0"
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))
X = EXPECTED["x"]


def read_pickle_and_file(name, load=pca_xp.load):
    content = (DIRECTORY / f"{name}.pickle").read_bytes()
    return pickle.loads(content), load(DIRECTORY / f"{name}.safetensors")


def assert_fit_of_all_rows(pca):
    expected = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)
    assert_allclose(pca.singular_values_, expected, rtol=1e-9, atol=1e-12 * expected[0])


@pytest.mark.parametrize("name", ["factors", "sources"])
def test_factor_analysis_and_ica_give_the_same_scores(name):
    for model in read_pickle_and_file(name):
        assert_allclose(model.transform(X[:, :5]), EXPECTED[name], atol=1e-9)


def test_streams_and_moments_resume_with_their_smallest_component():
    for stream in read_pickle_and_file("stream"):
        assert_fit_of_all_rows(stream.partial_fit(X[40:]))
    for moments in read_pickle_and_file("moments", pca_xp.load_moments):
        assert_fit_of_all_rows(PCA().fit(moments + pca_xp.moments(X[40:])))


def test_a_layer_and_a_collector_resume():
    torch = pytest.importorskip("torch")
    layer, rows = pca_xp.nn.PCA(6, 6, dtype=torch.float64), torch.tensor(X[40:])
    layer.load_state_dict(torch.load(DIRECTORY / "layer-state.pt"))
    layer.partial_fit(rows)
    assert_fit_of_all_rows(layer.to_estimator())
    model = torch.nn.Sequential(torch.nn.Identity())
    collector = pca_xp.nn.ActivationCollector(model, "0")
    collector.load_state_dict(torch.load(DIRECTORY / "collector-state.pt"))
    with collector:
        model(rows)
    assert_fit_of_all_rows(collector.compute_fits()["0"])

"""The compiled and the exported layer preprocess as the eager one does."""

import pytest

import pca_xp
from tests.fit.test_hard_inputs import HARD
from tests.support.onnx_runtime import run_in_onnx_runtime

torch = pytest.importorskip("torch")
# PyTorch's compiler and exporters warn about their own internals.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_same_scores(actual, expected):
    tolerance = 20 * torch.finfo(expected.dtype).eps * float(expected.abs().max())
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", HARD)
def test_tracing_does_not_change_the_scores_of_hard_inputs(name):
    x = torch.tensor(HARD[name])
    layer = pca_xp.nn.PCA(x.shape[1], 2).fit(x)
    torch.compiler.reset()
    assert_same_scores(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))
    assert_same_scores(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_onnx_centers_long_integers_exactly(tmp_path):
    x = torch.tensor(HARD["nanoseconds"])
    layer = pca_xp.nn.PCA(6, 2).fit(x).eval()
    assert_same_scores(run_in_onnx_runtime(layer, x, tmp_path), layer(x))

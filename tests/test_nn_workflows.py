"""Masks, checkpoints, truncation and deferred initialization of the layer."""

import io

import numpy as np
import pytest

import pca_xp
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from pca_xp.nn import PCA

X = make_matrix_with_spectrum(600, 16, offset=100, dtype="f4")
MASK = (np.arange(50) < np.arange(12)[:, None] * 4 + 2).astype(np.int64)
WEIGHTS = np.arange(600).reshape(12, 50) % 3 + 0.5


@pytest.mark.parametrize("method", ["tensor", "channels first", "batches", "partial_fit"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("block_bytes", [1 << 12, 1 << 22])
def test_masked_positions_are_ignored(torch_xp, method, is_weighted, block_bytes, set_block_bytes):
    set_block_bytes(block_bytes)
    tokens = torch_xp.asarray(np.where(MASK[..., None], X.reshape(12, 50, 16), np.nan))
    mask = torch_xp.asarray(MASK)
    weights = torch_xp.asarray(np.where(MASK, WEIGHTS, np.nan)) if is_weighted else [None] * 12
    layer, options = PCA(16, 3), {"mask": mask, "sample_weight": weights if is_weighted else None}
    if method == "tensor":
        layer.fit(tokens, **options)
    elif method == "channels first":
        layer = PCA(16, 3, dim=1).fit(tokens.mT, **options)
    elif method == "batches":
        layer.fit(range(12), lambda i: (tokens[i], mask[i].bool(), weights[i]))
    else:
        layer.partial_fit(tokens[:1], mask=0 * mask[:1])
        layer.partial_fit(tokens, **options)
    is_kept = MASK.ravel() > 0
    expected_weights = WEIGHTS.ravel()[is_kept] if is_weighted else None
    assert_accuracy_guarantee(layer.to_estimator(), X[is_kept], weights=expected_weights)


def test_invalid_masks_and_kept_nan_are_reported():
    tokens, mask = torch.tensor(X).reshape(12, 50, 16), torch.tensor(MASK)
    with pytest.raises(ValueError, match=r"mask has the shape \(50, 12\).*\(12, 50\)"):
        PCA(16, 3).fit(tokens, mask=mask.T)
    with pytest.raises(ValueError, match="mask contains -1"):
        PCA(16, 3).partial_fit(tokens, mask=mask - 1)
    with pytest.raises(ValueError, match="extract"):
        PCA(16, 3).fit([tokens], mask=mask)
    tokens[2, 1, 5] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 101, column 5"):
        PCA(16, 3).fit(tokens, mask=mask)


@pytest.mark.parametrize("split_index", [0, 1, 300])
def test_a_checkpoint_resumes(torch_xp, split_index):
    x, file = torch_xp.asarray(X), io.BytesIO()
    first, second = (torch.nn.Sequential(PCA(16, 3, whiten=True)).to(x.device) for _ in range(2))
    first[0].partial_fit(x[:split_index])
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for model in first, second:
        model[0].partial_fit(x[split_index:])
    torch.testing.assert_close(second(x), first(x), atol=1e-5, rtol=0)
    assert_accuracy_guarantee(second[0].to_estimator(), X)


def test_finalize_drops_the_statistics():
    layer = PCA(16, 3)
    layer.partial_fit(torch.tensor(X))
    assert "stream_scatter" in layer.finalize(keep_statistics=True).state_dict()
    assert layer.finalize().state_dict().keys() == PCA(16, 3).state_dict().keys()
    with pytest.raises(ValueError, match="keep_statistics=True"):
        layer.partial_fit(torch.tensor(X))


def test_a_damaged_checkpoint_changes_nothing():
    layer = PCA(16, 3).fit([torch.tensor(X)])
    state = PCA(16, 3).fit([torch.tensor(X[:9])]).state_dict()
    with pytest.raises(RuntimeError, match="stream was cast"):
        layer.load_state_dict({key: tensor.float() for key, tensor in state.items()})
    assert layer.n_samples == 600


@pytest.mark.parametrize("standardize", [False, True])
def test_truncation_and_residuals_match_the_estimator(torch_xp, standardize):
    maps = torch_xp.asarray(X).reshape(12, 50, 16).mT
    layer = PCA(16, 8, standardize=standardize, dim=1).fit(maps).truncate_components(3)
    expected = pca_xp.PCA(3, standardize=standardize).fit(X)
    assert layer.out_features == 3
    assert layer.to_estimator().get_params() == expected.get_params()
    np.testing.assert_allclose(
        to_numpy(layer.to_estimator().noise_variance_), expected.noise_variance_, 1e-4
    )
    torch.compiler.reset()
    compiled = torch.compile(layer.compute_residuals, fullgraph=True, backend="eager")
    for function in layer.compute_residuals, compiled:
        residuals = to_numpy(function(maps).mT).reshape(X.shape)
        np.testing.assert_allclose(residuals, expected.compute_residuals(X), atol=1e-4)


def test_a_layer_from_the_meta_device_is_not_fitted():
    x = torch.tensor(X)
    fitted = PCA(16, 3).fit(x)
    expected = fitted(x)
    for layer in PCA(16, 3, device="meta"), PCA(16, 3).fit(x).to("meta"), PCA(16, 3):
        torch.nn.Sequential(layer).to_empty(device="cpu")
        with pytest.raises(ValueError, match="not fitted"):
            layer(x)
        layer.load_state_dict(fitted.state_dict())
        assert torch.equal(layer(x), expected)
    assert torch.equal(fitted.to_empty(device="cpu")(x), expected)
    fitted.reset_parameters()
    with pytest.raises(ValueError, match="not fitted"):
        fitted(x)


def test_to_linear_keeps_the_digits_that_a_large_mean_cancels(torch_xp):
    x = torch_xp.asarray(X + np.float32(1e5))
    layer = PCA(16, 3, whiten=True).fit(x)
    assert isinstance(layer.to_linear(), torch.nn.Linear)
    torch.testing.assert_close(layer.to_linear()(x), layer(x), atol=1e-5, rtol=0)


def test_a_resumed_stream_keeps_its_columns_and_options():
    frame = pytest.importorskip("pandas").DataFrame(X[:, :3], columns=list("abc"))
    state, layer = (
        PCA(3, 2, standardize=True).fit([frame]).state_dict(),
        PCA(3, 2, standardize=True),
    )
    layer.load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        layer.partial_fit(frame[list("bac")])
    with pytest.raises(RuntimeError, match="standardize=True"):
        PCA(3, 2).load_state_dict(state)


@pytest.mark.parametrize("offset", [10**11, 17 * 10**17])
def test_a_float32_cast_keeps_long_integers_exact(offset):
    x = torch.tensor(X * 1000).long() + offset
    layer = PCA(16, 3).fit(x)
    expected = layer(x)
    torch.testing.assert_close(layer.float()(x).double(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_a_compiled_layer_overflows_to_infinity_where_the_eager_one_raises(scale):
    layer = PCA(16, 3, whiten=scale < 1).fit(torch.tensor(X).double() * scale)
    torch.compiler.reset()
    assert torch.compile(layer, backend="eager")(torch.tensor(X)).isinf().all()
    with pytest.raises(ValueError, match="overflow"):
        layer(torch.tensor(X))

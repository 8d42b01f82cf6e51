"""Whole fits through the fast kernels: on a GPU, and on CPU tensors with modeled tensor cores."""

import functools
import pickle

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._backends.arrays import Block, Preprocessing
from pca_xp._backends.kernels import get_fast_kernels
from pca_xp._backends.registry import override_backend
from tests.fit.test_hard_inputs import HARD
from tests.support.accuracy import assert_accuracy_guarantee, compute_error_ratios
from tests.support.backend_variants import create_simulated_backend, create_simulated_kernels
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
X = make_matrix_with_spectrum(1500, 40, dtype="f4")
STEEP = make_matrix_with_spectrum(1500, 40, np.logspace(0, -5, 40), dtype="f4")


def get_kernel_names(pca):
    assert pca.fit_report_.kernel_failures == ()
    return [attempt.kernels for attempt in pca.fit_report_.attempts]


@pytest.mark.parametrize("solver", ["auto", "subspace_iteration", "randomized"])
@pytest.mark.parametrize("shape", [(700, 60), (60, 700)], ids=["tall", "wide"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_fit_keeps_the_guarantee_without_promotion(fast_xp, shape, solver, options):
    x = make_matrix_with_spectrum(*shape, 0.8 ** np.arange(60), offset=0.1, dtype="f4")
    weights = np.arange(len(x)) % 4 / 2 if options else None
    pca = PCA(4, svd_solver=solver, **options).fit(fast_xp.asarray(x), sample_weight=weights)
    assert get_kernel_names(pca) == [fast_xp.kernel_name]
    assert fast_xp.owns(pca.components_)
    assert_accuracy_guarantee(pca, x, fast_xp.asarray(x), weights=weights)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("count", [2, None])
@pytest.mark.parametrize("name", HARD)
def test_hard_inputs_keep_the_guarantee(fast_xp, name, count, standardize):
    x_backend = fast_xp.asarray(HARD[name])
    pca = PCA(count, standardize=standardize).fit(x_backend)
    is_float32 = to_numpy(pca.components_).dtype == np.float32
    assert (get_kernel_names(pca)[0] == fast_xp.kernel_name) == is_float32
    assert_accuracy_guarantee(pca, HARD[name], x_backend)


@pytest.mark.parametrize("solver", ["auto", "randomized"])
@pytest.mark.parametrize("name", HARD)
def test_wide_hard_inputs_keep_the_guarantee(fast_xp, name, solver):
    x = np.tile(HARD[name][:40], 8)
    pca = PCA(3, svd_solver=solver).fit(fast_xp.asarray(x))
    assert get_kernel_names(pca)
    assert_accuracy_guarantee(pca, x, fast_xp.asarray(x))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_input_keeps_the_guarantee(fast_xp, half):
    rounded = torch.tensor(X * 300).to(getattr(torch, half))
    if fast_xp.name == "cupy":
        x_backend = fast_xp.asarray(
            to_numpy(rounded).astype(getattr(pytest.importorskip("ml_dtypes"), half, half))
        )
    else:
        x_backend = rounded.to(fast_xp.backend.device)
    pca, x = PCA(5).fit(x_backend), to_numpy(rounded)
    assert get_kernel_names(pca) == [fast_xp.kernel_name]
    assert pca.transform(x_backend).dtype == x_backend.dtype
    assert_accuracy_guarantee(pca, x, fast_xp.asarray(x))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("value", [1e6, 1e-12])
def test_a_value_outside_the_sampled_range_repeats_the_pass(fast_xp, value, standardize):
    x = np.c_[X[:, :5], np.zeros(len(X), "f4")]
    x[1001, 5] = value
    pca = PCA(1 if value > 1 else 5, standardize=standardize).fit(fast_xp.asarray(x))
    assert get_kernel_names(pca) == [fast_xp.kernel_name]
    assert (pca.fit_report_.attempts[0].pass_count >= 3) == (value > 1 or standardize)
    assert_accuracy_guarantee(pca, x)


def test_small_components_are_recomputed_in_float64(fast_xp):
    pca = PCA(30).fit(fast_xp.asarray(STEEP))
    summary = [(a.outcome, a.dtype, a.kernels) for a in pca.fit_report_.attempts]
    assert summary == [
        ("insufficient_precision", "float32", fast_xp.kernel_name),
        ("converged", "float64", "portable"),
    ]
    assert_accuracy_guarantee(pca, STEEP)


@pytest.mark.parametrize("ratio", np.logspace(-1.1, -2.3, 7))
def test_correlated_columns_keep_the_guarantee_at_the_edge_of_the_error_bound(fast_xp, ratio):
    # Truncation shrinks the entries of exact and of inexact columns by different factors.
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (4096, 1))
    inexact = (signs + 2 * ratio * rng.standard_normal((4096, 1))) * 1.1
    x = np.repeat(np.c_[signs, inexact], 16, axis=1).astype("f4")
    assert_accuracy_guarantee(PCA(2).fit(fast_xp.asarray(x)), x)


@pytest.mark.usefixtures("small_blocks")
def test_many_blocks_keep_the_guarantee(fast_xp):
    for x in X, X.T.copy():
        pca = PCA(5).fit(fast_xp.asarray(x))
        assert get_kernel_names(pca) == [fast_xp.kernel_name]
        assert_accuracy_guarantee(pca, x, fast_xp.asarray(x))


@pytest.mark.parametrize(("offset", "weight"), [(1e7, 1e-14), (1e9, 1e-20)])
def test_the_scale_follows_an_improved_estimate_of_the_mean(fast_xp, offset, weight):
    x, weights = X[:400, :8].copy(), np.ones(400)
    x[::4], weights[::4] = x[::4] + offset, weight
    assert_accuracy_guarantee(
        PCA(3).fit(fast_xp.asarray(x), sample_weight=weights), x, weights=weights
    )


@pytest.mark.parametrize("weight", [0, 1 / 1500])
def test_a_stream_accepts_batches_of_little_weight(fast_xp, weight):
    pca, weights = PCA(3), np.r_[np.ones(1500), np.full(1500, weight)]
    for batch_weights in np.split(weights, 2):
        assert pca.partial_fit(fast_xp.asarray(X), sample_weight=batch_weights).n_components_ == 3
    assert_accuracy_guarantee(pca, np.r_[X, X], weights=weights)


def test_invalid_arguments_do_not_disable_the_fast_kernels(fast_xp):
    (kernels,) = get_fast_kernels(fast_xp.backend)
    block, preprocessing = Block(fast_xp.asarray(X)), Preprocessing("no array")
    with pytest.raises((TypeError, AttributeError)):
        kernels.compute_gram_matrix(block, preprocessing, is_transposed=False)
    assert get_kernel_names(PCA(3).fit(fast_xp.asarray(X))) == [fast_xp.kernel_name]


def test_nan_is_located(fast_xp):
    x = X.copy()
    x[1001, 7] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1001, column 7"):
        PCA(3).fit(fast_xp.asarray(x))


def fit_stream(library, pca, x, weights=None):
    for rows in np.array_split(np.arange(len(x)), 15):
        pca.partial_fit(
            library.asarray(x[rows]), sample_weight=None if weights is None else weights[rows]
        )
    return pca


def test_a_stream_uses_the_fast_kernels_and_can_be_resumed(fast_xp, set_block_bytes):
    set_block_bytes(1 << 13)
    weights = np.arange(len(X)) % 3
    pca = pickle.loads(pickle.dumps(fit_stream(fast_xp, PCA(5), X[:900], weights[:900])))
    fit_stream(fast_xp, pca, X[900:], weights[900:])
    assert get_kernel_names(pca) == [fast_xp.kernel_name]
    assert_accuracy_guarantee(pca, X, weights=weights)


@pytest.mark.parametrize(
    ("x", "options"),
    [(STEEP, {"n_components": 30}), (X, {"n_components": 0.9}), (X, {"standardize": True})],
)
def test_a_stream_uses_float64_where_split_products_could_fail(fast_xp, x, options):
    pca = fit_stream(fast_xp, PCA(**{"n_components": 5, **options}), x)
    assert get_kernel_names(pca) == ["portable"]
    assert_accuracy_guarantee(pca, x)


def test_a_stream_keeps_the_guarantee_when_later_rows_dominate(fast_xp, set_block_bytes):
    set_block_bytes(1 << 13)
    x = np.r_[X[:700], X[700:] + STEEP[700:, :1] * np.float32(3000)]
    pca = fit_stream(fast_xp, PCA(8), x)
    assert get_kernel_names(pca) == [fast_xp.kernel_name]
    assert_accuracy_guarantee(pca, x)


def test_a_stream_rejects_parameters_that_its_earlier_products_cannot_serve(fast_xp):
    pca = fit_stream(fast_xp, PCA(2), STEEP)
    expected = to_numpy(pca.components_)
    with pytest.raises(ValueError, match=r"less than float64.*n_components <= 2"):
        pca.set_params(n_components=30).partial_fit(fast_xp.asarray(STEEP))
    np.testing.assert_array_equal(to_numpy(pca.components_), expected)
    pca.set_params(n_components=3).partial_fit(fast_xp.asarray(STEEP))
    assert_accuracy_guarantee(pca, np.r_[STEEP, STEEP])


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"whiten": "zca"}], ids=str)
@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_layer_uses_the_fast_kernels_and_stays_differentiable(fast_xp, offset, options):
    if fast_xp.name == "cupy":
        pytest.skip("the layer takes tensors")
    x = X + np.float32(offset)
    x_backend, expected = fast_xp.asarray(x), PCA(5, **options).fit(x.astype("f8"))
    for data in x_backend, x_backend.split(100):
        layer = pca_xp.nn.PCA(40, 5, **options).fit(data)
        assert get_kernel_names(layer) == [fast_xp.kernel_name]
        np.testing.assert_allclose(to_numpy(layer(x_backend)), expected.transform(x), atol=3e-4)
    restored = expected.inverse_transform(expected.transform(x))
    np.testing.assert_allclose(to_numpy(layer.inverse(layer(x_backend))), restored, 2e-7, 3e-4)
    layer(x_backend.requires_grad_()).sum().backward()
    torch.testing.assert_close(x_backend.grad[0], layer.to_linear().weight.sum(0).detach().float())


def test_whitening_of_small_components_avoids_16_bit_products(fast_xp):
    x_backend = fast_xp.asarray(STEEP)
    pca = PCA(25, whiten=True).fit(x_backend)
    components, deviations = to_numpy(pca.components_), to_numpy(pca.explained_variance_) ** 0.5
    expected = (STEEP - STEEP.mean(0, dtype="f8")) @ components.T / deviations
    np.testing.assert_allclose(to_numpy(pca.transform(x_backend)), expected, atol=2e-3)


@pytest.mark.parametrize(("run_length", "is_accurate"), [(None, True), (131_072, False)])
def test_long_accumulation_runs_break_the_guarantee(run_length, is_accurate):
    x = make_matrix_with_spectrum(131_072, 8, np.logspace(0, -0.7, 8), dtype="f4")
    options = {"gram_run_length": run_length} if run_length else {}
    with override_backend(
        create_simulated_backend(functools.partial(create_simulated_kernels, **options))
    ):
        pca = PCA().fit(torch.tensor(x))
    assert get_kernel_names(pca) == ["split"]
    assert (max(compute_error_ratios(pca, x).values()) <= 1) == is_accurate


class FaultyHalfOps:
    def __init__(self, backend, fault):
        from pca_xp._backends.cuda.torch_ops import TorchHalfOps

        self.split_block, self.split_bytes_per_element = TorchHalfOps(backend).split_block, 0
        self._fault, self.is_enabled = fault, True

    def multiply_batches(self, left, right):
        if self._fault == "exception":
            raise RuntimeError("no kernel image is available")
        return (left @ right).float() if self._fault == "mismatch" else left.float() @ right.float()


@pytest.mark.parametrize("fault", ["mismatch", "exception"])
def test_portable_kernels_replace_faulty_ones(fault):
    from pca_xp._backends.cuda.split import SplitKernels

    backend = create_simulated_backend(lambda own: SplitKernels(own, FaultyHalfOps(own, fault)))
    with override_backend(backend):
        for _ in range(2):
            pca = PCA(5).fit(torch.tensor(X))
            assert [attempt.kernels for attempt in pca.fit_report_.attempts] == ["portable"]
            assert_accuracy_guarantee(pca, X, torch.tensor(X))
    cause = "differs from the portable result" if fault == "mismatch" else "no kernel image"
    assert "portable kernels replaced the split kernels" in repr(pca.fit_report_)
    assert cause in repr(pca.fit_report_)

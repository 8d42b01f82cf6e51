from unittest import mock

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._fit import autodiff
from tests.support.accuracy import SOLVERS
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")


def compute_all_outputs(x, sample_weight=None, **options):
    pca = PCA(**options)
    scores = pca.fit_transform(x, sample_weight=sample_weight)
    return (
        *(scores, pca.components_, pca.explained_variance_, pca.explained_variance_ratio_),
        *(pca.singular_values_, pca.noise_variance_, pca.loadings_, pca.inverse_transform(scores)),
        pca.mean_ + (0 if pca.scale_ is None else pca.scale_),
    )


def assert_gradients_correct(function, x):
    assert torch.autograd.gradcheck(function, x.requires_grad_(), fast_mode=x.numel() > 100)


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("shape", [(90, 70), (70, 90)])
def test_gradients_are_correct_for_each_solver(torch_xp, shape, solver):
    x = torch_xp.asarray(make_matrix_with_spectrum(*shape, 0.5 ** np.arange(70)))
    assert PCA(3, svd_solver=solver).fit(x).svd_solver_ == solver
    assert_gradients_correct(lambda x: compute_all_outputs(x, n_components=3, svd_solver=solver), x)


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": None},
        {"standardize": True},
        {"standardize": True, "center": False},
        {"whiten": True},
        {"whiten": "zca", "whiten_eps": 0.1},
        {"standardize": True, "sample_weight": np.arange(9) / 2},
    ],
    ids=str,
)
def test_gradients_are_correct_for_each_option(torch_xp, options):
    assert_gradients_correct(
        lambda x: compute_all_outputs(x, **{"n_components": 2, **options}),
        torch_xp.asarray(make_matrix_with_spectrum(9, 4)),
    )


def test_gradients_are_correct_for_batched_fit(torch_xp):
    x = torch_xp.asarray(
        np.stack([make_matrix_with_spectrum(7, 4, seed=seed) for seed in range(3)])
    )
    assert_gradients_correct(
        lambda x: compute_all_outputs(x, n_components=2, batched=True, standardize=True), x
    )


def test_log_likelihood_gradient_is_correct(torch_xp):
    assert_gradients_correct(
        lambda x: PCA(2).fit(x).score(x), torch_xp.asarray(make_matrix_with_spectrum(9, 4))
    )


@pytest.mark.parametrize(
    "x",
    [
        np.c_[make_matrix_with_spectrum(10, 4), np.zeros((10, 2))],
        make_matrix_with_spectrum(10, 6, [3, 2]),
        make_matrix_with_spectrum(10, 6, [3, 2, 1, 1, 1]),
    ],
    ids=["zero columns", "low rank", "tied"],
)
def test_gradients_are_correct_with_tied_discarded_eigenvalues(torch_xp, x):
    assert_gradients_correct(lambda x: compute_all_outputs(x, n_components=2), torch_xp.asarray(x))


def test_reconstruction_gradient_is_correct_with_tied_kept_eigenvalues(torch_xp):
    def reconstruct(x):
        pca = PCA(2)
        return pca.inverse_transform(pca.fit_transform(x))

    assert_gradients_correct(
        reconstruct, torch_xp.asarray(make_matrix_with_spectrum(10, 5, [2, 2, 1, 0.5]))
    )


@pytest.mark.parametrize("whiten", [False, True])
def test_gradients_are_finite_beyond_the_rank(torch_xp, dtype, whiten):
    x = torch_xp.asarray(
        np.c_[make_matrix_with_spectrum(10, 3), np.ones((10, 2))].astype(dtype)
    ).requires_grad_()
    sum(
        output.sum() for output in compute_all_outputs(x, standardize=True, whiten=whiten)
    ).backward()
    assert x.grad.isfinite().all()


def test_no_grad_and_partial_fit_build_no_graph():
    x = torch.tensor(make_matrix_with_spectrum(9, 4), requires_grad=True)
    with torch.no_grad():
        assert not PCA(2).fit_transform(x).requires_grad
    assert not PCA(2).partial_fit(x).components_.requires_grad


def test_transform_is_differentiable_after_inference_mode_fit():
    x = torch.tensor(make_matrix_with_spectrum(9, 4), requires_grad=True)
    with torch.inference_mode():
        pca = PCA(2)
        pca.fit_transform(x * 1)
    pca.transform(x).sum().backward()
    torch.testing.assert_close(x.grad[0], pca.components_.sum(0))


@pytest.mark.parametrize("options", [{}, {"standardize": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_unsupported_derivatives_of_a_fit_raise(torch_xp, options):
    x = torch_xp.asarray(make_matrix_with_spectrum(12, 3))
    functional, forward_ad = torch.autograd.functional, torch.autograd.forward_ad

    def compute_loss(x):
        pca = PCA(2, **options).fit(x)
        return (pca.scale_ if options else pca.components_[0]).pow(3).sum()

    for differentiate in functional.hessian, lambda f, x: functional.jvp(f, x, x):
        with pytest.raises(RuntimeError, match="first derivatives in reverse mode only"):
            differentiate(compute_loss, x)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        compute_loss(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(TypeError, match=r"\.backward\(\)"):
        torch.func.grad(compute_loss)(x)
    with pytest.raises(TypeError, match="batched=True"):
        torch.func.vmap(compute_loss)(x[None])
    with pytest.raises(ValueError, match=r"sample_weight\.detach"):
        PCA(2).fit(x, sample_weight=x[:, 0].abs().requires_grad_())


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_every_derivative_of_a_fitted_model_is_correct(torch_xp):
    x = torch_xp.asarray(make_matrix_with_spectrum(600, 5))
    pca = PCA(2, whiten=True, standardize=True).fit(x)
    layer = pca_xp.nn.PCA.from_estimator(pca)
    for function in pca.transform, pca.score, pca.compute_residuals, layer, layer.compute_residuals:
        direction = x.flip(0)
        expected = (function(x + 1e-3 * direction) - function(x - 1e-3 * direction)) / 2e-3
        actual = torch.func.jvp(function, (x,), (direction,))[1]
        np.testing.assert_allclose(
            actual.cpu(), torch.as_tensor(expected, dtype=x.dtype).cpu(), atol=1e-8
        )
        assert torch.func.vmap(function)(torch.stack([x, x])).shape[0] == 2
        assert torch.autograd.gradgradcheck(function, x[:3].clone().requires_grad_())


def test_gradients_are_correct_with_weights_for_each_matrix(torch_xp):
    x = torch_xp.asarray(np.stack([make_matrix_with_spectrum(8, 3, seed=seed) for seed in (0, 1)]))
    weights = np.array([[1, 2, 1, 1, 3, 1, 0, 0], [1] * 8])
    options = {"batched": True, "standardize": True, "whiten": True}
    assert_gradients_correct(lambda x: PCA(2, **options).fit_transform(x, None, weights), x)


@pytest.mark.parametrize("count", [3, 4])
def test_gradients_are_correct_for_graded_columns(count):
    x = torch.tensor(make_matrix_with_spectrum(50, 4, offset=0) * [1e4, 1, 1, 1]).float()
    factors, gradients = torch.tensor(make_matrix_with_spectrum(50, count, seed=1)), []
    for x_backend in x.clone().requires_grad_(), x.double().requires_grad_():
        (PCA(count, whiten=True).fit_transform(x_backend) * factors).sum().backward()
        gradients.append(x_backend.grad.double())
    errors = (gradients[0] - gradients[1]).norm(dim=0) / gradients[1].norm(dim=0)
    assert errors.max() < 1e-3


@pytest.mark.parametrize("scale", [1e7, 1e10])
def test_float64_gradients_are_correct_for_graded_columns(scale):
    x, scales = (
        torch.tensor(make_matrix_with_spectrum(12, 4)),
        torch.tensor([scale, 1, 1, 1]).double(),
    )
    assert_gradients_correct(lambda x: PCA(3, whiten=True).fit_transform(x * scales), x)


def create_tied_data(spectrum):
    return torch.tensor(make_matrix_with_spectrum(30, len(spectrum), spectrum), requires_grad=True)


SMOOTH_OUTPUTS = {
    "zca": lambda pca, x: pca.set_params(whiten="zca").transform(x),
    "regularized zca": lambda pca, x: pca.set_params(whiten="zca", whiten_eps=0.3).transform(x),
    "inverse zca": lambda pca, x: pca.set_params(whiten="zca", whiten_eps=0.3).inverse_transform(x),
    "whitened lengths": lambda pca, x: pca.set_params(whiten=True).transform(x).square().sum(-1),
    "covariance": lambda pca, x: pca.get_covariance(),
    "precision": lambda pca, x: pca.get_precision(),
    "loadings": lambda pca, x: pca.loadings_ @ pca.loadings_.T,
    "likelihood": lambda pca, x: pca.score_samples(x),
    "t2": lambda pca, x: pca.hotelling_t2(x),
    "reconstruction": lambda pca, x: pca.inverse_transform(pca.transform(x)),
    "truncated": lambda pca, x: pca.truncate_components(pca.n_components_).hotelling_t2(x),
}


@pytest.mark.parametrize("name", SMOOTH_OUTPUTS)
@pytest.mark.parametrize(
    ("spectrum", "count"), [([1, 1, 1, 1], None), ([3, 2, 2, 1, 1], 3), ([2, 2 + 1e-8, 1], 2)]
)
def test_smooth_outputs_have_the_right_gradient_at_ties(name, spectrum, count):
    function = SMOOTH_OUTPUTS[name]
    x = create_tied_data(sorted(spectrum, reverse=True))
    assert torch.autograd.gradcheck(lambda x: function(PCA(count).fit(x), x), x, fast_mode=True)


@pytest.mark.parametrize("gap", [0, 1e-6, 1e-5, 1e-4, 1e-3])
def test_float32_gradients_of_zca_are_accurate_near_ties(torch_xp, gap):
    x = make_matrix_with_spectrum(50, 4, 1 + gap * np.arange(4)[::-1], dtype="f4")
    weights, gradients = np.random.default_rng(0).standard_normal(x.shape), []
    for dtype in "f4", "f8":
        x_backend = torch_xp.asarray(x.astype(dtype)).requires_grad_()
        (PCA(whiten="zca").fit_transform(x_backend) * torch_xp.asarray(weights)).sum().backward()
        gradients.append(x_backend.grad.cpu().numpy())
    assert abs(gradients[0] - gradients[1]).max() < 2e-3 * abs(gradients[1]).max()


@pytest.mark.reference_costs
@pytest.mark.parametrize("shape", [(900, 1300), (1500, 800)], ids=str)
def test_a_large_backward_pass_iterates_and_matches_a_full_svd(shape, dtype):
    data = make_matrix_with_spectrum(*shape, dtype=dtype)
    x, reference = (
        torch.tensor(data, requires_grad=True),
        torch.tensor(data).double().requires_grad_(),
    )
    weights = torch.randn(shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    axes = torch.linalg.svd(reference - reference.mean(0), full_matrices=False).Vh[:4]
    (axes @ weights).square().cumsum(0).sum().backward()
    pca = PCA(4).fit(x)
    with mock.patch("pca_xp._solvers.lanczos._compute_all_eigenpairs", side_effect=AssertionError):
        (pca.components_.double() @ weights).square().cumsum(0).sum().backward()
    error = (x.grad - reference.grad).norm() / reference.grad.norm()
    assert error < (2e-3 if dtype == "float32" else 1e-7)


@pytest.mark.reference_costs
def test_a_loss_of_the_variances_solves_no_system():
    x = create_tied_data([3, 2, 1, 0.5])
    with mock.patch.object(autodiff, "solve_shifted_systems", side_effect=AssertionError):
        assert torch.autograd.gradcheck(lambda x: PCA(2).fit(x).explained_variance_ratio_, x)

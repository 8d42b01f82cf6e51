"""Removing components from rows, and the principal angles between two fits."""

import doctest

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA
from tests.support.counters import count_operations
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(200, 12, offset=50)


def remove_plainly(pca, x, indices):
    components, mean = to_numpy(pca.components_)[indices], to_numpy(pca.mean_)
    scale = to_numpy(pca.scale_) if pca.standardize else 1
    return x - (x - mean) / scale @ components.T @ components * scale


def test_removal_keeps_the_mean_and_the_other_components(xp):
    pca = PCA(4, standardize=True, whiten=True).fit(xp.asarray(X))
    result = pca.remove_components(xp.asarray(X), [0, 2])
    assert xp.owns(result)
    assert_allclose(to_numpy(result), remove_plainly(pca, X, [0, 2]), atol=1e-11)
    assert_allclose(to_numpy(result).mean(axis=0), X.mean(axis=0), atol=1e-11)
    expected_scores = to_numpy(pca.transform(xp.asarray(X))) * [0, 1, 0, 1]
    assert_allclose(to_numpy(pca.transform(result)), expected_scores, atol=1e-11)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (1, [1]),
        ([], []),
        ([3, -1, 0, 0], [0, 3]),
        (range(2), [0, 1]),
        (slice(2, None), [2, 3]),
        (np.array([2, 1]), [1, 2]),
        ([np.int32(1)], [1]),
    ],
    ids=str,
)
def test_forms_of_indices(indices, expected):
    pca = PCA(4).fit(X)
    assert_allclose(pca.remove_components(X, indices), remove_plainly(pca, X, expected))


@pytest.mark.parametrize("indices", [4, [-5], [0.0], [True, False], None, "0", [[0]]], ids=str)
def test_invalid_indices_raise(indices):
    with pytest.raises(ValueError, match=r"indices contains .* 4 components"):
        PCA(4).fit(X).remove_components(X, indices)


def test_removal_from_other_containers():
    pca = PCA(4, center=False).fit(X)
    expected = remove_plainly(pca, X, [1])
    assert_allclose(pca.remove_components(scipy.sparse.csr_array(X), 1), expected)
    stacked = X.reshape(4, 50, 12)
    assert_allclose(pca.remove_components(stacked, 1), expected.reshape(stacked.shape))
    assert pca.remove_components(X.astype(np.float16), 1).dtype == np.float16
    batched = PCA(4, batched=True).fit(stacked).remove_components(stacked, 1)
    assert_allclose(batched[2], remove_plainly(PCA(4).fit(stacked[2]), stacked[2], [1]))


@pytest.mark.parametrize("options", [{}, {"standardize": True, "whiten": "zca"}], ids=str)
def test_the_layer_removes_components_as_the_estimator_does(torch_xp, options):
    import torch

    from pca_xp import nn

    maps = torch_xp.asarray(X).reshape(8, 25, 12).mT.requires_grad_()
    layer, pca = nn.PCA(12, 4, dim=1, **options).fit(maps), PCA(4, **options).fit(X)
    expected = remove_plainly(pca, X, [0, 3]).reshape(8, 25, 12).mT
    compiled = torch.compile(
        lambda x: layer.remove_components(x, [0, -1]), backend="eager", fullgraph=True
    )
    for result in layer.remove_components(maps, torch.tensor([0, 3])), compiled(maps):
        assert_allclose(to_numpy(result), expected, atol=1e-9)
    assert torch.autograd.gradcheck(lambda x: layer.remove_components(x, 1), maps[:1, :, :2])
    assert layer.remove_components(maps.bfloat16(), 1).dtype == torch.bfloat16
    assert torch.equal(layer.remove_components(maps, []), maps)


def test_removal_never_reads_from_a_gpu(require_library):
    from pca_xp import nn

    with (library := require_library("torch:simulated")).activate():
        x = library.asarray(X.astype("f4"))
        layer = nn.PCA(12, 4).fit(x)
        assert count_operations(lambda: layer.remove_components(x, [0, 2])).read_sizes == []


def test_the_layer_has_the_fitted_attributes_of_the_estimator(torch_xp):
    from pca_xp import nn

    layer, pca = nn.PCA(12, 4, whiten=True), PCA(4).fit(X)
    for name in "components_", "explained_variance_", "explained_variance_ratio_":
        with pytest.raises(AttributeError, match="not fitted"):
            getattr(nn.PCA(12, 4), name)
        layer.reset_parameters()
        layer.partial_fit(torch_xp.asarray(X))
        getattr(layer, name).zero_()  # a copy
        assert torch_xp.owns(getattr(layer, name))
        assert_allclose(to_numpy(getattr(layer, name)), getattr(pca, name), atol=1e-9)


def test_angles_match_scipy(xp):
    first, second = PCA(5).fit(xp.asarray(X[:100])), PCA(3).fit(X[100:])
    expected = scipy.linalg.subspace_angles(to_numpy(first.components_).T, second.components_.T)
    angles = first.compute_principal_angles(second)
    assert xp.owns(angles)
    assert_allclose(to_numpy(angles), expected[::-1], atol=1e-12)
    assert_allclose(second.compute_principal_angles(first), expected[::-1], atol=1e-12)


@pytest.mark.parametrize(("dtype", "small", "atol"), [("f8", 1e-11, 1e-14), ("f4", 1e-5, 3e-7)])
def test_angles_near_zero_and_near_a_right_angle_are_accurate(dtype, small, atol):
    expected = np.array([0, small, 0.7, np.pi / 2 - small])
    basis = np.linalg.qr(X[:12])[0]
    rotated = np.cos(expected)[:, None] * basis[:4] + np.sin(expected)[:, None] * basis[4:8]
    first, second = (PCA(4, center=False).fit(b.astype(dtype)) for b in (basis[:4], rotated))
    angles = first.compute_principal_angles(second)
    assert angles.dtype == dtype
    assert_allclose(angles, expected, rtol=0, atol=atol)
    assert first.compute_principal_angles(first).max() < 1e-14


def test_angles_of_batched_fits():
    stacked = X.reshape(4, 50, 12)
    batched, single = PCA(3, batched=True).fit(stacked), PCA(2).fit(X)
    expected = [PCA(3).fit(matrix).compute_principal_angles(single) for matrix in stacked]
    assert_allclose(batched.compute_principal_angles(single), expected)
    assert_array_equal(batched.compute_principal_angles(batched).round(12), np.zeros((4, 3)))
    with pytest.raises(ValueError, match=r"\(4, 3, 12\) and \(2, 3, 12\)"):
        batched.compute_principal_angles(PCA(3, batched=True).fit(stacked[:2]))


def test_angles_require_a_fit_of_the_same_features():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X[:, :3], columns=list("abc"))
    pca = PCA(2).fit(frame)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 12\)"):
        pca.compute_principal_angles(PCA(2).fit(X))
    with pytest.raises(ValueError, match="order"):
        pca.compute_principal_angles(PCA(2).fit(frame[list("cba")]))
    with pytest.raises(ValueError, match="not fitted"):
        pca.compute_principal_angles(PCA(2))
    with pytest.raises(TypeError, match=r"numpy\.ndarray"):
        pca.compute_principal_angles(pca.components_)


@pytest.mark.parametrize("method", [PCA.remove_components, PCA.compute_principal_angles])
def test_docstring_examples_run(method):
    test = doctest.DocTestParser().get_doctest(method.__doc__, {"PCA": PCA}, "", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert attempted
    assert not failed

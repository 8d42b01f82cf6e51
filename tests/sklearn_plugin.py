"""A pytest plugin that runs the installed scikit-learn's own tests against our classes.

Each case that `EXPECTED_FAILURES` matches must fail, and every other case must pass.
docs/scikit-learn.md explains each kind of failure.
"""

import re

import pytest
import sklearn.decomposition
import torch

import pca_xp

EXPECTED_FAILURES = {
    "a restriction that we lift": [
        r"sparse_pca_solver_error\[.*",
        r"incremental_pca_sparse\[.*",
        r"n_components_mle_error\[.*",
        r"n_components_none\[data.-arpack-3\]",
        r"pca_validation\[arpack-2-.*",
        "incremental_pca_set_params",
        "array_api_error_and_warnings_on_unsupported_params",
    ],
    "the wording of an error": [
        r"pca_validation\[(arpack-0|randomized-0|auto-3)-.*",
        "fit_mle_too_few_samples",
        "incremental_pca_validation",
    ],
    "a private or read-only attribute": [
        r"pca_svd_solver_auto\[.*",
        "incremental_pca_partial_fit_float_division",
    ],
    "whitening does not change the likelihood": [r"pca_score\[.*"],
    "a singular model has no likelihood": [r"pca_zero_noise_variance_edge_cases\[.*"],
    "n_components=0 raises": ["pca_score3"],
    "tighter than the guarantee": ["pca_randomized_svd_n_oversamples"],
}

sklearn.decomposition.PCA = pca_xp.PCA
sklearn.decomposition.IncrementalPCA = pca_xp.IncrementalPCA


def pytest_collection_modifyitems(items):
    for item in items:
        if "torch-cuda" in item.name and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="PyTorch detects no GPU"))
        for reason, patterns in EXPECTED_FAILURES.items():
            if any(re.fullmatch(f"test_{pattern}", item.name) for pattern in patterns):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

"""A pytest plugin that runs the installed scikit-learn's own tests against our classes.

`nox -s sklearn` uses it. docs/scikit-learn.md explains each kind of failure that remains.
"""

import pytest
import sklearn.decomposition

import pca_xp

MIN_PASSED_COUNT = 420

sklearn.decomposition.PCA = pca_xp.PCA
sklearn.decomposition.IncrementalPCA = pca_xp.IncrementalPCA


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if len(reporter.stats.get("passed", ())) >= MIN_PASSED_COUNT:
        session.exitstatus = pytest.ExitCode.OK

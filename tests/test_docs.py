"""The examples in the README, the docs and the docstrings run and print what they show."""

import doctest
import importlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
OPTIONAL = "torch sklearn pandas narwhals matplotlib dask pyarrow tqdm"


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(page, tmp_path, monkeypatch, capsys):
    for package in OPTIONAL.split():
        pytest.importorskip(package)
    from pca_xp._cli import main

    importlib.import_module("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "pca_xp" / "_wine" / "wine.csv", tmp_path)
    test = doctest.DocTestParser().get_doctest(
        "\n".join(find_code_blocks(page, "pycon")), {}, page.name, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=FLAGS).run(test).failed
    for transcript in find_code_blocks(page, "console"):
        for command, expected_output in re.findall(r"^\$ pca-xp (.*)\n([^$]*)", transcript, re.M):
            assert main(shlex.split(command)) == 0
            assert doctest.OutputChecker().check_output(
                expected_output, capsys.readouterr().out, FLAGS
            )
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), (path, anchor)


def test_the_api_reference_has_the_current_docstrings():
    for package in "torch", "matplotlib":
        pytest.importorskip(package)
    expected = runpy.run_path(ROOT / "docs" / "generate_api.py")["format_reference"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == expected, "Run docs/generate_api.py"


@pytest.mark.parametrize(
    "module", ["pca_xp", "pca_xp._estimator.moments", "pca_xp._estimator.svd", "pca_xp.nn"]
)
def test_docstring_examples_run(module):
    failed, attempted = doctest.testmod(pytest.importorskip(module), optionflags=FLAGS)
    assert attempted
    assert not failed


def test_the_zca_recipe_whitens_patches(tmp_path, monkeypatch):
    for package in "torch", "sklearn", "matplotlib":
        pytest.importorskip(package)
    importlib.import_module("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    white = runpy.run_path(ROOT / "docs" / "recipes" / "zca_patches.py")["white"]
    assert 0.1 < white.flatten(1).var(0).mean() < 1

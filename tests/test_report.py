"""The HTML report."""

import base64
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_xp import PCA
from pca_xp._wine import load_wine
from tests.support.matrices import make_matrix_with_spectrum

pytest.importorskip("matplotlib")
from pca_xp.plot._report import render_report

WINE = load_wine()


class Page:
    def __init__(self, pca, x, **options):
        text = render_report(pca, x, **options)
        body = text[text.index("<body>") : text.index("</html>")].replace('"><figc', '"/><figc')
        self.root = ElementTree.fromstring(body)
        self.text = "\n".join(self.root.itertext())
        self.image_texts = {}
        for image in self.root.iter("img"):
            content = image.get("src").removeprefix("data:image/svg+xml;base64,")
            svg = ElementTree.fromstring(base64.b64decode(content))
            self.image_texts[image.get("alt")] = set(svg.itertext())

    def read_table(self, column_name):
        """Return the row names, the cells and their marks, of the first table with that column."""
        tables = self.root.iter("table")
        rows = next(table for table in tables if column_name in table[0].itertext())[1]
        cells = np.array([[cell.text for cell in row[1:]] for row in rows])
        is_marked = np.array([[cell.get("class") == "marked" for cell in row[1:]] for row in rows])
        return [row[0].text for row in rows], cells, is_marked


def test_report_is_self_contained_and_keeps_names_as_text():
    names = ["<script>x</script>", r"$\bad$&amp;", "{body}", "温度", "e"]
    x = WINE.data[:, :5].copy()
    x[::9, 1] = np.nan
    pca = PCA(2, standardize=True, missing="impute").fit(x)
    page = Page(
        *(pca, x),
        feature_names=names,
        row_names=[f"<b>{i}" for i in range(178)],
        labels=np.array(names)[WINE.cultivar - 1],
        label_name="<u>kind",
        rotation=pca.rotate_components("promax"),
        title="<i>wine",
        notes=["<a>read"],
    )
    assert not {node.tag for node in page.root.iter()} & {"script", "link", "a", "b", "i", "u"}
    expected = {*names, "<i>wine", "<a>read", f"<b>{pca.hotelling_t2(x).argmax()}"}
    assert expected <= set(page.text.splitlines())
    assert {*names, "<u>kind"} <= page.image_texts["Biplot"]
    assert "An ellipse would contain 95%" in page.text


@pytest.mark.parametrize("n_components", [1, "parallel"])
def test_spectrum_goes_beyond_the_kept_components(n_components):
    pca = PCA(n_components, standardize=True).fit(WINE.data)
    page = Page(pca, WINE.data)
    assert {"Kept", "Not kept", "Parallel analysis"} <= page.image_texts["Scree plot"]
    _, cells, is_marked = page.read_table("Chance")
    expected = np.linalg.eigvalsh(np.corrcoef(WINE.data.T))[::-1] ** 0.5
    assert_allclose(cells[:, 0].astype(float), expected, rtol=1e-5)
    assert (cells[:, 3] == "yes").sum() == pca.n_components_
    assert is_marked[:, 1].tolist() == [True] * 3 + [False] * 10


@pytest.mark.parametrize("standardize", [False, True])
def test_loadings_are_sorted_and_marked_beside_their_communalities(standardize):
    pca = PCA(5, standardize=standardize).fit(WINE.data)
    rotation = pca.rotate_components()
    page = Page(pca, WINE.data, rotation=rotation)
    for prefix, transformer in ("PC", pca), ("RC", rotation):
        correlations = np.corrcoef(WINE.data.T, transformer.transform(WINE.data).T)[:13, 13:]
        names, cells, is_marked = page.read_table(f"{prefix}5")
        expected = correlations[[int(name[1:]) for name in names]]
        assert_allclose(cells.astype(float), np.c_[expected, (expected**2).sum(axis=1)], atol=6e-4)
        keys = [(row.argmax(), -row.max()) for row in abs(expected)]
        assert keys == sorted(keys)
        assert (is_marked[:, :5] == (abs(expected).round(3) >= 0.4)).all()
        for first, second in (1, 2), (3, 4), (1, 5):
            plane = f"{prefix}{first} and {prefix}{second}"
            assert {f"Scores of {plane}", f"Loadings of {plane}"} <= page.image_texts.keys()


def test_report_of_one_component_plots_its_scores_and_limits_its_table():
    x = make_matrix_with_spectrum(40, 300)
    page = Page(PCA(1).fit(x), x)
    assert set(page.image_texts) == {"Scree plot", "Contributions", "Scores of PC1", "Outliers"}
    assert len(page.read_table("Communality")[0]) == 100


@pytest.mark.parametrize("indices", [None, np.arange(0, 178, 2)])
def test_outliers_have_the_limits_for_training_rows(indices):
    pca = PCA(1, standardize=True).fit(WINE.data)
    limits = pca.compute_outlier_limits(WINE.data if indices is None else WINE.data[indices])
    text = Page(pca, WINE.data, sample_indices=indices).text
    assert f"{limits.training_hotelling_t2:.4g} for Hotelling" in text
    assert f"{limits.training_reconstruction_error:.4g} for the reconstruction" in text


def test_report_explains_undefined_outlier_limits():
    x = WINE.data[:3]
    assert "Outlier limits require" in Page(PCA(center=False).fit(x), x).text

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_xp import PCA, FastICA
from pca_xp._wine import load_wine
from tests.support.matrices import make_matrix_with_spectrum

pytest.importorskip("matplotlib").use("agg")
import matplotlib.pyplot as plt

from pca_xp import plot

WINE = load_wine()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def render_and_get_texts(ax):
    ax.figure.savefig(io.BytesIO(), format="png")  # invalid mathtext raises only on rendering
    legend = ax.get_legend().get_texts() if ax.get_legend() else []
    return [text.get_text() for text in (*ax.texts, *ax.get_yticklabels(), *legend)]


def test_each_plot_shows_fitted_values(xp):
    x = xp.asarray(WINE.data)
    pca, reference = PCA(3, standardize=True).fit(x), PCA(3, standardize=True).fit(WINE.data)
    ax = plot.scree(pca)
    assert_allclose([bar.get_height() for bar in ax.patches], reference.explained_variance_ratio_)
    assert_allclose(ax.lines[0].get_ydata(), reference.explained_variance_ratio_.cumsum())

    existing_ax = plt.subplots()[1]
    assert (
        plot.scores(pca, x, xp.asarray(WINE.cultivar), components=(0, 2), ax=existing_ax)
        is existing_ax
    )
    assert (existing_ax.get_xlabel(), existing_ax.get_ylabel()) == ("PC1 (36.2%)", "PC3 (11.1%)")
    largest_class = reference.transform(WINE.data)[WINE.cultivar == 2][:, [0, 2]]
    assert_allclose(existing_ax.collections[0].get_offsets().data, largest_class, atol=1e-9)

    assert set(WINE.feature_names) <= set(
        render_and_get_texts(plot.biplot(pca, x, feature_names=WINE.feature_names))
    )
    widths = [bar.get_width() for bar in plot.loadings(pca, components=[1]).patches]
    assert_allclose(sorted(widths), sorted(reference.loadings_[:, 1]))


def test_plots_limit_artist_count_for_many_features():
    x = make_matrix_with_spectrum(1200, 1000)
    pca = PCA().fit(x)
    assert len(plot.scree(pca).patches) == 1
    assert len(plot.loadings(pca).get_yticklabels()) == 20
    assert sum(text.startswith("x") for text in render_and_get_texts(plot.biplot(pca, x))) == 15


def test_scores_plots_all_rows_for_many_classes_and_continuous_labels():
    pca = PCA(2, whiten="zca").fit(WINE.data)
    ax = plot.scores(pca, WINE.data, [f"cellar {i % 50}" for i in range(178)])
    assert len(ax.get_legend().get_texts()) == 20
    for axes in ax, plot.scores(pca, WINE.data, np.r_[np.nan, WINE.data[1:, 0]]):
        assert sum(len(points.get_offsets()) for points in axes.collections) == 178


def test_names_are_rendered_literally():
    names = [r"$\nonsense$", "_hidden", "from $1 to $2"]
    x = WINE.data[:, :3]
    pca = PCA(2).fit(x)
    assert set(names) <= set(
        render_and_get_texts(plot.scores(pca, x, np.array(names)[WINE.cultivar - 1]))
    )
    assert set(names) <= set(render_and_get_texts(plot.biplot(pca, x, feature_names=names)))
    for draw_plot in plot.loadings, plot.contributions, plot.correlation_circle:
        assert set(names) <= set(render_and_get_texts(draw_plot(pca, feature_names=names)))
    assert names[0] in render_and_get_texts(plot.outliers(pca, x, row_names=names[:1] * 178))


def test_scores_rejects_component_index_out_of_range():
    with pytest.raises(ValueError, match="1 component"):
        plot.scores(PCA(1).fit(WINE.data), WINE.data)


def test_scores_rejects_wrong_label_count():
    with pytest.raises(ValueError, match="5 labels for 178 rows"):
        plot.scores(PCA(2).fit(WINE.data), WINE.data, range(5))


def test_loadings_rejects_wrong_feature_name_count():
    with pytest.raises(ValueError, match="1 feature_names for 13"):
        plot.loadings(PCA(2).fit(WINE.data), feature_names=["a"])


def test_interpretation_plots_show_fitted_values(xp):
    x = xp.asarray(WINE.data)
    pca, reference = PCA(3, standardize=True).fit(x), PCA(3, standardize=True).fit(WINE.data)
    widths = [bar.get_width() for bar in plot.contributions(pca, components=[2]).patches]
    assert_allclose(widths, sorted(reference.contributions_[:, 2], reverse=True))

    ax = plot.correlation_circle(pca, components=(2, 0))
    endpoints = {text.get_text(): text.xy for text in ax.texts}
    assert_allclose([endpoints[f"x{i}"] for i in range(13)], reference.correlations_[:, [2, 0]])

    ax, limits = plot.outliers(pca, x, top=178), reference.compute_outlier_limits(WINE.data)
    t2, errors = reference.hotelling_t2(WINE.data), reference.reconstruction_error(WINE.data)
    assert_allclose(ax.collections[0].get_offsets().data, np.c_[t2, errors])
    assert_allclose(ax.lines[0].get_xdata(), limits.training_hotelling_t2)
    assert_allclose(ax.lines[1].get_ydata(), limits.training_reconstruction_error)
    expected = np.flatnonzero(
        (t2 > limits.training_hotelling_t2) | (errors > limits.training_reconstruction_error)
    )
    assert sorted(int(text.get_text()) for text in ax.texts) == list(expected)


def test_outliers_of_new_rows_have_the_limits_for_new_rows():
    pca, rows = PCA(3, standardize=True).fit(WINE.data[::2]), WINE.data[1::2]
    ax, limits = plot.outliers(pca, rows), pca.compute_outlier_limits(rows)
    assert limits.hotelling_t2 != limits.training_hotelling_t2
    assert_allclose(ax.lines[0].get_xdata(), limits.hotelling_t2)
    assert_allclose(ax.lines[1].get_ydata(), limits.reconstruction_error)


@pytest.mark.parametrize("draw_plot", [plot.scores, plot.biplot, plot.outliers])
def test_label_name_is_the_literal_title_of_the_legend_or_the_color_bar(draw_plot):
    pca, name = PCA(2).fit(WINE.data), r"$\kind$"
    ax = draw_plot(pca, WINE.data, WINE.cultivar, label_name=name)
    render_and_get_texts(ax)
    assert ax.get_legend().get_title().get_text() == name
    ax = draw_plot(pca, WINE.data, WINE.data[:, 0], label_name=name)
    render_and_get_texts(ax)
    assert ax.figure.axes[1].get_ylabel() == name


def test_outliers_are_named_by_pandas_index():
    table = pytest.importorskip("pandas").DataFrame(WINE.data).rename(index=lambda i: f"wine{i}")
    table.iloc[7] *= 5
    ax = plot.outliers(PCA(2, standardize=True).fit(WINE.data), table, top=1)
    assert [text.get_text() for text in ax.texts] == ["wine7"]


@pytest.mark.parametrize("feature_count", [2, 200])
def test_arrow_plots_have_equal_scales_and_names_inside_axes(feature_count):
    x = make_matrix_with_spectrum(300, feature_count)
    names = [f"a feature with a rather long name, number {i}" for i in range(feature_count)]
    pca = PCA(2).fit(x)
    for ax in (
        plot.biplot(pca, x, feature_names=names, top=8),
        plot.correlation_circle(pca, feature_names=names, top=8),
    ):
        ax.figure.draw_without_rendering()
        origin, corner = ax.transData.transform([(0, 0), (1, 1)])
        assert_allclose(*(corner - origin), rtol=0.01)
        boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts if text.get_text()]
        assert len(boxes) == min(feature_count, 8)
        assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_ellipses_contain_requested_fraction_of_each_class():
    rng = np.random.default_rng(0)
    labels = np.r_[np.arange(4000) % 2, 2, 2]  # the last class is too small for an ellipse
    x = rng.standard_normal((4002, 2)) @ [[3, 1], [0, 1]] + labels[:, None] * [4, -9]
    pca = PCA(2).fit(x)
    ax = plot.scores(pca, x, labels, confidence=0.9)
    assert len(ax.patches) == 2
    for label, ellipse in enumerate(ax.patches):
        points = pca.transform(x[labels == label])
        radii = np.linalg.norm(ellipse.get_patch_transform().inverted().transform(points), axis=1)
        assert abs(np.mean(radii < 1) - 0.9) < 0.02


def test_scree_draws_parallel_analysis_thresholds():
    selected = PCA("parallel", standardize=True).fit(WINE.data)
    expected = selected.parallel_variances_ / 13
    assert_allclose(plot.scree(selected).lines[1].get_ydata(), expected[:3])
    complete = PCA(standardize=True).fit(WINE.data)
    assert len(plot.scree(complete).lines) == 1
    assert_allclose(plot.scree(complete, parallel=True).lines[1].get_ydata(), expected)


@pytest.mark.parametrize(
    ("draw_plot", "options", "message"),
    [
        (plot.scores, {"confidence": 95}, "confidence must be"),
        (plot.outliers, {"row_names": ["a"]}, "1 row_names for 178"),
        (plot.outliers, {"top": -1}, "top must be"),
    ],
)
def test_plots_reject_invalid_options(draw_plot, options, message):
    with pytest.raises(ValueError, match=message):
        draw_plot(PCA(2).fit(WINE.data), WINE.data, **options)


@pytest.mark.parametrize("name", plot.__all__)
def test_a_plot_rejects_a_model_that_is_not_a_pca(name):
    x = np.random.default_rng(0).random((200, 3))
    arguments = [x] if name in ("scores", "biplot", "outliers") else []
    with pytest.raises(ValueError, match="is a FastICA, but a PCA is required"):
        getattr(plot, name)(FastICA(2).fit(x), *arguments)

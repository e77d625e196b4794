"""Plots draw the model's own numbers, on the axes given, under the user's own names."""

import subprocess
import sys

import gpflow
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gpflow_modular as gm
from gpflow_modular.plotting import plot_correlation, plot_fit, plot_map, plot_report


@pytest.fixture
def ax():
    return Figure().subplots()


def wave(start, stop, seed=0, shift=0.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(start, stop, 100)
    return x, np.sin(x) + shift + rng.normal(0, 0.1, 100)


def plane():
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(200, 2)) * [1, 50], columns=["a", "b"])
    return X, X["a"].to_numpy()


def curves(ax):
    return {line.get_label(): line.get_data() for line in ax.lines}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


@pytest.fixture(scope="module")
def meta():
    return gm.MetaGP(gm.fit_modules({"west": wave(0, 3), "east": wave(3, 6)})).fit()


@pytest.fixture(scope="module")
def mixed():
    (x, y), (other, z) = wave(0, 9), wave(0, 9, seed=1)
    up = gm.fit_module((x, y), name="first", output="up")
    return gm.MetaGP([up, gm.fit_module((other, 5 - z), name="second", output="down")]).fit()


def test_a_fit_shows_the_mean_its_interval_and_each_module_on_its_own_range(meta, ax):
    assert plot_fit(meta, [-1, 7], ax=ax) is ax
    assert legend(ax) == ["west", "east", "meta-GP", "95% interval"]
    x, mean = curves(ax)["meta-GP"]
    table = meta.predict(x)
    assert (x[0], x[-1]) == (-1, 7)
    np.testing.assert_allclose(mean, table["y_mean"])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(band), np.unique(table[["y_lower", "y_upper"]]))
    for module in meta.modules:
        x, mean = curves(ax)[module.name]
        assert (x[0], x[-1]) == (module.Z.min(), module.Z.max())
        np.testing.assert_allclose(mean, module.predict(x)["y_mean"])


def test_modules_are_cut_to_the_range_drawn(meta, ax):
    plot_fit(meta, [1, 2], ax=ax)
    assert legend(ax) == ["west", "meta-GP", "95% interval"]
    assert ax.get_xlim() == (1, 2)


def test_many_modules_are_thinned_under_one_label(meta, ax):
    plot_fit(meta, modules={f"copy {k}": meta.modules[0] for k in range(250)}, ax=ax)
    assert legend(ax) == ["modules", "meta-GP", "95% interval"]
    assert 50 < len(ax.lines) <= 101


def test_one_output_of_several_is_drawn_with_its_own_modules(mixed, ax):
    plot_fit(mixed, output="down", ax=ax)
    assert legend(ax) == ["second", "meta-GP", "95% interval"]
    x, mean = curves(ax)["meta-GP"]
    np.testing.assert_allclose(mean, 5 - np.sin(x), atol=0.2)


@pytest.mark.parametrize(
    "classes, drawn",
    [(["lo", "hi"], {"model": "hi"}), (["lo", "mid", "hi"], {c: c for c in ["lo", "mid", "hi"]})],
)
def test_classes_are_drawn_as_probabilities(classes, drawn, ax):
    x, y = wave(0, 6)
    labels = np.asarray(pd.cut(y, len(classes), labels=classes))
    module = gm.fit_module(
        (x, labels), likelihood=gm.likelihoods.Categorical(classes), num_inducing=6
    )
    plot_fit(module, ax=ax)
    assert legend(ax) == list(drawn)
    for label, (x, p) in curves(ax).items():
        np.testing.assert_allclose(p, module.predict(x)[f"y_p_{drawn[label]}"])


def test_times_give_a_time_axis(ax):
    when = pd.date_range("2024-03-01", periods=100, freq="h", tz="UTC")
    rows = pd.DataFrame({"level": np.sin(np.arange(100) / 10), "when": when})
    plot_fit(gm.fit_module((rows[["when"]], rows["level"])), rows, ax=ax)
    x, _ = curves(ax)["model"]
    assert (x[0], x[-1]) == (np.datetime64("2024-03-01T00"), np.datetime64("2024-03-05T03"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("when", "level")


def test_a_map_has_the_first_input_across(ax):
    X, y = plane()
    assert plot_map(gm.fit_module((X, y)), X[["b", "a"]], ax=ax) is ax
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("a", "b", "y_mean")
    assert ax.get_ylim() == (X["b"].min(), X["b"].max())
    # y equals the first input, so each band of colour lies between its own two levels.
    (filled,) = ax.collections
    for low, high, band in zip(filled.levels, filled.levels[1:], filled.get_paths()):
        across = band.vertices[:, 0]
        assert low - 0.01 < across.min() and across.max() < high + 0.01


def test_a_map_of_classes_is_on_the_scale_of_probabilities(ax):
    X, y = plane()
    module = gm.fit_module((X, y > 0.5), likelihood=gm.likelihoods.Bernoulli(), num_inducing=6)
    plot_map(module, ax=ax)
    assert ax.get_title() == "y_p_1"
    assert ax.collections[0].levels[[0, -1]].tolist() == [0, 1]


def test_correlations_are_coloured_and_numbered(mixed, ax):
    assert plot_correlation(mixed, ax=ax) is ax
    expected = mixed.output_correlation().to_numpy()
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    numbers = [float(text.get_text()) for text in ax.texts]
    np.testing.assert_allclose(numbers, expected.ravel(), atol=0.005)
    assert ticks(ax) == ["up", "down"] and ax.images[0].get_clim() == (-1, 1)


def test_the_report_puts_a_faulty_module_on_top_and_marks_it(ax):
    parts = {f"site {k}": wave(0, 6, seed=k, shift=0.5 * (k == 2)) for k in range(5)}
    meta = gm.MetaGP(gm.fit_modules(parts)).fit()
    assert plot_report(meta, ax=ax) is ax
    np.testing.assert_allclose(
        [b.get_width() for b in ax.patches], sorted(meta.report()["conflict"])
    )
    assert ticks(ax)[-1].startswith("site 2 (flagged")
    colours = [bar.get_facecolor() for bar in ax.patches]
    assert colours.count(colours[-1]) == 1


def test_a_long_report_says_that_it_was_cut(ax):
    table = pd.DataFrame({"information": np.arange(300.0), "flagged": False, "coarse": True})
    plot_report(table, column="information", ax=ax)
    assert ticks(ax) == [f"{k} (coarse)" for k in range(275, 300)]
    assert "25 of 300" in ax.get_title()


def test_names_are_never_read_as_maths_or_hidden():
    name = r"_$\oops{$"
    x, y = wave(0, 6)
    line = gm.MetaGP([gm.fit_module((pd.Series(x, name=name), y), name=name, output=name)])
    X, z = plane()
    surface = gm.fit_module((X.rename(columns={"a": name}), z), output=name)
    figure = Figure()
    axes = figure.subplots(4)
    plot_fit(line, ax=axes[0])
    plot_correlation(line, ax=axes[1])
    plot_report(line, ax=axes[2])
    plot_map(surface, ax=axes[3])
    figure.draw_without_rendering()  # as maths, the name is a syntax error
    assert "oops" in legend(axes[0])[0]


def test_without_axes_a_new_figure_is_made(meta):
    plt.switch_backend("agg")
    first, second = plot_fit(meta), plot_report(meta)
    assert first.figure is not second.figure and first.lines and second.patches
    plt.close("all")


def test_bad_arguments_are_named_before_a_figure_is_made(meta, mixed):
    stock = gpflow.models.SVGP(
        gpflow.kernels.RBF(), gpflow.likelihoods.Gaussian(), np.zeros((1, 1))
    )
    surface, figures = gm.fit_module(plane()), plt.get_fignums()
    for call, message in [
        (lambda: plot_fit(stock), "freeze"),
        (lambda: plot_fit(surface), "has 2 input"),
        (lambda: plot_fit(mixed), "output must be one of 'up', 'down'"),
        (lambda: plot_fit(meta, [1.0]), "no range"),
        (lambda: plot_fit(meta, modules=[surface]), "modules"),
        (lambda: plot_map(meta), "has 1 input"),
        (lambda: plot_map(surface, column="mean"), "'y_mean'"),
        (lambda: plot_correlation(surface), "not a FrozenModule"),
        (lambda: plot_report(surface), "report must be"),
        (lambda: plot_report(meta, column="size"), "'conflict'"),
    ]:
        with pytest.raises(gm.ArgumentError, match=message):
            call()
    assert plt.get_fignums() == figures


def test_the_package_imports_without_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; from gpflow_modular import plotting"
    subprocess.run([sys.executable, "-c", code], check=True)

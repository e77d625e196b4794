"""Effects and their intervals, and intervals of the mean."""

import gpflow
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import GRID, LIKELIHOODS, drawn, rows

import gpflow_modular as gm
from gpflow_modular.core.kernels import SlopedMatern52

pytestmark = pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
COLUMNS = ["age", "arm", "policy"]


def study(seed, sites=12, size=40):
    random, site = np.random.default_rng(seed), np.repeat(np.arange(sites), size)
    table = pd.DataFrame(
        {"site": site, "age": random.normal(50, 10, len(site)), "policy": site % 2}
    )
    table["arm"] = random.choice(["control", "drug"], len(site))
    noise = random.normal(0, 0.8, sites)[site] + random.normal(0, 0.5, len(site))
    return table.assign(y=0.03 * table.age + 0.4 * (table.arm == "drug") + noise)


def merged(table, **options):
    parts = {key: (part[COLUMNS], part.y) for key, part in table.groupby("site")}
    return gm.MetaGP(gm.fit_modules(parts), **options).fit()


@pytest.fixture(scope="module")
def fitted():
    return study(0), merged(study(0))


def test_it_is_the_mean_difference_of_the_shared_function(fitted):
    X, meta = fitted[0][:30], merged(fitted[0], deviations=False)
    mean, (covariance,) = meta.predict_f(
        pd.concat([X.assign(age=40), X.assign(age=60)]), full_cov=True
    )
    signs = np.repeat([-1, 1], 30) / 30
    estimate, sd = signs @ mean.numpy()[:, 0], np.sqrt(signs @ covariance.numpy() @ signs)
    found = meta.effect(X, "age", (40, 60), level=0.8)
    assert list(found.index) == ["y"] and list(found) == ["estimate", "sd", "lower", "upper"]
    np.testing.assert_allclose(
        found.iloc[0], [estimate, sd, *stats.norm.interval(0.8, estimate, sd)], rtol=1e-5
    )


def test_intervals_are_those_of_the_exact_analyses(fitted):
    table, meta = fitted
    means = (
        table.assign(y=table.y - 0.03 * table.age - 0.4 * (table.arm == "drug"))
        .groupby("site")
        .y.mean()
    )
    between = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    found = meta.effect(table, "policy", [0, 1]).iloc[0]
    np.testing.assert_allclose(found[["lower", "upper"]], between, atol=0.25 * np.ptp(between) / 2)
    found = meta.effect(table.drop(columns="arm"), "arm", ["control", "drug"]).iloc[0]
    assert found.lower < 0.4 < found.upper and found.sd == pytest.approx(
        1 / len(table) ** 0.5, rel=0.25
    )


def test_a_sites_placebo_is_seldom_significant():
    found = [
        merged(table := study(seed, 8, 25)).effect(table, "policy", [0, 1]) for seed in range(8)
    ]
    assert sum(not row.lower.item() < 0 < row.upper.item() for row in found) <= 1


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (("arm", ["control", "placebo"]), "levels"),
        (("weight", [0, 1]), "no column"),
        (("age", 3), "two values"),
        (("age", ["a", "b"]), "age"),
    ],
)
def test_a_bad_request_is_refused(fitted, arguments, cause):
    with pytest.raises(gm.ModularError, match=cause):
        fitted[1].effect(fitted[0], *arguments)


def test_the_sloped_kernel_is_its_two_parts_and_fit_stops_where_its_gradient_vanishes(fitted):
    X, slopes = np.random.default_rng(0).normal(size=(5, 2)), np.array([0.5, 2.0])
    kernel = SlopedMatern52(1.5, [1.0, 2.0], slopes, np.ones(2))
    dense = gpflow.kernels.Matern52(1.5, [1.0, 2.0])(X) + gpflow.kernels.Linear(slopes**2)(X - 1)
    np.testing.assert_allclose([kernel(X), kernel(X, X)], [dense, dense], atol=1e-9)
    np.testing.assert_allclose(kernel(X, full_cov=False), np.diag(dense))
    model = gm.ModularSVGP(kernel, gpflow.likelihoods.Gaussian(), X).fit(
        data := rows(150, inputs=2)
    )
    before = float(model.elbo(data))
    gpflow.optimizers.Scipy().minimize(
        model.training_loss_closure(data), model.trainable_variables, options={"maxiter": 20}
    )
    assert float(model.elbo(data)) < before + 0.3


@pytest.mark.parametrize(
    "name, link",
    [
        ("Gaussian", lambda f: f),
        ("Poisson", np.exp),
        ("Gamma", np.exp),
        ("Bernoulli", special.expit),
    ],
)
def test_the_interval_of_the_mean_is_that_of_the_function_through_the_link(name, link):
    module = gm.fit_module(drawn(name, 150), likelihood=LIKELIHOODS[name][0]())
    mean, var = (part.numpy()[:, 0] for part in module.predict_f(GRID))
    table = module.predict(GRID, level=0.9, of="mean")
    expected = link(np.transpose(stats.norm.interval(0.9, mean, np.sqrt(var))))
    np.testing.assert_allclose(table.iloc[:, -2:], expected, rtol=1e-6)
    assert set(module.predict(GRID)) <= set(table)


def test_each_class_probability_has_an_interval():
    module = gm.fit_module(drawn("Categorical", 200), likelihood=gm.likelihoods.Categorical(3))
    draws = module.predict_f_samples(GRID[:5], 20_000, full_cov=False)
    p = module.likelihood.conditional_mean(np.zeros((20_000, 5, 1)), draws)
    table = module.predict(GRID[:5], of="mean")
    np.testing.assert_allclose(table.filter(like="upper"), np.quantile(p, 0.975, 0), atol=0.02)
    for options in {"level": 95}, {"of": "median"}:
        with pytest.raises(gm.ArgumentError):
            module.predict(GRID, **options)


def test_the_plots_draw_the_models_numbers(fitted):
    plt.switch_backend("agg")
    table, meta = fitted
    ax = gm.plotting.plot_effect(meta, table[:100], "arm")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["control", "drug"]
    expected = meta.effect(table[:100], "arm", ["control", "drug"]).estimate.item()
    np.testing.assert_allclose(ax.lines[0].get_ydata().astype(float), [0, expected], atol=1e-9)
    x, y = gm.plotting.plot_effect(meta, table, "age").lines[0].get_data()
    assert np.polyfit(x, y, 1)[0] == pytest.approx(0.03, abs=0.01)
    dots = gm.plotting.plot_sites(meta).collections[1].get_offsets()
    np.testing.assert_allclose(dots[:, 0], np.sort(meta.report().offset))
    plt.close("all")


@pytest.mark.parametrize("step", ["7min", "5h", "2D", "40D"])
def test_date_labels_do_not_overlap(step):
    plt.switch_backend("agg")
    X = pd.DataFrame({"at": pd.date_range("2020-01-01", periods=100, freq=step)})
    module = gm.fit_module((X, np.sin(np.arange(100) / 9)))
    for ax in gm.plotting.plot_fit(module, X), gm.plotting.plot_effect(module, X, "at"):
        ax.figure.canvas.draw()
        boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
        assert len(boxes) > 1 and all(left.x1 < right.x0 for left, right in zip(boxes, boxes[1:]))
    plt.close("all")


def test_a_second_output_does_not_shrink_an_effect_or_its_interval():
    table = study(1, sites=4).assign(y=np.random.default_rng(0).normal(size=160))
    table = table.assign(pain=table.y, ill=table.age > 55)
    modules = [
        gm.fit_module((part[COLUMNS], part[output]))
        for output in ("pain", "ill")
        for _, part in table.groupby("site")
    ]
    alone, beside = (
        gm.MetaGP(some).fit().effect(table, "arm", ["control", "drug"]).loc["pain"]
        for some in (modules[:4], modules)
    )
    np.testing.assert_allclose(beside, alone, atol=0.2 * alone.sd)


def test_trials_with_known_errors_may_still_differ():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"dose": np.linspace(0, 1, 14), "sd": random.uniform(0.01, 0.3, 14)})
    y = X.dose + random.normal(0, 0.4, 14) + random.normal(0, X.sd)
    options = {"likelihood": gm.likelihoods.KnownNoise("sd"), "allow_disclosure": True}
    meta = gm.MetaGP(gm.fit_modules([(X[k : k + 1], y[k : k + 1]) for k in range(14)], **options))
    found = meta.fit().effect(X, "dose", [0, 1]).iloc[0]
    assert found.lower < 1 < found.upper and found.sd > 0.25

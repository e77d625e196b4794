"""`seasonal`: short modules merge into a model that forecasts, with no tuning."""

from datetime import timedelta

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import gpflow_modular as gm
from gpflow_modular.blueprints.describe import describe
from gpflow_modular.core.covariance import Traced
from gpflow_modular.core.cycles import Seasons
from gpflow_modular.data.columns import Columns
from gpflow_modular.fitting.widen import copy_of, widen

DAYS, NOISE = np.arange(240), 0.3
X = pd.DataFrame({"date": pd.date_range("2021-01-01", periods=len(DAYS))})
F = DAYS / 200 + np.sin(2 * np.pi * DAYS / 60.5) + 1.0 * (DAYS % 7 < 2)
Y = F + np.random.default_rng(0).normal(0, NOISE, len(DAYS))
PERIODS, AHEAD = ("7D", "60.5D"), slice(210, None)


def parts(X=X, y=Y):
    return [(X[start : start + 30], y[start : start + 30]) for start in range(0, 210, 30)]


def fit(X=X, y=Y, column=None, **options):
    kernel = gm.seasonal(*PERIODS, column=column)
    return gm.fit_modules(parts(X, y), kernel=kernel, allow_disclosure=True, **options)


def forecast(model, X=X):
    return model.predict(X[AHEAD])["y_mean"].to_numpy()


def error(predicted, truth=F):
    return np.sqrt(np.mean((predicted - truth[AHEAD]) ** 2))


def held_periods(model):
    return [cycle.kernels[1].period.numpy() for cycle in model.kernel.terms.kernels[1:-1]]


@pytest.fixture(scope="module")
def modules():
    return fit()


@pytest.fixture(scope="module")
def meta(modules):
    return gm.MetaGP(modules).fit()


def test_it_forecasts_a_cycle_that_is_longer_than_any_module(meta):
    ahead = meta.predict(X[AHEAD])
    assert error(forecast(meta)) < NOISE
    assert np.mean((ahead["y_lower"] < Y[AHEAD]) & (Y[AHEAD] < ahead["y_upper"])) > 0.85
    assert ahead["y_sd"].mean() < 2 * NOISE
    assert held_periods(meta) == [7 * 86400, 60.5 * 86400]


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(meta, unit):
    scaled = gm.MetaGP(fit(y=unit * (Y + 100))).fit()
    np.testing.assert_allclose(forecast(scaled) / unit - 100, forecast(meta), atol=0.02)


def test_a_meta_gp_takes_it_over_default_modules():
    kernel, modules = gm.seasonal(*PERIODS), gm.fit_modules(parts())
    meta = gm.MetaGP(modules, kernel=kernel).fit()
    # The modules have smoothed the week away.
    assert error(forecast(meta)) < 0.65
    assert kernel.time is None
    assert meta.remove(modules[0].name).kernel.periods == kernel.periods
    merged = gm.merge(modules, kernel=kernel, fan_in=4)
    assert error(forecast(merged)) < 0.65


def test_guarded_modules():
    modules = gm.fit_modules(parts(), kernel=gm.seasonal(*PERIODS))
    assert not any(module.risks for module in modules)
    assert error(forecast(gm.MetaGP(modules).fit())) < NOISE


def test_counts():
    counts = np.random.default_rng(1).poisson(10 * np.exp(F / 2))
    meta = gm.MetaGP(fit(y=counts, likelihood=gpflow.likelihoods.Poisson())).fit()
    assert error(2 * np.log(forecast(meta) / 10)) < 0.35


def test_other_columns_are_modelled():
    random = np.random.default_rng(2)
    wide = pd.DataFrame({"shop": random.choice(list("abc"), 240), "heat": random.normal(size=240)})
    wide, effect = wide.join(X), (wide["heat"] + 2 * (wide["shop"] == "c")).to_numpy()
    assert error(forecast(gm.MetaGP(fit(wide, Y + effect, "date")).fit(), wide), F + effect) < 0.4
    for column in None, "shop":
        with pytest.raises(gm.ArgumentError, match="holds the time"):
            gm.fit_module((wide, Y), kernel=gm.seasonal("7D", column=column))
    with pytest.raises(gm.DataError, match="no column 'day'"):
        gm.fit_module((wide, Y), kernel=gm.seasonal("7D", column="day"))
    module = gm.fit_module((wide[["shop", "date"]][:60], Y[:60]), kernel=gm.seasonal("7D"))
    assert gm.MetaGP([module]).kernel.column == "date"


def test_a_model_of_rows_takes_it():
    rows = pd.DataFrame({"flat": np.cos(DAYS**2)}).join(X)
    kernel = gm.seasonal(*PERIODS, column="date")
    model = gm.ModularSVGP(kernel, gpflow.likelihoods.Gaussian(), rows[:210:3])
    model.fit((rows[:210], Y[:210]))
    assert model.kernel is kernel
    assert error(forecast(model, rows)) < NOISE


def test_files(meta, tmp_path):
    meta.save(tmp_path / "meta.gpm", allow_disclosure=True)
    loaded = gm.load(tmp_path / "meta.gpm")
    assert held_periods(loaded) == held_periods(meta)
    np.testing.assert_allclose(forecast(loaded), forecast(meta), atol=1e-8)
    gm.export_saved_model(meta, tmp_path / "1", allow_disclosure=True)
    served = tf.saved_model.load(str(tmp_path / "1"))
    seconds = (X[AHEAD] - pd.Timestamp(0)).to_numpy() / np.timedelta64(1, "s")
    mean = served.signatures["serving_default"](tf.constant(seconds))["mean"]
    np.testing.assert_allclose(mean[:, 0], forecast(meta), atol=1e-5)


def test_the_numpy_form_is_the_traced_one():
    widen(kernel := copy_of(gm.seasonal(0.7, 3, column=1)), None, Columns.numbers(2))
    blueprint, random = describe(kernel), np.random.default_rng(3)
    values = [v * random.uniform(0.5, 2, (2, *v.shape)) for v in blueprint.values]
    Z, rows, G = (random.normal(size=shape) for shape in [(2, 4, 2), (2, 5, 2), (2, 4, 5)])
    (K, pull), (traced, pull_traced) = (
        form(blueprint.tree).between(values, Z, rows) for form in (Seasons, Traced)
    )
    np.testing.assert_allclose(K, traced)
    expected = pull_traced(G)
    for key in expected.keys() & pull(G).keys():
        np.testing.assert_allclose(pull(G)[key], expected[key], atol=1e-9)
    assert len(expected.keys() - pull(G).keys()) <= 2  # the held periods


def test_periods_in_any_spelling():
    week = "7D", "1W", 604800, timedelta(7), np.timedelta64(7, "D"), pd.offsets.Hour(168)
    assert gm.seasonal(*week).periods == (604800.0,)


@pytest.mark.parametrize(
    "periods", [(), *((p,) for p in (0, -1, np.nan, np.inf, "often", "-7D", "7", None, True, [7]))]
)
def test_bad_periods(periods):
    with pytest.raises(gm.ArgumentError, match="period"):
        gm.seasonal(*periods)

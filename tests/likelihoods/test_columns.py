"""A likelihood's column, along every path from a table to a served model."""

from functools import cache

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import gpflow_modular as gm
from gpflow_modular.likelihoods import Binomial, KnownNoise, NegativeBinomial, Poisson


def rows(seed, cls=Poisson, count=150):
    rng = np.random.default_rng(seed)
    x, n = rng.uniform(0, 6, count), rng.uniform(5, 50, count)
    if cls is Binomial:
        n = n.round()
        y = rng.binomial(n.astype(int), special.expit(np.sin(x)))
    elif cls is KnownNoise:
        n = n / 100
        y = rng.normal(np.sin(x), n)
    else:
        scatter = rng.gamma(5, 0.2, count) if cls is NegativeBinomial else 1
        y = rng.poisson(n * np.exp(np.sin(x)) * scatter)
    return pd.DataFrame({"n": n, "x": x}), pd.Series(y, name="y", dtype=float)


@cache
def merged(cls):
    parts = {name: rows(seed, cls) for seed, name in enumerate("ab")}
    modules = gm.fit_modules(parts, likelihood=cls("n"))
    return modules, gm.MetaGP(modules).fit()


def assert_finds_the_function(model, X):
    error = model.predict_f(X)[0][:, 0] - np.sin(pd.DataFrame(X).to_numpy()[:, -1])
    assert np.abs(error).mean() < 0.15


@pytest.mark.parametrize("cls", [Poisson, NegativeBinomial, Binomial, KnownNoise])
def test_every_prediction_reads_the_column(cls):
    (modules, meta), (X, y) = merged(cls), rows(9, cls)
    for model in modules[0], meta, meta.for_site("a"):
        assert_finds_the_function(model, X[["x"]])
        table, narrow = model.predict(X), model.predict(X, of="mean", level=0.5)
        assert 0.88 < y.between(table.y_lower, table.y_upper).mean() <= 1
        assert (narrow.y_upper - narrow.y_lower < table.y_upper - table.y_lower).all()
        np.testing.assert_allclose(model.predict_y(X)[0][:, 0], table.y_mean)
    cells, Y = tf.constant(X[list(meta.columns)].to_numpy()), tf.constant(y.to_numpy()[:, None])
    np.testing.assert_allclose(tf.function(meta.predict_y)(cells), meta.predict_y(X), 1e-5, 1e-7)
    density = meta.predict_log_density((X, y))
    np.testing.assert_allclose(
        tf.function(meta.predict_log_density)((cells, Y)), density, 1e-5, 1e-6
    )
    assert gm.metrics.nlpd(meta, (X, y)) == pytest.approx(-np.mean(density))
    assert gm.metrics.rmse(meta, (X, y)) == pytest.approx(
        gm.metrics.rmse(y, meta.predict(X).y_mean)
    )
    assert np.isfinite(meta.elbo((X, y)))


def test_the_dispersion_is_learnt_and_merged():
    modules, meta = merged(NegativeBinomial)
    for model in *modules, meta:
        assert 0.12 < model.likelihood.dispersion.numpy() < 0.3


@pytest.mark.parametrize("position", [0, -2])
def test_arrays_give_a_position(position):
    parts = [(X.to_numpy(), y.to_numpy()) for X, y in map(rows, (0, 1))]
    modules = [gm.fit_module(parts[0], likelihood=Poisson(position))]
    modules += gm.fit_modules(parts[1:], likelihood=Poisson(position))
    meta, X = gm.MetaGP(modules).fit(), parts[0][0]
    assert_finds_the_function(meta, X)
    np.testing.assert_allclose(meta.predict_y(X * [2, 1])[0], 2 * meta.predict_y(X)[0])


def test_new_rows_and_refreezing():
    modules, meta = merged(Poisson)
    again = gm.refreeze(modules[0], meta, rows(0))
    assert_finds_the_function(gm.MetaGP([again, modules[1]]).fit(rows(2)), rows(9)[0])


def test_a_model_is_trained_and_frozen():
    Z = np.linspace(0, 6, 8)[:, None]
    model = gm.ModularSVGP(gpflow.kernels.SquaredExponential(), Poisson("n"), Z).fit(rows(0))
    X, module = rows(9)[0], model.freeze(rows(0))
    assert_finds_the_function(model, X)
    assert np.isfinite(model.elbo(rows(0)))
    np.testing.assert_allclose(module.predict_y(X), model.predict_y(X), 1e-3)


def test_it_merges_with_the_stock_poisson():
    X = rows(3)[0][["x"]]
    y = pd.Series(np.random.default_rng(3).poisson(np.exp(np.sin(X.x))), name="y")
    stock = gm.fit_module((X, y), likelihood=gpflow.likelihoods.Poisson())
    meta = gm.MetaGP([merged(Poisson)[0][0], stock]).fit()
    assert_finds_the_function(meta, X)
    assert np.isfinite(meta.predict(rows(9)[0])).all(axis=None)


def test_files_hold_the_name_and_no_value(tmp_path):
    (modules, meta), X = merged(Poisson), rows(0)[0]
    for model in modules[0], meta:
        model.save(path := tmp_path / "model.gpm")
        loaded = gm.load(path)
        assert loaded.likelihood.exposure == "n"
        pd.testing.assert_frame_equal(loaded.predict(X), model.predict(X))
        content = path.read_bytes()
        assert not any(n.tobytes() in content or str(n).encode() in content for n in X.n.to_numpy())


def test_a_saved_model_takes_the_column(tmp_path):
    meta, X = merged(Poisson)[1], rows(9)[0]
    gm.export_saved_model(meta, tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures
    plain = served["serving_default"](X=tf.constant(X[list(meta.columns)].to_numpy()))
    for answer in plain, served["by_name"](n=tf.constant(X.n), x=tf.constant(X.x)):
        np.testing.assert_allclose([answer["mean"], answer["variance"]], meta.predict_y(X), 1e-6)
    for wrong in 0, -1, np.nan:
        with pytest.raises(tf.errors.InvalidArgumentError):
            served["by_name"](n=tf.constant(0 * X.n + wrong), x=tf.constant(X.x))


def test_among_other_outputs():
    (X, y), (other, z) = rows(0), rows(1, KnownNoise)
    data = {"y": (X, y), "z": (other[["x"]], z.rename("z"))}
    likelihood = {"y": Poisson("n"), "z": gpflow.likelihoods.Gaussian()}
    module = gm.fit_module(data, likelihood=likelihood)
    for model in module, gm.MetaGP([module]).fit():
        table = model.predict(X)
        assert np.abs(table.y_mean / X.n - np.exp(np.sin(X.x))).mean() < 0.15
        assert np.abs(table.z_mean - np.sin(X.x)).mean() < 0.15
        assert np.isfinite(model.predict_log_density(data)).all()
    assert np.isfinite(model.elbo(data))


@pytest.mark.parametrize("wrong", ["missing", 0.0, -1.0, np.nan, np.inf])
def test_a_wrong_exposure_is_named(wrong):
    meta, (X, y) = merged(Poisson)[1], rows(0)
    X = X[["x"]] if wrong == "missing" else X.assign(n=X.n.mask(X.index == 3, wrong))
    for call in (
        lambda: gm.fit_module((X, y), likelihood=Poisson("n")),
        lambda: meta.predict(X),
        lambda: meta.predict_y(X),
        lambda: meta.predict_log_density((X, y)),
    ):
        with pytest.raises(gm.DataError, match="'n'"):
            call()


def test_counts_above_the_trials_are_refused():
    X, y = rows(0, Binomial)
    with pytest.raises(gm.DataError, match="rules out"):
        gm.fit_module((X, X.n + 1), likelihood=Binomial("n"))
    with pytest.raises(gm.DataError, match="whole numbers"):
        gm.fit_module((X.assign(n=X.n + 0.5), y), likelihood=Binomial("n"))


def test_a_column_of_one_output_is_hidden_from_another_outputs_noise():
    random, modules = np.random.default_rng(0), []
    for k, noise in enumerate([0.1, 1.0]):
        X = pd.DataFrame({"x": random.uniform(k, k + 1, 60), "years": random.uniform(1, 3, 60)})
        counts = {"likelihood": gm.likelihoods.Poisson(exposure="years"), "output": "falls"}
        modules.append(gm.fit_module((X[["x"]], random.normal(X.x, noise)), output="weight"))
        modules.append(gm.fit_module((X, random.poisson(X.years)), **counts))
    meta = gm.MetaGP(modules)
    traced = tf.function(meta.predict_y)(tf.constant(X.to_numpy()))
    np.testing.assert_allclose(traced, meta.predict_y(X), rtol=1e-6)

"""Each likelihood against numerical integration, and from rows to a file and a meta-GP."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gpflow import likelihoods as stock
from scipy import special, stats
from support import GRID, LIKELIHOODS, assert_same, drawn, labels, pooled

import gpflow_modular as gm
from gpflow_modular.likelihoods import Bernoulli, Beta, Categorical, Gamma, HetGaussian
from gpflow_modular.likelihoods.stock import family_of
from gpflow_modular.metrics import nlpd


def three_classes(f, g):
    first, second = special.expit(f - np.log(2)), special.expit(g)
    return np.stack([first, (1 - first) * second, (1 - first) * (1 - second)], -1)


# The likelihood, the distribution that its docstring promises, and a target.
DISTRIBUTIONS = {
    "Bernoulli": (Bernoulli, lambda f: stats.bernoulli(special.expit(f)), 1.0),
    "HetGaussian": (HetGaussian, lambda f, g: stats.norm(f, np.exp(g / 2)), -0.7),
    "Gamma": (Gamma, lambda f, g: stats.gamma(np.exp(g), scale=np.exp(f - g)), 2.3),
    "Beta": (Beta, lambda f, g: stats.beta(*(special.expit([f, -f]) * np.exp(g))), 0.35),
}
MEAN, VARIANCE, X = np.array([[0.4, 0.9]]), np.array([[0.5, 0.3]]), np.zeros((1, 1))


def trapezoid_grid(count):
    """Functions on an even grid, and their weights: no Gauss-Hermite rule is involved."""
    z = np.stack(np.meshgrid(*[np.linspace(-8, 8, 161)] * count), -1).reshape(-1, count)
    weights = np.exp(-0.5 * np.sum(z**2, 1))
    return MEAN[:, :count] + np.sqrt(VARIANCE[:, :count]) * z, weights / weights.sum()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_expectations_equal_numerical_integrals(name):
    make, distribution, y = DISTRIBUTIONS[name]
    likelihood, Y = make(), np.array([[y]])
    F, weights = trapezoid_grid(likelihood.latent_dim)
    given, q = distribution(*F.T), (X, MEAN[:, : F.shape[1]], VARIANCE[:, : F.shape[1]])
    log_p = given.logpmf(y) if name == "Bernoulli" else given.logpdf(y)
    mean = weights @ given.mean()
    variance = weights @ (given.var() + (given.mean() - mean) ** 2)
    found = likelihood.variational_expectations(*q, Y), likelihood.predict_log_density(*q, Y)
    expected = weights @ log_p, np.log(weights @ np.exp(log_p))
    np.testing.assert_allclose(np.ravel(found), expected, atol=1e-4)
    np.testing.assert_allclose(
        np.ravel(likelihood.predict_mean_and_var(*q)), (mean, variance), 1e-5
    )
    middle = len(F) // 2 + 3
    np.testing.assert_allclose(likelihood.log_prob(X, F[[middle]], Y), log_p[middle])


def test_categorical_expectations_equal_numerical_integrals():
    likelihood, (F, weights) = Categorical(3), trapezoid_grid(2)
    p, Y = three_classes(*F.T), np.arange(3.0)[:, None]
    q = [np.repeat(part, 3, 0) for part in (X, MEAN, VARIANCE)]
    np.testing.assert_allclose(likelihood.variational_expectations(*q, Y), weights @ np.log(p))
    np.testing.assert_allclose(likelihood.predict_log_density(*q, Y), np.log(weights @ p))
    np.testing.assert_allclose(likelihood.predict_mean_and_var(*q)[0][0], weights @ p)
    np.testing.assert_allclose(Categorical(10).conditional_mean(X, np.zeros((1, 9))), 0.1)


@pytest.mark.parametrize("variance", [0.0, 4.0, 100.0])
def test_class_probabilities_are_accurate_in_the_tails_and_at_any_variance(variance):
    means, z = np.linspace(-25, 25, 51)[:, None], np.linspace(-8, 8, 4001)
    weights = stats.norm.pdf(z) / stats.norm.pdf(z).sum()
    found = Bernoulli().predict_mean_and_var(means, means, np.full_like(means, variance))[0]
    expected = special.expit(means + variance**0.5 * z) @ weights
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-3)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-8)


def test_a_heterogeneous_likelihood_sums_its_observed_parts():
    parts = [HetGaussian(), stock.Poisson(), Categorical(3)]
    random = np.random.default_rng(0)
    inputs, mean, var = np.zeros((3, 1)), random.normal(size=(3, 5)), random.random((3, 5))
    Y = np.array([[0.3, 2, 1], [np.nan, 0, np.nan], [np.nan] * 3])
    for method in "variational_expectations", "predict_log_density":
        each = [
            getattr(part, method)(inputs, mean[:, own], var[:, own], np.nan_to_num(Y[:, [d]]))
            for d, (part, own) in enumerate(zip(parts, ([0, 1], [2], [3, 4])))
        ]
        found = getattr(gm.HeterogeneousLikelihood(parts), method)(inputs, mean, var, Y)
        np.testing.assert_allclose(found, np.sum(np.transpose(each) * ~np.isnan(Y), 1))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_from_rows_through_files_to_a_meta(name, tmp_path):
    make, test = LIKELIHOODS[name][0], drawn(name, 1000, seed=9)
    parts = [drawn(name, 250, 2 * k, 2 * k + 2, seed=k) for k in range(2)]
    modules = gm.fit_modules(parts, likelihood=make())
    modules[0].save(tmp_path / "module.gpm")
    loaded = gm.load(tmp_path / "module.gpm")
    assert_same(loaded, modules[0], atol=1e-10, method="predict_y")

    meta, whole = (
        gm.MetaGP([loaded, modules[1]]).fit(),
        gm.fit_module(pooled(parts), likelihood=make()),
    )
    assert nlpd(meta, test) < nlpd(whole, test) + 0.02
    shuffled = test[0], np.random.default_rng(0).permutation(test[1])
    assert nlpd(meta, test) < nlpd(meta, shuffled) - 0.2
    meta.save(tmp_path / "meta.gpm")
    pd.testing.assert_frame_equal(gm.load(tmp_path / "meta.gpm").predict(GRID), meta.predict(GRID))
    traced = tf.function(meta.predict_y)(GRID)
    np.testing.assert_allclose(traced, meta.predict_y(GRID), rtol=1e-6)


SAMPLERS = {
    "Gaussian": lambda own, r, f: r.normal(f, np.sqrt(own.variance)),
    "StudentT": lambda own, r, f: f + own.scale.numpy() * r.standard_t(own.df, f.shape),
    "Poisson": lambda own, r, f: r.poisson(np.exp(f)),
    "Exponential": lambda own, r, f: r.exponential(np.exp(f)),
    "stock Gamma": lambda own, r, f: r.gamma(own.shape.numpy(), np.exp(f)),
    "HetGaussian": lambda own, r, f, g: r.normal(f, np.exp(g / 2)),
    "Gamma": lambda own, r, f, g: r.gamma(np.exp(g), np.exp(f - g)),
    "Beta": lambda own, r, f, g: r.beta(*(special.expit([f, -f]) * np.exp(g))),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_intervals_hold_the_central_95_percent_of_draws(name):
    module = gm.fit_module(drawn(name, 250), likelihood=LIKELIHOODS[name][0]())
    inputs, random = np.array([[0.7], [2.4], [9.0]]), np.random.default_rng(0)
    mean, var = (part.numpy().T[:, None] for part in module.predict_f(inputs))
    F = random.normal(mean, np.sqrt(var), (len(mean), 200_000, len(inputs)))
    y, table = SAMPLERS[name](module.likelihood, random, *F), module.predict(inputs)
    assert list(table) == ["y_mean", "y_sd", "y_lower", "y_upper"]
    for bound, share in (table.y_lower.values, 0.025), (table.y_upper.values, 0.975):
        assert (np.mean(y < bound, 0) < share + 0.003).all()
        assert (np.mean(y <= bound, 0) > share - 0.003).all()
    np.testing.assert_allclose((y.mean(0) - table.y_mean) / table.y_sd, 0, atol=0.02)


def test_ten_classes():
    random = np.random.default_rng(0)
    inputs = random.uniform(0, 10, 1000)
    y = np.clip(inputs + random.normal(0, 0.2, 1000), 0, 9.9).astype(int)
    module = gm.fit_module((inputs, y), likelihood=Categorical(10), num_inducing=16)
    table = gm.MetaGP([module]).predict(np.arange(10) + 0.5)
    np.testing.assert_array_equal(table.values.argmax(1), np.arange(10))
    np.testing.assert_allclose(table.sum(axis=1), 1)


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), ("own", "rent"), (False, True), (1, 0)])
def test_declared_labels_give_the_same_model(classes):
    inputs, y = labels(200)
    plain = gm.fit_module((inputs, y), likelihood=Bernoulli())
    named = np.array(classes)[y.astype(int)]
    module = gm.fit_module((inputs, named), likelihood=Bernoulli(classes))
    table = gm.MetaGP([module]).predict(GRID)
    assert list(table) == [f"y_p_{label}" for label in classes]
    np.testing.assert_allclose(table, gm.MetaGP([plain]).predict(GRID), atol=1e-9)
    assert nlpd(module, (inputs, named)) == pytest.approx(nlpd(plain, (inputs, y)))


@pytest.mark.parametrize("make", [Bernoulli, stock.Bernoulli])
def test_booleans_need_no_declaring(make):
    inputs, y = labels(200)
    assert_same(*(gm.fit_module((inputs, own), likelihood=make()) for own in (y, y > 0)), atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, value) for name in ("Bernoulli", "probit") for value in (2, -1, "rent")],
        *[("Poisson", 2.5), ("Poisson", -1), ("Exponential", -0.5), ("Ordinal", 3)],
        *[("Gamma", 0), ("stock Gamma", 0), ("Beta", 1), ("stock Beta", 1), ("Categorical", 3)],
    ],
)
def test_a_target_out_of_range_is_named(name, value):
    inputs, y = drawn(name, 50)
    with pytest.raises(gm.DataError, match=f"holds '?{value}"):
        gm.fit_module((inputs, pd.Series([value, *y[1:, 0]])), likelihood=LIKELIHOODS[name][0]())


@pytest.mark.parametrize(
    "make",
    [
        lambda: Categorical(1),
        lambda: Categorical(2.5),
        lambda: Categorical(None),
        lambda: Categorical("abc"),
        lambda: Categorical(["a", "a"]),
        lambda: Bernoulli((0, 1, 2)),
        lambda: gm.HeterogeneousLikelihood([]),
        lambda: gm.HeterogeneousLikelihood(Bernoulli()),
        lambda: gm.HeterogeneousLikelihood([Bernoulli]),
        lambda: gm.HeterogeneousLikelihood([stock.Softmax(3)]),
        lambda: gm.HeterogeneousLikelihood([stock.SwitchedLikelihood([stock.Gaussian()])]),
    ],
)
def test_likelihoods_that_make_no_sense_are_refused(make):
    with pytest.raises(gm.ModularError):
        make()


def test_ordinals_merge_only_on_the_same_edges():
    first, same, other = (
        family_of(stock.Ordinal(np.array([0.0, top]))).meaning() for top in (1, 1, 2)
    )
    assert first == same != other

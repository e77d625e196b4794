"""Merges that one shared function, or each site's own noise level, would get wrong."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from scipy.special import expit, logsumexp
from support import line, pooled, rows

import gpflow_modular as gm
from gpflow_modular.metrics import nlpd, rmse

pytestmark = pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")


def merged(parts, **options):
    return gm.MetaGP(gm.fit_modules(parts, **options)).fit()


def covered(model, X, truth):
    mean, var = model.predict_f(X)
    return np.mean((mean - truth) ** 2 < 1.96**2 * var)


@pytest.mark.parametrize("power", [3, -2])
def test_sites_that_span_many_orders_of_magnitude(power):
    random = np.random.default_rng(0)
    inputs = [random.uniform(low, 10 * low, (200, 1)) for low in (1, 10, 100)]
    meta = merged([(X, X**power * (1 + 0.05 * random.normal(size=X.shape))) for X in inputs])
    X = np.array([[9.0], [90.0], [950.0]] if power > 0 else [[2.0], [20.0], [200.0]])
    np.testing.assert_allclose(meta.predict_y(X)[0], X**power, rtol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_noise_free_site_does_not_flatten_its_neighbour(seed):
    def peak(X):
        return 10 * np.exp(-((X - 8) ** 2))

    parts = rows(200, 0, 4, f=peak, noise=0, seed=seed), rows(200, 4, 10, f=peak, noise=1, seed=9)
    assert merged(list(parts)).predict([[8.0]]).y_mean.item() == pytest.approx(10, abs=0.7)


@pytest.mark.parametrize("seed", range(3))
def test_sites_that_happen_to_see_no_large_target_do_not_outvote_the_rest(seed):
    random = np.random.default_rng(seed)
    parts = [
        (random.uniform(0, 1, 50), (random.random(50) < 0.05) * random.exponential(100, 50))
        for _ in range(20)
    ]
    found = merged(parts).predict(line(0, 1, 50)).y_mean.mean()
    assert found == pytest.approx(pooled(parts)[1].mean(), rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_a_better_instrument_counts_for_more(seed):
    parts = [rows(200, noise=sd, seed=4 * seed + k) for k, sd in enumerate([0.02, 1, 1, 1])]
    X, truth = rows(200, noise=0, seed=99)
    assert rmse(merged(parts), (X, truth)) < 0.015


def test_tiny_sites_match_a_mixed_model_that_knows_the_truth():
    random = np.random.default_rng(0)
    offsets, sizes = random.normal(0, 0.7, 150), random.integers(1, 30, 150)

    def school(k, size):
        X = random.normal(size=(size, 1))
        return X, 0.5 * X[:, 0] + offsets[k] + random.normal(size=size)

    parts = {f"school {k}": school(k, size) for k, size in enumerate(sizes)}
    meta, found, best = merged(parts), [], []
    for k, (name, (X, y)) in enumerate(list(parts.items())[:60]):
        test, precision = school(k, 40), 1 / 0.7**2 + len(y)
        mean = 0.5 * test[0][:, 0] + np.sum(y - 0.5 * X[:, 0]) / precision
        found.append(nlpd(meta.for_site(name), test))
        best.append(nlpd(test[1], mean, np.full(40, 1 + 1 / precision)))
    assert np.mean(found) < np.mean(best) + 0.05
    assert 0.88 < covered(meta.for_new_site(), np.zeros((150, 1)), offsets[:, None]) < 0.99
    assert not meta.report().flagged.any()


@pytest.mark.parametrize("kind", ["over-dispersed", "half zeros"])
@pytest.mark.parametrize("split", ["random", "regional"])
def test_poisson_sites_on_counts_that_are_not_poisson(kind, split):
    random, parts = np.random.default_rng(0), []
    for k in range(8):
        X = random.uniform(*((0, 8) if split == "random" else (k, k + 1)), (100, 1))
        spread = random.gamma(0.5, 2, X.shape), 2 * (random.random(X.shape) < 0.5)
        parts.append((X, random.poisson(30 * spread[kind == "half zeros"])))
    meta = merged(parts, likelihood=gpflow.likelihoods.Poisson())
    found = np.mean(meta.predict_y(line(0, 8, 400))[0])
    assert found == pytest.approx(pooled(parts)[1].mean(), rel=0.15)


@pytest.mark.parametrize(
    ("sites", "size", "f", "coarse"),
    [(300, 8, np.sin, True), (60, 15, lambda X: np.sin(2 * X), True), (30, 40, np.sin, False)],
)
def test_sites_too_small_to_resolve_the_signal_say_so(sites, size, f, coarse):
    meta = merged([rows(size, 0, 10, f=f, noise=0.1, seed=k) for k in range(sites)])
    X = line(0, 10, 200)
    assert covered(meta, X, f(X)) > 0.85
    assert abs(meta.report().coarse.mean() - coarse) < 0.1


@pytest.mark.parametrize("fitted", [False, True])
def test_a_module_added_in_a_new_region_counts_at_once(fitted):
    meta = gm.MetaGP(gm.fit_modules([rows(200), rows(200, seed=1)]))
    grown = (meta.fit() if fitted else meta).add(gm.fit_module(rows(300, 6, 10, seed=2)))
    for own in grown, gm.MetaGP([grown.freeze()]).fit():
        assert rmse(own, rows(200, 6, 10, noise=0, seed=3)) < 0.1


def test_sites_that_hold_the_classes_in_other_proportions():
    def drawn(size, seed):
        random = np.random.default_rng(seed)
        X = random.normal(size=(size, 2))
        return X, random.random(size) < expit(2 * X[:, 0] - X[:, 1])

    (X, y), test = drawn(2000, 0), drawn(4000, 1)
    site = 2 * (y ^ (np.random.default_rng(2).random(2000) < 0.1)) + np.arange(2000) % 2
    modules = gm.fit_modules([(X[site == k], y[site == k]) for k in range(4)])
    meta, plain = (gm.MetaGP(modules, deviations=own).fit() for own in (True, False))
    assert nlpd(meta, test) < nlpd(plain, test) + 0.01


def test_sites_of_one_point_keep_their_own_level():
    rng = np.random.default_rng(0)
    levels = np.exp(rng.normal(6, 0.8, 40))
    years = [np.sort(rng.choice(7, 5, replace=False))[:, None] + 1982.0 for _ in levels]
    parts = {str(k): (x, levels[k] + 20 * rng.normal(size=5)) for k, x in enumerate(years)}
    meta, X = gm.MetaGP(gm.fit_modules(parts)).fit(), np.array([[1982.0], [1988.0]])
    found = np.array([meta.for_site(name).predict_f(X)[0][:, 0] for name in parts])
    assert np.sqrt(np.mean((found - levels[:, None]) ** 2)) < 40


def test_small_sites_keep_their_own_slopes():
    rng, x = np.random.default_rng(1), np.linspace(-1, 1, 8)[:, None]
    slopes = rng.normal(6, 2, 20)
    lines = {str(k): rng.normal(150, 8) + slope * x[:, 0] for k, slope in enumerate(slopes)}
    parts = {name: (x, f + 0.5 * rng.normal(size=8)) for name, f in lines.items()}
    meta = gm.MetaGP(gm.fit_modules(parts)).fit()
    errors = [meta.for_site(name).predict_f(x)[0][:, 0] - f for name, f in lines.items()]
    assert np.sqrt(np.mean(np.square(errors))) < 0.8


def test_sites_whose_noise_grows_with_their_level_average_to_the_rows_mean():
    rng, x = np.random.default_rng(2), np.linspace(0, 1, 40)[:, None]
    levels = np.exp(rng.normal(5, 1.2, 30))
    targets = levels[:, None] * (1 + 0.2 * np.sin(6 * x[:, 0]) + 0.1 * rng.normal(size=(30, 40)))
    meta = gm.MetaGP(gm.fit_modules({str(k): (x, y) for k, y in enumerate(targets)})).fit()
    assert np.mean(meta.predict_y(x)[0]) == pytest.approx(targets.mean(), rel=0.15)


def test_large_counts_have_the_right_density_at_a_new_site():
    rng, x = np.random.default_rng(3), np.linspace(0, 1, 30)[:, None]
    parts = [(x, rng.poisson(rate, 30)) for rate in np.exp(rng.normal(6, 1, 12))]
    site = gm.MetaGP(gm.fit_modules(parts, likelihood=gpflow.likelihoods.Poisson())).fit()
    site, y = site.for_new_site(), np.array([0.0, 3, 150, 400, 1000, 9000])
    mean, var = (part.numpy() for part in site.predict_f(x[:6]))
    f = np.linspace(-12, 14, 100_001)
    joint = stats.poisson.logpmf(y[:, None], np.exp(f)) + stats.norm.logpdf(f, mean, var**0.5)
    expected = logsumexp(joint, 1) + np.log(f[1] - f[0])
    assert var.min() > 0.2
    np.testing.assert_allclose(site.predict_log_density((x[:6], y)), expected, atol=1e-3)
    traced = tf.function(site.predict_log_density)((tf.constant(x[:6]), tf.constant(y[:, None])))
    np.testing.assert_allclose(traced, expected, atol=1e-3)

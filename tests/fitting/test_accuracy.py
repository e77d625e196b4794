"""Default fits against the truth and against pooled training. Run with `-s` to see the figures."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from gpflow import kernels, likelihoods
from scipy.special import expit
from support import (
    GRID,
    LIKELIHOODS,
    drawn,
    error_to,
    labels,
    line,
    pooled,
    regions,
    rows,
    sd_of,
    wave,
)

import gpflow_modular as gm
from gpflow_modular.likelihoods import Bernoulli
from gpflow_modular.metrics import nlpd


def toy(X):
    """The function of the paper's experiment F.1 i."""
    waves = 4.5 * np.cos(2 * np.pi * X + 1.5 * np.pi) - 3 * np.sin(4.3 * np.pi * X + 0.3 * np.pi)
    return waves + 3 * X - 7.5


TOY_PARTS = [rows(500, 1.1 * k, 1.1 * k + 1.1, seed=k, noise=2**0.5, f=toy) for k in range(5)]


def after_adam():
    """Stock SVGPs, stopped after 2,000 steps on minibatches. One graph trains all five."""
    models = [
        gpflow.models.SVGP(
            kernels.RBF(), likelihoods.Gaussian(), line(X.min(), X.max(), 15), num_data=500
        )
        for X, _ in TOY_PARTS
    ]
    variables = [variable for model in models for variable in model.trainable_variables]
    adam = gpflow.keras.tf_keras.optimizers.legacy.Adam(0.01)

    @tf.function
    def step(batch):
        def loss():
            parts = ([tf.gather(own, batch) for own in part] for part in TOY_PARTS)
            return sum(model.training_loss(tuple(part)) for model, part in zip(models, parts))

        adam.minimize(loss, variables)

    for batch in np.random.default_rng(0).integers(0, 500, (2000, 50)):
        step(batch)
    return [gm.freeze(model, part) for model, part in zip(models, TOY_PARTS)]


@pytest.mark.parametrize(
    "make",
    [lambda: gm.fit_modules(TOY_PARTS, num_inducing=15), after_adam],
    ids=["fit_modules", "adam"],
)
def test_the_five_part_toy(make):
    modules = make()
    for size in 35, None:
        error = error_to(toy, gm.MetaGP(modules, num_inducing=size).fit(), line(0, 5.5, 400))
        print(f"RMSE {error:.3f} with num_inducing={size}")
        assert error < 0.25


def crescents(count, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(count, 2))
    odds = 5 * np.sin(1.8 * X[:, 1] + X[:, 0] ** 2) + X[:, 0]
    return X, 1.0 * (random.random(count) < expit(odds))


def test_four_quadrants_of_curved_classes():
    (X, y), test = crescents(3000, 0), crescents(3000, 1)
    quadrant = (X > 0) @ [1, 2]
    parts = [(X[quadrant == k], y[quadrant == k]) for k in range(4)]
    modules = gm.fit_modules(parts, likelihood=Bernoulli(), num_inducing=9)
    meta = gm.MetaGP(modules, num_inducing=25).fit()
    whole = gm.ModularSVGP(kernels.RBF(lengthscales=[1, 1]), Bernoulli(), X[:25]).fit((X, y))
    print(f"NLPD {nlpd(meta, test):.4f}, pooled {nlpd(whole, test):.4f}")
    assert nlpd(meta, test) < nlpd(whole, test) + 0.01


def test_sites_of_very_different_sizes_and_kernels():
    sizes = 12, 200, 500, 1000, 3000
    families = (
        kernels.RBF,
        kernels.Matern12,
        kernels.Matern32,
        kernels.Matern52,
        kernels.RationalQuadratic,
    )
    parts = [rows(size, 0.7 * k, 0.7 * k + 1.2, seed=k) for k, size in enumerate(sizes)]
    meta = gm.MetaGP(
        [gm.fit_module(part, kernel=own()) for part, own in zip(parts, families)]
    ).fit()
    test = rows(3000, seed=9)
    assert nlpd(meta, test) < nlpd(gm.fit_module(pooled(parts)), test) + 0.01


def test_a_smooth_region_is_not_forgotten_beside_a_rough_one():
    def f(X):
        return 0.2 * X + (X > 2) * np.sin(15 * (X - 2))

    parts, X = regions(2, 500, f=f, noise=0.1), line(0.1, 1.8, 50)
    meta = gm.MetaGP(gm.fit_modules(parts, kernel=kernels.RBF())).fit()
    whole = gpflow.models.GPR(pooled(parts), meta.kernel, meta.mean_function, noise_variance=0.01)
    found, expected = ([error_to(f, own, X), sd_of(own, X).mean()] for own in (meta, whole))
    print(f"error and sd {np.round(found, 4)}, pooled {np.round(expected, 4)}")
    assert found[0] < 1.3 * expected[0]
    assert found[1] == pytest.approx(expected[1], rel=0.3)


@pytest.mark.parametrize("likelihood", [Bernoulli, likelihoods.Bernoulli])
def test_a_region_of_one_class_is_predicted_as_such(likelihood):
    X = rows(200, 4, 6)[0]
    parts = [labels(300), (X, np.zeros(200)), (X + 2, np.ones(200))]
    meta = gm.MetaGP(gm.fit_modules(parts, likelihood=likelihood())).fit()
    assert meta.predict(line(4.5, 5.5, 9)).y_p_0.min() > 0.9
    assert meta.predict(line(6.5, 7.5, 9)).y_p_1.min() > 0.9


@pytest.mark.parametrize("level", [0.0, 2.0])
def test_a_region_of_constant_targets_is_predicted_as_such(level):
    parts = [rows(300), (rows(200, 5, 7)[0], np.full(200, level))]
    meta = gm.MetaGP(gm.fit_modules(parts)).fit()
    assert error_to(lambda X: level, meta, line(5.2, 6.8, 20)) < 0.02
    assert error_to(wave, meta) < 0.1


def test_noise_follows_the_modules_near_each_input(tmp_path):
    def sites(seed):
        return [rows(1000, 0, 2, noise=0.05, seed=seed), rows(1000, 2, 4, noise=0.5, seed=seed + 1)]

    modules, X = gm.fit_modules(sites(0)), np.array([[1.0], [3.0]])
    gm.MetaGP(modules).fit().save(tmp_path / "meta.gpm")
    meta = gm.load(tmp_path / "meta.gpm")
    for own in meta, gm.MetaGP([meta.freeze()]), gm.MetaGP(modules[:1]).add(modules[1:]):
        noise = own.predict_y(X)[1] - own.predict_f(X)[1]
        np.testing.assert_allclose(np.sqrt(noise)[:, 0], [0.05, 0.5], rtol=0.1)
    for inputs, y in sites(2):
        table = meta.predict(inputs)
        assert 0.93 < np.mean((table.y_lower < y[:, 0]) & (y[:, 0] < table.y_upper)) < 0.97
    test = pooled(sites(2))
    committees = [
        gm.ensemble_predict(modules, test[0], own) for own in ("poe", "gpoe", "bcm", "rbcm")
    ]
    assert nlpd(meta, test) < min(nlpd(test[1], *own) for own in committees) + 0.01


def test_noise_is_weighted_by_rows_where_modules_overlap():
    modules = gm.fit_modules([rows(900, noise=0.1), rows(300, noise=0.4, seed=1)])
    expected = np.average([own.likelihood.variance.numpy() for own in modules], weights=[3, 1])
    noise = gm.MetaGP(modules).likelihood.variance_at(line(1, 3, 9))
    assert np.mean(noise) == pytest.approx(expected, rel=0.15)


def test_default_inducing_points_grow_with_the_signal():
    parts = [rows(200, 4 * k, 4 * k + 4, seed=k, f=lambda X: np.sin(2 * X)) for k in range(40)]
    modules = gm.fit_modules(parts)
    short, long = gm.MetaGP(modules[:2]).fit(), gm.MetaGP(modules).fit()
    grown = short.add(modules[2:]).fit()
    for meta in long, grown:
        assert 4 * short.inducing_variable.num_inducing < meta.inducing_variable.num_inducing
        assert error_to(lambda X: np.sin(2 * X), meta, line(0, 160, 999)) < 0.06


def test_default_inducing_points_stop_at_the_cap():
    modules = gm.fit_modules(regions(50, 100), num_inducing=15)
    meta = gm.MetaGP(modules, kernel=kernels.Matern12(lengthscales=1e-3))
    assert meta.inducing_variable.num_inducing == 512


@pytest.mark.parametrize("name", ["Gaussian", "Bernoulli", "Poisson", "HetGaussian"])
def test_new_rows_from_a_new_region_are_learned(name):
    make, test = LIKELIHOODS[name][0], drawn(name, 2000, 0, 8, seed=9)
    old, new = drawn(name, 300), drawn(name, 300, 4, 8, seed=1)
    meta = gm.MetaGP([gm.fit_module(old, likelihood=make())]).fit(new)
    whole = nlpd(gm.fit_module(pooled([old, new]), likelihood=make()), test)
    assert max(nlpd(meta, test), nlpd(gm.MetaGP([meta.freeze()]), test)) < whole + 0.02


def test_sites_that_each_lack_some_classes():
    def graded(count, low, high, seed):
        X, y = rows(count, low, high, seed=seed, f=lambda X: X)
        return X, np.array(list("abcd"))[np.clip(y, 0, 3).astype(int)]

    likelihood, test = gm.likelihoods.Categorical(list("abcd")), graded(2000, 0, 4, 9)
    parts = [graded(200, k, k + 1, k) for k in range(4)]
    meta = gm.MetaGP(gm.fit_modules(parts, likelihood=likelihood)).fit()
    assert nlpd(meta, test) < nlpd(gm.fit_module(pooled(parts), likelihood=likelihood), test) + 0.02


@pytest.mark.parametrize(
    ("name", "size"), [("Poisson", 1e5), ("Gamma", 1e6), ("Exponential", 1e-6)]
)
def test_targets_far_from_one_behind_a_log_link(name, size):
    def f(X):
        return np.log(size) + np.sin(2 * X)

    random = np.random.default_rng(0)
    draw = {"Poisson": random.poisson, "Exponential": random.exponential}.get(name)
    draw = draw or (lambda mean: random.gamma(4, mean / 4))
    parts = [(X, draw(np.exp(f(X)))) for X, _ in regions(2, 300)]
    meta = gm.MetaGP(gm.fit_modules(parts, likelihood=LIKELIHOODS[name][0]())).fit()
    assert np.sqrt(np.mean((meta.predict_f(GRID)[0][:, :1] - f(GRID)) ** 2)) < 0.2


def test_a_pyramid_of_classifiers_stays_near_pooled():
    parts, test = regions(32, 60, labels), labels(3000, seed=99)
    top = gm.merge(gm.fit_modules(parts, likelihood=Bernoulli()), fan_in=4)
    assert nlpd(top, test) < nlpd(gm.fit_module(pooled(parts), likelihood=Bernoulli()), test) + 0.01


def test_a_million_rows_are_not_held_to_what_a_small_sample_shows():
    def ripple(X):
        return 4 * np.cos(6 * X) - 3 * np.sin(13.5 * X)

    parts = [rows(1_000_000, 0, 5.5, f=ripple, noise=1.4, seed=seed) for seed in range(3)]
    modules = gm.fit_modules(parts, num_inducing=35)
    # SGPR on 35 even points, tuned on 20,000 of the rows, has 0.029.
    assert np.mean([error_to(ripple, module, line(0, 5.5, 500)) for module in modules]) < 0.029
    assert not any(module.disclosure_risks() for module in modules)

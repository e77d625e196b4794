"""`fit_modules`, and merging many modules."""

import gpflow
import numpy as np
import pytest
from gpflow import kernels, likelihoods
from gpflow.utilities import read_values
from support import (
    GRID,
    SHARED_Z,
    assert_same,
    error_to,
    grid_meta,
    grid_modules,
    grid_sgpr,
    labels,
    line,
    matern,
    regions,
    rows,
    sd_of,
    wave,
)

import gpflow_modular as gm

RECIPES = {
    "defaults": (rows, dict),
    "classes": (labels, lambda: {"likelihood": gm.likelihoods.Bernoulli()}),
    "heavy tails": (rows, lambda: {"likelihood": likelihoods.StudentT()}),
    "any kernel": (rows, lambda: {"kernel": kernels.RationalQuadratic() + kernels.Linear()}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_part_does_not_depend_on_its_company(recipe):
    make, options = RECIPES[recipe]
    parts = [make(size, seed=size) for size in (100, 101, 103, 40, 99)]
    together = gm.fit_modules(parts, **options())
    assert [module.num_data for module in together] == [100, 101, 103, 40, 99]
    assert_same(together[1], gm.fit_module(parts[1], **options()), method="predict_y")
    assert_same(together[2], gm.fit_modules(parts[2:], **options())[0], method="predict_y")


def test_own_hyperparameters_match_gpflows_optimum_and_given_objects_are_copied():
    parts, kernel = [rows(300, noise=0.1), rows(200, noise=0.5, seed=1)], kernels.RBF()
    zero, before = gpflow.functions.Zero(), read_values(kernel)
    options = {"likelihood": likelihoods.Gaussian(), "inducing_variable": SHARED_Z}
    modules = gm.fit_modules(parts, kernel=kernel, mean_function=zero, **options)
    np.testing.assert_equal(read_values(kernel), before)
    for module, part in zip(modules, parts):
        sgpr = gpflow.models.SGPR(part, module.kernel, SHARED_Z, likelihood=module.likelihood)
        assert module.elbo == pytest.approx(float(sgpr.elbo()), abs=0.05)
        gpflow.set_trainable(sgpr, True)
        gpflow.set_trainable(sgpr.inducing_variable, False)
        best = gpflow.optimizers.Scipy().minimize(sgpr.training_loss, sgpr.trainable_variables)
        assert module.elbo > -best.fun - 0.1
        np.testing.assert_array_equal(module.Z, SHARED_Z)


def test_fixed_hyperparameters_are_kept():
    (module,) = grid_modules([rows(100, noise=2.0)])
    found = module.kernel.variance, module.kernel.lengthscales, module.likelihood.variance
    np.testing.assert_allclose([own.numpy() for own in found], [1.0, 0.8, 0.09])


def test_shared_hyperparameters_maximise_the_sum_of_bounds():
    parts = [rows(size, seed=size) for size in (60, 100, 250)]
    given = {
        "kernel": matern(),
        "likelihood": likelihoods.Gaussian(),
        "mean_function": gpflow.functions.Zero(),
    }
    modules = gm.fit_modules(parts, hyperparameters="shared", inducing_variable=SHARED_Z, **given)
    for module in modules[1:]:
        np.testing.assert_equal(read_values(module.kernel), read_values(modules[0].kernel))
    each = [gpflow.models.SGPR(part, inducing_variable=SHARED_Z, **given) for part in parts]
    variables = given["kernel"].trainable_variables + given["likelihood"].trainable_variables
    best = gpflow.optimizers.Scipy().minimize(lambda: -sum(own.elbo() for own in each), variables)
    assert sum(module.elbo for module in modules) == pytest.approx(-best.fun, abs=0.05)


def test_a_large_part_counts_every_row():
    part = rows(60_000)
    (module,) = grid_modules([part])
    assert module.num_data == 60_000
    assert_same(grid_meta([module]), grid_sgpr([part]), atol=1e-5)


@pytest.mark.parametrize("hyperparameters", ["own", "shared"])
def test_bad_parts_never_lose_the_others(hyperparameters):
    good = dict(zip("ab", regions(2, 80)))
    X, y = rows(80)
    bad = {"nan": (X * np.nan, y), "empty": (X[:0], y[:0]), "ragged": (X, y[1:]), "none": None}
    with pytest.raises(gm.PartsError, match="'nan'") as caught:
        gm.fit_modules(bad | good, hyperparameters=hyperparameters)
    assert list(caught.value.failures) == list(bad)
    expected = gm.fit_modules(good, hyperparameters=hyperparameters)
    assert [module.name for module in caught.value.modules] == ["a", "b"]
    for found, own in zip(caught.value.modules, expected):
        assert_same(found, own)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_part_that_overflows_fails_alone():
    X, y = rows(80)
    with pytest.raises(gm.PartsError) as caught:
        gm.fit_modules([(X, y), (X, 1e200 * y)])
    assert isinstance(caught.value.failures[1], gm.ModularError)
    assert_same(caught.value.modules[0], gm.fit_module((X, y)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": []}, "parts"),
        ({"parts": None}, "parts"),
        ({"parts": rows(20)}, "parts"),
        ({"hyperparameters": "best"}, "hyperparameters"),
        ({"hyperparameters": "fixed"}, "fixed"),
        ({"num_inducing": -2}, "num_inducing"),
        ({"executor": 4}, "executor"),
        ({"seed": "one"}, "seed"),
        ({"name": "north"}, "dict"),
        ({"output": 3}, "output"),
    ],
)
def test_a_bad_option_of_fit_modules_is_named(options, message):
    with pytest.raises(gm.ArgumentError, match=message):
        gm.fit_modules(**{"parts": [rows(20)]} | options)


def test_a_custom_kernel_is_not_traced_again_for_each_part():
    calls = []

    class Counting(kernels.IsotropicStationary):
        def K_r2(self, r2):
            calls.append(r2)
            return self.variance / (1 + r2)

    gm.fit_modules(regions(2, 40), kernel=Counting())
    first = len(calls)
    gm.fit_modules(regions(20, 50), kernel=Counting())
    assert 0 < len(calls) <= 2 * first


def test_daily_modules_agree_at_once_shuffled_chained_and_windowed():
    parts = [rows(20, seed=day) for day in range(730)]
    days = grid_modules(parts)
    flat = grid_meta(days)
    assert_same(flat, grid_sgpr(parts), atol=1e-5)
    assert_same(flat, grid_meta(list(np.random.default_rng(0).permutation(days))))
    chained = grid_meta(days[:10])
    for start in range(10, 730, 20):
        chained = grid_meta([chained.freeze()]).add(days[start : start + 20])
    assert (
        np.abs((chained.predict_f(GRID)[0] - flat.predict_f(GRID)[0]) / sd_of(flat, GRID)).max()
        < 0.01
    )
    window = grid_meta(days[-100:])
    for day in days[-100:-90]:
        window = window.remove(day.name)
    assert_same(window, grid_sgpr(parts[-90:]), atol=1e-5)


def test_on_a_growing_axis_the_pyramid_stays_near_the_flat_meta():
    def seasons(X):
        return np.sin(X / 20) + X / 300

    days = gm.fit_modules([rows(24, day, day + 1, seed=day, f=seasons) for day in range(730)])
    flat, tree, X = gm.MetaGP(days).fit(), gm.merge(days), line(0, 730, 500)
    drift = np.abs((tree.predict_f(X)[0] - flat.predict_f(X)[0]) / sd_of(flat, X)).max()
    print(f"pyramid off the flat meta by {drift:.3f} sd")
    assert drift < 0.2
    assert error_to(seasons, tree, X) < 0.03


def test_a_pyramid_groups_neighbours():
    modules = gm.fit_modules(regions(16, 40))
    top = gm.merge(list(np.random.default_rng(0).permutation(modules)), fan_in=4, num_inducing=12)
    assert [own.num_data for own in top.modules] == [160] * 4
    assert max(np.ptp(own.Z) for own in top.modules) < 1.1
    assert top.inducing_variable.num_inducing == 12
    assert error_to(wave, top) < 0.07
    for fan_in in 1, None:
        with pytest.raises(gm.ArgumentError, match="fan_in"):
            gm.merge(modules, fan_in=fan_in)

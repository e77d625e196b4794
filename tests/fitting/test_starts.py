"""A module's fit does not hang on units, origins, the number of inputs or where a search starts."""

import gpflow
import numpy as np
import pytest
import tensorflow_probability as tfp
from gpflow import functions, kernels, likelihoods
from scipy.special import expit
from sklearn.linear_model import BayesianRidge
from support import LIKELIHOODS, assert_same, line, rows

import gpflow_modular as gm
from gpflow_modular.fitting.starts.starts import Starts
from gpflow_modular.metrics import nlpd, rmse

# Each is made for a number of inputs. Those that depend on the origin are in the second table.
KERNELS = {
    "default": lambda D: None,
    "Matern12": lambda D: kernels.Matern12(lengthscales=np.ones(D)),
    "RationalQuadratic": lambda D: kernels.RationalQuadratic(lengthscales=np.ones(D)),
    "with White": lambda D: kernels.Matern52(lengthscales=np.ones(D)) + kernels.White(),
    "product": lambda D: kernels.Constant() * kernels.RBF(lengthscales=np.ones(D)),
}
KERNELS_WITH_AN_ORIGIN = {
    "with Linear": lambda D: kernels.RBF(lengthscales=np.ones(D)) + kernels.Linear(np.ones(D)),
    "ArcCosine": lambda D: kernels.ArcCosine(1, weight_variances=np.ones(D)),
}
MEANS = [
    lambda D: None,
    lambda D: functions.Constant(),
    lambda D: functions.Linear(np.ones((D, 1))),
    lambda D: functions.Polynomial(1, D) + functions.Constant(),
]


@pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
@pytest.mark.parametrize(("seed", "name"), enumerate(KERNELS | KERNELS_WITH_AN_ORIGIN))
def test_a_change_of_units_changes_nothing(seed, name):
    random = np.random.default_rng(seed)
    D, mean = random.integers(1, 4), MEANS[seed % len(MEANS)]
    family = ["Gaussian", "Poisson", "Gaussian", "Bernoulli"][random.integers(4)]
    X = random.uniform(-2, 2, (200, D))
    y = LIKELIHOODS[family][1](np.sin(2 * X[:, 0]) + 0.3 * X[:, -1], random)

    def predictions(scale, origin, gain, level):
        kernel = (KERNELS | KERNELS_WITH_AN_ORIGIN)[name](D)
        options = {
            "kernel": kernel,
            "mean_function": mean(D),
            "likelihood": LIKELIHOODS[family][0](),
        }
        module = gm.fit_module((X[:150] * scale + origin, y[:150] * gain + level), **options)
        centre, var = module.predict_f(X[150:] * scale + origin)
        return (centre.numpy() - level) / gain, np.sqrt(var) / gain

    scale = 10.0 ** random.uniform(-4, 5, D)
    origin = scale * 10.0 ** random.uniform(1, 4, D) * (name in KERNELS)
    gain = 10.0 ** random.choice([-4, 3, 6]) if family == "Gaussian" else 1
    level = 50 * gain * (family == "Gaussian")
    (plain, sd), (other, other_sd) = (
        predictions(1, 0, 1, 0),
        predictions(scale, origin, gain, level),
    )
    assert plain.std() > 0.3
    assert np.max(np.abs(other - plain) / sd) < 0.3
    np.testing.assert_allclose(other_sd, sd, rtol=0.15)


@pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
@pytest.mark.parametrize("seed", range(10))
def test_a_default_fit_is_never_worse_than_a_linear_model(seed):
    random = np.random.default_rng(seed)
    D = int(np.geomspace(1, 60, 10)[seed])
    count, noise = max(random.integers(3, 8) * D, 60), random.choice([0.03, 0.3])
    X = random.normal(size=(count + 500, D))
    slopes = random.normal(size=D) * (random.random(D) < random.choice([0.3, 1]))
    y = X @ slopes / D**0.5 + noise * random.normal(size=len(X))
    mean, sd = BayesianRidge().fit(X[:count], y[:count]).predict(X[count:], return_std=True)
    X = X * 10.0 ** random.uniform(-3, 3, D) + random.normal(0, 100, D)
    module = gm.fit_module((X[:count], y[:count]))
    assert not module.disclosure_risks()
    assert nlpd(module, (X[count:], y[count:])) < nlpd(y[count:], mean, sd**2) + 0.05 + 6 / count


@pytest.mark.parametrize(
    "f", [lambda X: np.sin(2 * X[:, :1]) + X[:, 1:2] ** 2 / 2, lambda X: X[:, :1] * X[:, 1:2]]
)
def test_two_inputs_that_matter_are_found_among_eighty(f):
    X, y = rows(700, -2, 2, f=f, inputs=80, noise=0.1)
    assert rmse(gm.fit_module((X[:400], y[:400])), (X[400:], y[400:])) < 0.2


def test_classes_are_learned_from_many_inputs():
    random = np.random.default_rng(0)
    X = random.normal(size=(700, 50))
    y = random.random(700) < expit(X.sum(1))
    table = gm.fit_module((X[:400], y[:400])).predict(X[400:])
    assert np.mean((table.y_p_1 > 0.5) == y[400:]) > 0.8


@pytest.mark.parametrize(("origin", "year"), [(0, 1), (1920, 1), (-1.6e9, 3.2e7)])
def test_a_trend_and_its_cycle_are_found_from_any_origin(origin, year):
    t = line(0, 100, 200)
    f, x = 50 + 3 * t + 10 * np.sin(t / 3), origin + year * t
    y = f + np.random.default_rng(0).normal(size=t.shape)
    module = gm.fit_module((x, y), mean_function=functions.Linear())
    assert module.mean_function.A.numpy().item() * year == pytest.approx(3, abs=0.15)
    assert rmse(module, (x, f)) < 0.6


def test_a_model_of_your_own_is_sized_too():
    X, y = rows(200)
    kernel = kernels.Matern52() + kernels.White()
    model = gm.ModularSVGP(kernel, likelihoods.Gaussian(), 1e4 * line(0.01, 3.99, 12))
    assert rmse(model.fit((1e4 * X, 1e3 * y)), (1e4 * X, 1e3 * y)) < 330


@pytest.mark.parametrize("hyperparameters", ["own", "shared"])
def test_a_period_is_found_far_from_where_it_starts(hyperparameters):
    period = 365.25 if hyperparameters == "shared" else 2 * np.pi
    cycle = {"f": lambda X: np.sin(2 * np.pi * X / period), "high": 5 * period}
    parts = [rows(120, seed=seed, **cycle) for seed in range(6)]
    kernel = kernels.Periodic(kernels.RBF())
    for module in gm.fit_modules(parts, kernel=kernel, hyperparameters=hyperparameters):
        assert module.kernel.period.numpy() == pytest.approx(period, rel=0.02)
    gpflow.set_trainable(kernel.period, False)
    assert gm.fit_module(parts[0], kernel=kernel).kernel.period.numpy() == pytest.approx(1)


@pytest.mark.parametrize("high", [5000.0, 500.0])
@pytest.mark.parametrize("bijector", [tfp.bijectors.SoftClip, tfp.bijectors.Sigmoid])
def test_a_bounded_lengthscale_reaches_its_optimum_or_its_bound(bijector, high):
    data, kernel = rows(200, 0, 5000, f=lambda X: np.sin(X / 400), noise=0.1), kernels.Matern52()
    free = gm.fit_module(data, kernel=kernel).kernel.lengthscales.numpy()
    kernel.lengthscales = gpflow.Parameter(
        10.0, transform=bijector(np.float64(1), np.float64(high))
    )
    found = gm.fit_module(data, kernel=kernel).kernel.lengthscales.numpy()
    assert found < high and found == pytest.approx(min(free, high), rel=0.15)


def test_shared_hyperparameters_span_small_and_large_parts():
    small, large = gm.fit_modules([rows(25), rows(900, seed=1)], hyperparameters="shared")
    assert type(small.kernel) is type(large.kernel) is kernels.Matern52
    assert small.kernel.lengthscales.numpy() == large.kernel.lengthscales.numpy()


def test_small_parts_do_not_switch_off_an_input_of_a_given_kernel():
    random, parts = np.random.default_rng(0), []
    for _ in range(60):
        X = np.column_stack([random.normal(size=12), random.random(12) < 0.5])
        parts.append((X, random.random(12) < expit(2 * X[:, 0] + 0.8 * X[:, 1] - 0.4)))
    kernel = kernels.Matern52(lengthscales=[1.0, 1.0])
    modules = gm.fit_modules(parts, kernel=kernel, hyperparameters="shared")
    assert modules[0].kernel.lengthscales.numpy()[1] < 30


def test_spelling_out_a_default_changes_nothing():
    data = rows(300, 0, 10, inputs=2, f=lambda X: np.sin(X[:, :1]) * np.cos(X[:, 1:]), noise=0.2)
    default = gm.fit_module(data)
    for options in {"likelihood": likelihoods.Gaussian()}, {"num_inducing": len(default.Z)}:
        assert_same(gm.fit_module(data, **options), default, data[0], 1e-9, "predict_y")


def test_a_fit_that_loses_to_a_line_starts_again(monkeypatch):
    usual = Starts.usual
    monkeypatch.setattr(Starts, "usual", lambda *arguments: usual(*arguments)[:1])
    data, stuck = rows(200, f=lambda X: 2 * X + np.sin(3 * X)), kernels.RBF(lengthscales=1e-6)
    module = gm.fit_module(data, kernel=stuck, mean_function=functions.Constant())
    assert rmse(module, data) < 0.33


def test_the_slopes_of_a_default_mean_leave_honest_intervals():
    X, y = rows(1060, inputs=25, f=lambda X: X.sum(1, keepdims=True), noise=0.1)
    module = gm.fit_module((X[:60], y[:60]))
    table = module.predict(X[60:])
    assert isinstance(module.mean_function, functions.Linear)
    assert np.mean((table.y_lower < y[60:, 0]) & (y[60:, 0] < table.y_upper)) > 0.87

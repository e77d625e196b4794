"""`fit` has its own gradients. TensorFlow's gradient of `training_loss` must agree with them."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow import functions, kernels, likelihoods
from gpflow.utilities import read_values
from support import (
    grid_meta,
    grid_modules,
    hold_prior,
    labels,
    line,
    matern,
    natural_steps,
    regions,
    rows,
    shake,
)

import gpflow_modular as gm

f64 = np.float64
Z2 = np.random.default_rng(0).uniform(0, 4, (14, 2))


def surface(X):
    return np.sin(1.2 * X[:, :1]) + np.cos(0.7 * X[:, 1:]) + 0.5 * X[:, 1:]


DATA = rows(150, f=surface, inputs=2)


def steepest(model, data, variables):
    with tf.GradientTape() as tape:
        loss = model.training_loss(data)
    slopes = tape.gradient(loss, variables, unconnected_gradients="zero")
    return max(np.abs(tf.convert_to_tensor(slope)).max() for slope in slopes)


def q_of(model):
    return model.q_mu.trainable_variables + model.q_sqrt.trainable_variables


def assert_at_optimum(model, data=None, slope=0.3):
    """Slopes are in nats for each unit of an unconstrained variable. They start in the tens."""
    assert steepest(model, data, q_of(model)) < 0.02
    assert steepest(model, data, model.trainable_variables) < slope


def with_priors():
    kernel = kernels.Matern52(lengthscales=[1.0, 1.0])
    kernel.lengthscales.prior = tfp.distributions.LogNormal(f64(0), f64(0.1))
    kernel.variance.prior = tfp.distributions.Normal(f64(-1), f64(0.2))
    kernel.variance.prior_on = gpflow.base.PriorOn.UNCONSTRAINED
    return kernel


def bounded():
    kernel = kernels.Matern52()
    kernel.lengthscales = gpflow.Parameter(1.0, transform=tfp.bijectors.Sigmoid(f64(0.5), f64(20)))
    return kernel


KERNELS = {
    "rbf": lambda: kernels.RBF(lengthscales=[1.0, 1.0]),
    "matern12": lambda: kernels.Matern12(lengthscales=[1.0, 1.0]),
    "matern32": matern,
    "matern52": lambda: kernels.Matern52(lengthscales=[1.0, 1.0]),
    "sum": lambda: matern(active_dims=[0]) + kernels.Linear(active_dims=[1]),
    "product": lambda: kernels.RationalQuadratic(active_dims=[0]) * kernels.RBF(active_dims=[1]),
    "white": lambda: kernels.RBF() + kernels.White(0.01),
    "priors": with_priors,
    "bounded": bounded,
}


@pytest.fixture(scope="module")
def modules():
    return gm.fit_modules([rows(100 + 40 * k, f=surface, inputs=2, seed=k + 1) for k in range(3)])


@pytest.mark.parametrize("name", KERNELS)
def test_fit_on_rows_ends_where_the_gradient_vanishes(name):
    mean = functions.Linear(np.zeros((2, 1)), [0.0]) if name == "rbf" else functions.Constant(0.0)
    model = gm.ModularSVGP(KERNELS[name](), likelihoods.Gaussian(), Z2, mean_function=mean)
    gpflow.set_trainable(model.inducing_variable, False)
    assert steepest(model, DATA, model.trainable_variables) > 10
    assert_at_optimum(model.fit(DATA), DATA)


@pytest.mark.parametrize("name", KERNELS)
def test_fit_on_modules_ends_where_the_gradient_vanishes(modules, name):
    meta = gm.MetaGP(
        modules, kernel=KERNELS[name](), inducing_variable=Z2, mean_function=functions.Constant(0.0)
    )
    assert steepest(meta, None, q_of(meta)) < 1e-6
    gpflow.set_trainable(meta.inducing_variable, False)
    assert_at_optimum(meta.fit())


def test_fit_moves_trainable_inducing_points_to_an_optimum(modules):
    meta = gm.MetaGP(modules, kernel=KERNELS["rbf"](), inducing_variable=Z2[:5])
    model = gm.ModularSVGP(KERNELS["rbf"](), likelihoods.Gaussian(), Z2[:5])
    for own, data in (meta, None), (model, DATA):
        loss = float(own.fit(data).training_loss(data))
        assert np.abs(own.inducing_variable.Z - Z2[:5]).max() > 0.1
        polished = gpflow.optimizers.Scipy().minimize(
            own.training_loss_closure(data), own.trainable_variables, options={"maxiter": 100}
        )
        assert loss - polished.fun < 0.5


@pytest.mark.parametrize("whiten", [True, False])
def test_fit_of_a_mixed_coregionalised_model_ends_where_the_gradient_vanishes(whiten):
    data = {"level": rows(120), "class": labels(150), "heavy": rows(100, seed=3)}
    parts = likelihoods.Gaussian(), gm.likelihoods.Bernoulli(), likelihoods.StudentT()
    kernel = gm.ModularCoregionalization([matern(), kernels.RBF()], [[1, 0.1], [0.1, 1], [1, 0.2]])
    likelihood = gm.HeterogeneousLikelihood(dict(zip(data, parts)))
    model = gm.ModularSVGP(kernel, likelihood, line(0, 4, 7), whiten=whiten)
    gpflow.set_trainable(model.inducing_variable, False)
    model.fit(data)
    assert steepest(model, data, model.trainable_variables) < 0.5


def test_fit_of_a_coregionalised_meta_ends_where_the_gradient_vanishes():
    modules = [
        gm.fit_module(rows(150), output="level"),
        gm.fit_module(labels(200), likelihood=gm.likelihoods.Bernoulli(), output="class"),
    ]
    kernel = gm.ModularCoregionalization([matern(), kernels.RBF()], [[1, 0.3], [0.3, 1]])
    mean = functions.Constant([0.0, 0.0])
    meta = gm.MetaGP(modules, kernel=kernel, mean_function=mean, inducing_variable=line(0, 4, 9))
    assert steepest(meta, None, q_of(meta)) < 1e-6
    gpflow.set_trainable(meta.inducing_variable, False)
    new = {"class": labels(60, seed=4), "level": rows(30, seed=4)}
    assert_at_optimum(meta.fit(new), new)


def test_fit_keeps_the_given_objects_and_obeys_set_trainable(modules):
    kernel, mean, noise = matern(), functions.Constant(0.5), likelihoods.Gaussian(0.5)
    meta = gm.MetaGP(
        modules,
        kernel=kernel,
        mean_function=mean,
        likelihood=noise,
        inducing_variable=Z2,
        deviations=False,
    )
    gpflow.set_trainable([kernel.lengthscales, mean, meta.inducing_variable], False)
    meta.fit(DATA)
    assert meta.kernel is kernel and meta.mean_function is mean and meta.likelihood is noise
    assert (kernel.lengthscales.numpy(), mean.c.numpy()) == pytest.approx((0.8, 0.5), abs=1e-12)
    np.testing.assert_array_equal(meta.inducing_variable.Z, Z2)
    assert noise.variance.numpy() < 0.4
    assert_at_optimum(meta, DATA)


def test_fit_obeys_set_trainable_on_defaults(modules):
    meta = gm.MetaGP(modules, deviations=False)
    assert not meta.likelihood.trainable_variables
    hold_prior(meta)
    before = read_values(meta)
    for name, value in read_values(meta.fit()).items():
        np.testing.assert_allclose(value, before[name], atol=1e-8)


def test_fit_with_a_diagonal_q():
    model = gm.ModularSVGP(matern(), likelihoods.Gaussian(), line(0, 4, 6), q_diag=True)
    gpflow.set_trainable(model.inducing_variable, False)
    assert steepest(model.fit(rows(100)), rows(100), model.trainable_variables) < 0.1


def test_fit_is_quiet_off_a_terminal_unless_asked(modules, capsys):
    meta = gm.MetaGP(modules).fit()
    assert capsys.readouterr() == ("", "")
    meta.fit(verbose=True)
    assert "Fitting" in capsys.readouterr().err


def test_stopping_short_warns(modules):
    with pytest.warns(gm.ConvergenceWarning, match="maxiter"):
        gm.MetaGP(modules, kernel=matern(50.0, 0.1), inducing_variable=Z2).fit(maxiter=1)


class Brittle(likelihoods.StudentT):
    def _scalar_log_prob(self, X, F, Y):
        return super()._scalar_log_prob(X, F, Y) * tf.sqrt(100 - Y)


@pytest.mark.parametrize(("target", "error"), [(np.inf, gm.DataError), (1e3, gm.NumericalError)])
def test_a_failed_fit_leaves_the_model_as_it_was(modules, target, error):
    meta, y = gm.MetaGP(modules, likelihood=Brittle()), DATA[1].copy()
    before, bound, y[3] = read_values(meta), float(meta.elbo()), target
    with pytest.raises(error):
        meta.fit((DATA[0], y))
    np.testing.assert_equal(read_values(meta), before)
    assert float(meta.elbo()) == bound


@pytest.fixture
def shaken():
    """A meta-GP away from its best `q`, and the loss at the best."""
    meta = grid_meta(grid_modules(regions(3, 60)))
    best = float(meta.training_loss())
    assert shake(meta).training_loss() > best + 5
    return meta, best


def test_one_natural_gradient_step_reaches_the_closed_form(shaken):
    meta, best = shaken
    assert float(natural_steps(meta, None, 1, 1.0).training_loss()) == pytest.approx(best, abs=1e-6)


def test_adam_reaches_the_closed_form(shaken):
    meta, best = shaken
    adam = gpflow.keras.tf_keras.optimizers.Adam(0.01)
    step = tf.function(lambda: adam.minimize(meta.training_loss, meta.trainable_variables))
    for _ in range(400):
        step()
    assert float(meta.training_loss()) == pytest.approx(best, abs=0.1)


@pytest.mark.parametrize(
    "likelihood", [likelihoods.Gaussian, likelihoods.StudentT, likelihoods.Bernoulli]
)
def test_scipy_runs_without_data_whatever_the_likelihood(likelihood):
    make = labels if likelihood is likelihoods.Bernoulli else rows
    meta = gm.MetaGP(gm.fit_modules(regions(2, 80, make), likelihood=likelihood()))
    before, mean = float(meta.training_loss()), meta.predict_f(line(0, 4, 5))[0]
    result = gpflow.optimizers.Scipy().minimize(
        meta.training_loss, meta.trainable_variables, options={"maxiter": 20}
    )
    assert result.fun < before
    assert np.any(meta.predict_f(line(0, 4, 5))[0] != mean)


@pytest.mark.parametrize("part", ["likelihood", "kernel"])
def test_scipy_runs_without_data_beside_noise_that_only_rows_inform(modules, part):
    given = {"likelihood": likelihoods.Gaussian(), "kernel": KERNELS["white"]()}
    meta = gm.MetaGP(modules, inducing_variable=Z2, **{part: given[part]})
    before = float(meta.training_loss())
    result = gpflow.optimizers.Scipy().minimize(
        meta.training_loss, meta.trainable_variables, options={"maxiter": 5}, compile=False
    )
    assert result.fun < before

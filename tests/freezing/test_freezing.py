"""Stock GPflow models into modules."""

import copy
import dataclasses
import pickle

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gpflow import kernels, likelihoods, models
from gpflow.utilities import read_values
from support import (
    GRID,
    NOISE,
    SHARED_Z,
    assert_same,
    exact_svgp,
    grid_meta,
    labels,
    line,
    matern,
    rows,
    shake,
)

import gpflow_modular as gm

DATA = rows(80)


def slope():
    return gpflow.functions.Linear([[0.3]], [0.1])


def diagonal():
    options = {"q_mu": np.sin(SHARED_Z), "q_sqrt": np.full((10, 1), 0.3), "q_diag": True}
    return models.SVGP(matern(), likelihoods.Gaussian(NOISE), SHARED_Z, **options)


def sloping_noise():
    return likelihoods.Gaussian(scale=gpflow.functions.Linear([[0.05]], [0.2]))


MODELS = {
    "whitened": lambda: exact_svgp(DATA, matern(3.0), SHARED_Z, level=1.0),
    "unwhitened": lambda: exact_svgp(DATA, matern(3.0), SHARED_Z, whiten=False),
    "diagonal": diagonal,
    "white": lambda: exact_svgp(DATA, matern() + kernels.White(0.05), SHARED_Z),
    "stopped early": lambda: shake(models.SVGP(matern(), likelihoods.StudentT(), SHARED_Z)),
    "SGPR": lambda: models.SGPR(DATA, matern(), SHARED_Z, mean_function=slope()),
    "GPR": lambda: models.GPR(DATA, matern() * kernels.Linear(), slope()),
    "GPR with local noise": lambda: models.GPR(DATA, matern(), likelihood=sloping_noise()),
    "VGP": lambda: shake(models.VGP(DATA, matern(), likelihoods.StudentT(), slope())),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_module_predicts_as_its_source_and_is_a_copy(name):
    model = MODELS[name]()
    before, module = read_values(model), gm.freeze(model, DATA)
    np.testing.assert_equal(read_values(model), before)
    for method in "predict_f", "predict_y":
        assert_same(module, model, atol=1e-8, method=method)
    np.testing.assert_allclose(module.predict_log_density(DATA), model.predict_log_density(DATA))
    np.testing.assert_allclose(
        module.predict_f(GRID, True)[1], model.predict_f(GRID, True)[1], atol=1e-8
    )
    bound = model.elbo(DATA) if isinstance(model, models.SVGP) else -model.training_loss()
    assert module.elbo == pytest.approx(float(bound), rel=1e-5)
    assert (module.num_data, module.outputs) == (80, ("y",))

    mean = module.predict_f(GRID)[0]
    for parameter in model.kernel.parameters:
        parameter.assign(2 * parameter)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(module)).predict_f(GRID)[0], mean)


def test_a_converged_vgp_comes_back_from_its_meta():
    data = labels(40)
    model = models.VGP(data, matern(), gm.likelihoods.Bernoulli())
    for _ in range(12):
        gpflow.optimizers.NaturalGradient(1.0).minimize(
            model.training_loss, [(model.q_mu, model.q_sqrt)]
        )
    assert_same(
        gm.MetaGP([gm.freeze(model)], kernel=matern(), inducing_variable=data[0]), model, atol=1e-3
    )


@pytest.mark.parametrize("with_rows", [True, False])
def test_whitened_and_unwhitened_forms_give_one_meta(with_rows):
    data = DATA[0], DATA[1] + 100
    sources = [exact_svgp(data, matern(), SHARED_Z, level=100.0, whiten=w) for w in (True, False)]
    metas = [gm.MetaGP([gm.freeze(model, data if with_rows else None)]) for model in sources]
    assert_same(*metas)
    assert_same(metas[0], sources[0], atol=1e-4)


def test_a_module_keeps_the_jitter_that_it_was_made_under():
    with gpflow.config.as_context(gpflow.config.Config(jitter=1e-2)):
        model = exact_svgp(DATA, matern(), SHARED_Z)
        module, expected = gm.freeze(model), model.predict_f(GRID)
    np.testing.assert_allclose(module.predict_f(GRID), expected, atol=1e-10)
    assert np.abs(model.predict_f(GRID)[0] - expected[0]).max() > 1e-3


def test_an_untrained_model_needs_its_data_and_is_then_exact():
    model = models.SVGP(matern(), likelihoods.Gaussian(NOISE), SHARED_Z)
    with pytest.raises(gm.UnsupportedModelError, match="untrained"):
        gm.freeze(model)
    assert_same(
        grid_meta([gm.freeze(model, DATA)]), exact_svgp(DATA, matern(), SHARED_Z), atol=1e-5
    )


def test_a_white_term_is_noise():
    white = gm.freeze(models.GPR(DATA, matern() + kernels.White(0.05), noise_variance=0.04))
    plain = gm.freeze(models.GPR(DATA, matern(), noise_variance=0.09))
    assert_same(grid_meta([white]), grid_meta([plain]), method="predict_y")
    assert float(grid_meta([white]).elbo()) == pytest.approx(float(grid_meta([plain]).elbo()))


def outliers():
    X, y = rows(600, noise=0.1)
    y[::15] += 6
    return X, y


def flipped():
    X, y = labels(600, f=lambda X: 20 * np.sin(2 * X))
    y[::20] = 1 - y[::20]
    return X, y


@pytest.mark.parametrize(
    ("make", "likelihood"),
    [(outliers, lambda: likelihoods.StudentT(0.2)), (flipped, likelihoods.Bernoulli)],
)
def test_negative_curvature_leaves_the_bound_finite_and_near_pooled(make, likelihood):
    (X, y), Z = make(), line(0, 4, 12)
    modules = []
    for part in zip(np.split(X, 2), np.split(y, 2)):
        model = models.SVGP(kernels.RBF(2.0, 0.7), likelihood(), Z)
        q = model.q_mu.trainable_variables + model.q_sqrt.trainable_variables
        loss = model.training_loss_closure(part)
        gpflow.optimizers.Scipy().minimize(loss, q, options={"maxiter": 10})
        modules.append(gm.freeze(model, part))
    whole = gm.ModularSVGP(kernels.RBF(2.0, 0.7), likelihood(), Z)
    gpflow.set_trainable(whole.likelihood, False)
    meta = gm.MetaGP(modules).fit()
    gap = float(whole.fit((X, y)).elbo((X, y)) - meta.elbo()) / len(X)
    print(f"bound below pooled by {gap:.4f} nats a row")
    assert abs(gap) < 0.02
    meta.kernel.variance.assign(1e6)
    assert meta.elbo() < whole.elbo((X, y))


def test_a_module_is_immutable_and_holds_no_variable():
    made = []

    def note(make, **options):
        made.append(options)
        return make(**options)

    module = gm.fit_module(DATA)
    with tf.variable_creator_scope(note):
        assert_same(pickle.loads(pickle.dumps(module)), copy.deepcopy(module), atol=0)
    assert not made
    with pytest.raises(dataclasses.FrozenInstanceError):
        module.name = "other"
    with pytest.raises(ValueError, match="read-only"):
        module.Z[0] = 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_fitted_models_can_be_copied(clone):
    model = gm.ModularSVGP(matern(), likelihoods.Gaussian(), SHARED_Z).fit(DATA)
    meta = gm.MetaGP([gm.fit_module(rows(100, seed=1)), model.freeze(DATA)]).fit(rows(30, seed=2))
    for own in model, meta:
        own.training_loss_closure(DATA)()
        twin = clone(own)
        assert_same(twin, own, atol=0, method="predict_y")
        assert_same(twin.fit(DATA), own.fit(DATA), atol=0)


def test_an_outputs_name_comes_from_the_option_then_the_data():
    model, named = MODELS["whitened"](), (DATA[0], pd.Series(DATA[1][:, 0], name="price"))
    for make in gm.fit_module, lambda data, **options: gm.freeze(model, data, **options):
        assert make(named).outputs == ("price",)
        assert make(named, output="cost").outputs == ("cost",)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gm.freeze("model"), gm.UnsupportedModelError, "str"),
        (
            lambda: gm.freeze(models.GPRFITC(DATA, matern(), SHARED_Z)),
            gm.UnsupportedModelError,
            "FITC",
        ),
        (lambda: gm.freeze(MODELS["GPR"](), rows(80, seed=1)), gm.DataError, "differs"),
        (lambda: gm.freeze(diagonal(), rows(80, inputs=2)), gm.DataError, "X"),
        (lambda: gm.freeze(diagonal(), output=["a", "b"]), gm.ArgumentError, "output"),
        (lambda: gm.freeze(diagonal(), name=3), gm.ArgumentError, "name"),
    ],
)
def test_what_cannot_be_frozen_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()

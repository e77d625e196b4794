"""Modules whose likelihoods' parameters say what their functions mean."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from gpflow import likelihoods
from support import GRID, SHARED_Z, assert_same, labels, matern, rows

import gpflow_modular as gm


def mean_of(X):
    return 10 * np.exp(0.3 * np.sin(X))


def site(shape, low, high):
    X = rows(1500, low, high, seed=shape)[0]
    return X, np.random.default_rng(shape).gamma(shape, mean_of(X) / shape)


PARTS = {"wide": site(2, 0, 2), "narrow": site(20, 2, 4), "late": site(60, 1, 3)}


@pytest.fixture(scope="module")
def modules():
    return gm.fit_modules(PARTS, likelihood=likelihoods.Gamma(), num_inducing=8)


def assert_right(mean):
    np.testing.assert_allclose(mean, mean_of(GRID), rtol=0.1)


def test_gamma_sites_with_different_shapes_agree_on_the_mean(modules, tmp_path):
    meta = gm.MetaGP(modules[:2]).fit()
    more = meta.add(modules[2:])
    more.save(tmp_path / "meta.gpm", allow_disclosure=True)
    loaded = gm.load(tmp_path / "meta.gpm")
    again = gm.refreeze(modules[0], meta, PARTS["wide"])
    for own in (
        meta,
        more,
        loaded.remove("late").fit(),
        gm.MetaGP([meta.freeze(), modules[2]]),
        gm.MetaGP([again, modules[1]]),
        gm.MetaGP(modules, likelihood=likelihoods.Gamma(shape=0.5)).fit(),
        gm.merge(modules, fan_in=2),
    ):
        assert_right(own.predict_y(GRID)[0])
    np.testing.assert_allclose(gm.ensemble_predict(modules, GRID, "rbcm")[0], mean_of(GRID), 0.2)
    assert_same(meta.modules[0], modules[0], atol=0)


def test_ordinal_sites_with_one_edge_agree_on_the_probability():
    def frozen(sigma, low):
        likelihood = likelihoods.Ordinal(np.array([1.5]))
        likelihood.sigma.assign(sigma)
        return gm.fit_module(
            labels(800, low, low + 2, f=lambda X: 1.5 + 0 * X),
            likelihood=likelihood,
            kernel=matern(sigma**2, 50.0),
            hyperparameters="fixed",
        )

    meta = gm.MetaGP([frozen(0.3, 0), frozen(3.0, 2)]).fit()
    np.testing.assert_allclose(meta.predict(GRID).y_p_1, 0.82, atol=0.04)


def test_shapes_that_no_shift_makes_up_for_must_be_alike():
    def frozen(shape):
        likelihood, ones = likelihoods.Gamma(tf.square, shape), np.ones((10, 1))
        model = gpflow.models.SVGP(matern(), likelihood, SHARED_Z, q_mu=ones)
        return gm.freeze(model, (SHARED_Z, ones))

    first = frozen(2.0)
    assert len(gm.MetaGP([first, frozen(2.1)]).modules) == 2
    with pytest.raises(gm.IncompatibleModulesError, match="Gamma likelihood's shape"):
        gm.MetaGP([first, frozen(6.0)])

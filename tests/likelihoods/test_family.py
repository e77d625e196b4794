"""A user's own likelihood can do all that a built-in one does."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats
from support import GRID, assert_same, rows

import gpflow_modular as gm


@gm.register
class WindSpeed(gm.likelihoods.Family, gpflow.likelihoods.ScalarLikelihood):
    """With mean `exp f`."""

    support, link = "positive", "log"

    def _scalar_log_prob(self, X, F, Y):
        return tf.math.log(np.pi / 2 * Y) - 2 * F - np.pi / 4 * (Y / tf.exp(F)) ** 2

    def _conditional_mean(self, X, F):
        return tf.exp(F)

    def _conditional_variance(self, X, F):
        return (4 / np.pi - 1) * tf.exp(2 * F)


class WindSpeedWithCdf(WindSpeed):
    def cdf(self, X, y, mean, variance):
        return -special.expm1(-np.pi / 4 * (y / mean) ** 2)


class Laplace(gm.likelihoods.Family, gpflow.likelihoods.ScalarLikelihood):
    support, link = "real", "identity"

    def _scalar_log_prob(self, X, F, Y):
        return -tf.abs(Y - F) / 0.3 - np.log(0.6)

    def _conditional_mean(self, X, F):
        return F

    def _conditional_variance(self, X, F):
        return 0 * F + 0.18


def speeds(seed):
    random = np.random.default_rng(seed)
    X = random.uniform(0, 4, (300, 1))
    return X, random.rayleigh(1e6 * np.exp(np.sin(2 * X)) * (2 / np.pi) ** 0.5)


def test_its_link_starts_it_in_any_units_and_its_file_loads(tmp_path):
    meta = gm.MetaGP(gm.fit_modules([speeds(0), speeds(1)], likelihood=WindSpeed())).fit()
    np.testing.assert_allclose(meta.predict_y(GRID)[0], 1e6 * np.exp(np.sin(2 * GRID)), rtol=0.25)
    meta.save(tmp_path / "meta.gpm")
    assert_same(gm.load(tmp_path / "meta.gpm"), meta)


def test_its_support_is_checked():
    with pytest.raises(gm.DataError, match="WindSpeed likelihood must be above 0"):
        gm.fit_module(rows(50), likelihood=WindSpeed())
    with pytest.raises(gm.ArgumentError, match="support of Odd must be one of"):
        gm.fit_module(rows(50), likelihood=type("Odd", (WindSpeed,), {"support": "even"})())


@pytest.mark.parametrize("likelihood, error", [(WindSpeedWithCdf, 1e-4), (WindSpeed, 5e-3)])
def test_its_interval_is_exact_with_a_cdf_and_close_without(likelihood, error):
    module = gm.fit_module(speeds(0), likelihood=likelihood())
    table, (mean, var) = module.predict(GRID), module.predict_f(GRID)
    scales = np.exp(mean + np.sqrt(var) * stats.norm.ppf(np.linspace(0, 1, 2001)[1::2]))
    for end, tail in ("y_lower", 0.025), ("y_upper", 0.975):
        below = stats.rayleigh.cdf(table[[end]], scale=scales * (2 / np.pi) ** 0.5).mean(1)
        np.testing.assert_allclose(below, tail, atol=error)


def test_it_merges_with_likelihoods_of_its_link_alone():
    gaussian, robust = (
        gm.fit_module(rows(90)),
        gm.fit_module(rows(60, seed=1), likelihood=Laplace()),
    )
    assert len(gm.MetaGP([gaussian, robust]).modules) == 2
    with pytest.raises(gm.IncompatibleModulesError, match="log link"):
        gm.MetaGP([gaussian, gm.fit_module(speeds(0), likelihood=WindSpeed())])

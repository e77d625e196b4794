"""The likelihoods that read a column, against dense sums of SciPy's distributions."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import gpflow_modular as gm
from gpflow_modular.likelihoods import Binomial, KnownNoise, NegativeBinomial, Poisson
from gpflow_modular.likelihoods.stock import family_of

Z = np.linspace(-9, 9, 30_001)
WEIGHTS = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
TAILS = np.array([0.025, 0.975])
CASES = {
    "poisson": (Poisson(0), lambda n, f: stats.poisson(n * np.exp(f))),
    "negative": (NegativeBinomial(0), lambda n, f: stats.nbinom(10, 10 / (10 + n * np.exp(f)))),
    "binomial": (Binomial(0), lambda n, f: stats.binom(int(n), special.expit(f))),
    "noise": (KnownNoise(0), lambda n, f: stats.norm(f, n)),
}


def cells(*values):
    return [np.array([[value]], float) for value in values]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size, sd", [(3, 0.3), (40, 0.05), (40, 0.7), (20, 2), (1e5, 0.5)])
def test_against_a_dense_reference(name, size, sd):
    likelihood, given = CASES[name]
    size = size**-0.5 if name == "noise" else size
    dense, (X, mean, var) = given(size, -0.4 + sd * Z), cells(size, -0.4, sd**2)
    middle = dense.mean() @ WEIGHTS
    moments = [np.ravel(m) for m in likelihood.predict_mean_and_var(X, mean, var)]
    spread = (dense.var() + (dense.mean() - middle) ** 2) @ WEIGHTS
    np.testing.assert_allclose(np.ravel(moments), [middle, spread], 1e-4)

    for y in np.round(given(size, -0.4 + sd * np.array([-2, 0.3, 3])).mean()):
        log = dense.logpdf(y) if name == "noise" else dense.logpmf(y)
        arguments = X, mean, var, *cells(y)
        density = special.logsumexp(log, b=WEIGHTS)
        np.testing.assert_allclose(likelihood.predict_log_density(*arguments), density, atol=1e-3)
        expected = likelihood.variational_expectations(*arguments)
        np.testing.assert_allclose(expected, log @ WEIGHTS, 1e-4)

    ends = likelihood.quantiles(X, (mean, var), moments, TAILS)[0]
    slack = 0.01 * (ends[1] - ends[0])
    for end, tail in zip(ends, TAILS):
        assert dense.cdf(end - slack - 1e-9) @ WEIGHTS < tail <= dense.cdf(end + slack) @ WEIGHTS


def test_the_stock_poisson_has_the_same_density_and_intervals():
    X, mean, var, y = cells(1, 11, 0.5, 1e5)
    both = family_of(gpflow.likelihoods.Poisson()), Poisson()
    np.testing.assert_allclose(*(part.log_density(X, mean, var, y) for part in both))
    np.testing.assert_allclose(*(part.quantiles(X, (mean, var), (), TAILS) for part in both))


def test_a_vanishing_dispersion_is_the_poisson():
    likelihood, arguments = NegativeBinomial(), cells(1, 1.5, 0.2, 7)
    likelihood.dispersion.assign(2e-8)
    with tf.GradientTape() as tape:
        value = likelihood.variational_expectations(*arguments)
    np.testing.assert_allclose(value, Poisson().variational_expectations(*arguments), atol=1e-6)
    assert abs(tape.gradient(value, likelihood.trainable_variables)[0]) < 1e-5


@pytest.mark.parametrize(
    "cls, name",
    [
        (Poisson, "exposure"),
        (NegativeBinomial, "exposure"),
        (Binomial, "trials"),
        (KnownNoise, "sd"),
    ],
)
def test_the_argument_is_a_column(cls, name):
    assert getattr(cls("n"), name) == "n" and getattr(cls(np.int64(2)), name) == 2
    with pytest.raises(AttributeError):
        setattr(cls("n"), name, "m")
    for wrong in np.ones(3), 2.0, True, ["n"], "":
        with pytest.raises(gm.ArgumentError, match=f"{name} must be the name of a column"):
            cls(wrong)

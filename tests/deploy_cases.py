"""Small problems that the deployment tests share. What is cached here must not be changed."""

from functools import cache

import gpflow
import numpy as np
import pandas as pd

import gpflow_modular as gm

GRID = np.linspace(0.1, 5.9, 25)[:, None]


def wave(seed=0, rows=200, low=0.0, high=6.0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.uniform(low, high, (rows, 1))
    return X, np.sin(X[:, 0]) + noise * rng.normal(size=rows)


def table(seed=0, rows=200):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(0, 3, (rows, 2)), columns=["age", "dose"])
    return X, np.sin(X.age) + 0.5 * X.dose + 0.1 * rng.normal(size=rows)


@cache
def wave_modules():
    return tuple(gm.fit_modules({f"part{k}": wave(k, 150, 2 * k, 2 * k + 2) for k in range(3)}))


def wave_meta():
    return gm.MetaGP(wave_modules(), num_inducing=12)


def wave_svgp(**options):
    Z = np.linspace(0, 6, 10)[:, None]
    model = gm.ModularSVGP(gpflow.kernels.Matern52(), gpflow.likelihoods.Gaussian(), Z, **options)
    gpflow.set_trainable(model.inducing_variable, False)
    return model.fit(wave())


@cache
def team_modules():
    """A real, a binary and a count output of one signal, each seen on rows of its own."""
    rng = np.random.default_rng(0)
    (X0, y), (X1, f1), (X2, f2) = (table(seed, 250) for seed in range(3))
    owns = rng.random(250) < 1 / (1 + np.exp(-3 * (f1 - 1.4)))
    options = {"num_inducing": 10}
    return (
        gm.fit_module((X0, y), output="price", name="sales", **options),
        gm.fit_module(
            (X1, owns),
            likelihood=gm.likelihoods.Bernoulli(),
            output="owns",
            name="deeds",
            **options,
        ),
        gm.fit_module(
            (X2, rng.poisson(np.exp(f2))),
            likelihood=gpflow.likelihoods.Poisson(),
            output="visits",
            name="traffic",
            **options,
        ),
    )


def team_meta():
    return gm.MetaGP(team_modules(), num_inducing=12)


def assert_same(found, expected, tolerance=1e-9):
    """Two sequences of arrays, such as a mean and a variance, agree in shape and in value."""
    for own, other in zip(found, expected, strict=True):
        assert np.shape(own) == np.shape(other)
        np.testing.assert_allclose(own, other, tolerance, tolerance, equal_nan=False)


def rmse(found, truth):
    return np.sqrt(np.mean((np.ravel(found) - np.ravel(truth)) ** 2))

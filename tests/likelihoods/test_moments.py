"""Predictions in NumPy equal those of the likelihood in TensorFlow."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf

import gpflow_modular as gm
from gpflow_modular.likelihoods.stock import family_of

OURS, STOCK = gm.likelihoods, gpflow.likelihoods


@pytest.mark.parametrize(
    "likelihood",
    [
        *(OURS.Bernoulli(), OURS.Categorical(3), OURS.Poisson(0), OURS.NegativeBinomial()),
        *(OURS.Binomial(0), OURS.KnownNoise(0), OURS.HetGaussian(), OURS.Gamma(), OURS.Beta()),
        *(STOCK.Poisson(binsize=2.0), STOCK.Bernoulli(), STOCK.Bernoulli(tf.sigmoid)),
    ],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_they_agree(likelihood):
    random, shape = np.random.default_rng(0), (9, likelihood.latent_dim or 1)
    arrays = np.full((9, 1), 4.0), random.normal(size=shape), random.uniform(0.01, 2, shape)
    assert family_of(likelihood).predicts_in_numpy
    found = family_of(likelihood).mean_and_var(*arrays)
    assert all(isinstance(part, np.ndarray) for part in found)
    expected = likelihood.predict_mean_and_var(*map(tf.constant, arrays))
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_another_link_or_mean_is_left_to_tensorflow():
    class Doubled(OURS.Poisson):
        def _predict_mean_and_var(self, X, Fmu, Fvar):
            return 2 * Fmu, Fvar

    for likelihood in Doubled(), STOCK.Poisson(tf.nn.softplus), STOCK.StudentT():
        assert not family_of(likelihood).predicts_in_numpy

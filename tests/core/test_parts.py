"""The core's small parts, each against plain dense algebra."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import gram

from gpflow_modular.blueprints.tree import free
from gpflow_modular.core.blocks import RowBlock
from gpflow_modular.core.condense import condense, exact_factors
from gpflow_modular.core.conditional import Conditional
from gpflow_modular.core.interpolation import leverages
from gpflow_modular.core.posterior import Posterior
from gpflow_modular.core.prior import Prior
from gpflow_modular.core.site import Site
from gpflow_modular.core.spec import Spec

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
generators = st.integers(0, 999).map(np.random.default_rng)


def random_site(random, size):
    rank = random.integers(1, size + 1)
    return Site(*(random.normal(size=shape) for shape in [(size, 2), (rank, size), rank]))


def log_site(site, f):
    return -0.5 * np.sum((site.y - np.einsum("...rm,...m->...r", site.R, f(site.Z))) ** 2)


@seeded
@given(generators)
def test_stacking_and_moving_keep_what_sites_say(random):
    def f(Z):
        return np.sin(Z).sum(-1)

    sites = [random_site(random, size) for size in random.integers(1, 8, 4)]
    stack = Site.stack(sites)
    assert log_site(stack, f) == pytest.approx(sum(log_site(site, f) for site in sites))
    assert log_site(stack.moved(3, 2), lambda Z: 3 + 2 * f(Z)) == pytest.approx(log_site(stack, f))


@pytest.mark.parametrize("turned", [False, True])
def test_both_backends_give_the_dense_conditional(turned):
    random = np.random.default_rng(0)
    kernel, mean = gpflow.kernels.Matern32(2.0, [0.7, 1.3]), gpflow.functions.Constant(0.4)
    Z, X, site = random.normal(size=(6, 2)), random.normal(size=(5, 2)), random_site(random, 4)
    m, root = random.normal(size=6), np.tril(random.normal(size=(6, 6))) / 3
    prior = Prior.of(Spec.of(kernel, mean, gpflow.likelihoods.Gaussian(), [free(Z)]), 0.0)
    conditional = Conditional.of(prior, Posterior(m[None, None], root[None, None]))
    if not turned:
        factors = [tf.constant(part) for part in (Z, prior.whiteners[0][0], m, root)]
        conditional = Conditional.of_tensors(kernel, mean, [factors])

    def dense(X):
        A = np.linalg.solve(np.linalg.cholesky(kernel(Z)), kernel(Z, X))
        return m @ A, kernel(X).numpy() + A.T @ (root @ root.T - np.eye(6)) @ A

    found, (means, covariance) = conditional.marginals(X), dense(X)
    np.testing.assert_allclose(np.hstack(found).T, [means, np.diag(covariance)], atol=1e-7)
    means, covariance = dense(site.Z)
    expected = log_site(site, lambda _: means + 0.4) - np.trace(site.R @ covariance @ site.R.T) / 2
    assert float(conditional.function(0).expected_log_site(site[None])) == pytest.approx(expected)


@seeded
@given(generators, st.integers(1, 200), st.sampled_from([0.2, 1.0, 3.0]))
def test_marginals_hold_at_any_size_and_for_a_q_wider_than_the_prior(random, size, width):
    kernel = gpflow.kernels.Matern12(2.0, [0.7, 1.3])
    Z, X, m = random.normal(size=(size, 2)), random.normal(size=(9, 2)), random.normal(size=size)
    root = width * (np.eye(size) + np.tril(random.normal(size=(size, size))) / size**0.5)
    gp = Spec.of(kernel, gpflow.functions.Zero(), gpflow.likelihoods.Gaussian(), [free(Z)])
    found = Conditional.of(Prior.of(gp, 0.0), Posterior(m[None, None], root[None, None]))
    A = np.linalg.solve(np.linalg.cholesky(gram(kernel, Z, Z)), gram(kernel, Z, X))
    variance = 2 + np.diag(A.T @ (root @ root.T - np.eye(size)) @ A)
    np.testing.assert_allclose(np.hstack(found.marginals(X)).T, [m @ A, variance], atol=1e-8)


@seeded
@given(generators)
def test_leverages_are_the_diagonal_of_the_hat_matrix(random):
    kernel, noise = gpflow.kernels.Matern32(2.0, 0.7), gpflow.likelihoods.Gaussian(0.3)
    Z, X, y = (random.normal(size=shape) for shape in [(6, 2), (50, 2), (50, 1)])
    prior = Prior.of(Spec.of(kernel, gpflow.functions.Zero(), noise, [free(Z)]), 1e-6)
    blocks = RowBlock.split(prior.structure, X[None], y[None], 20)
    factors, features = exact_factors(prior, blocks), gram(kernel, X, Z)
    found = leverages(prior, blocks, factors, False)
    np.testing.assert_allclose(found[0], np.diag(features @ np.linalg.pinv(features)), atol=1e-3)
    np.testing.assert_array_equal(found, condense(prior, blocks, factors).leverage)

"""The core's small parts, each against plain dense algebra."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from gpflow_modular.blueprints.tree import free
from gpflow_modular.core.conditional import Conditional
from gpflow_modular.core.posterior import Posterior
from gpflow_modular.core.prior import Prior
from gpflow_modular.core.site import Site
from gpflow_modular.core.spec import Spec
from gpflow_modular.numerics.lbfgs import maximise
from gpflow_modular.numerics.linalg import cholesky, inverse_root, invert_lower

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
generators = st.integers(0, 999).map(np.random.default_rng)


def random_site(random, size):
    rank = random.integers(1, size + 1)
    return Site(*(random.normal(size=shape) for shape in [(size, 2), (rank, size), rank]))


def log_site(site, f):
    return -0.5 * np.sum((site.y - np.einsum("...rm,...m->...r", site.R, f(site.Z))) ** 2)


@seeded
@given(generators, st.integers(1, 70))
def test_roots_and_inverses(random, size):
    A = random.normal(size=(3, size, size))
    precision = A @ A.swapaxes(1, 2) + np.eye(size)
    root, L = inverse_root(precision), cholesky(precision)
    np.testing.assert_allclose(invert_lower(L), np.linalg.inv(L), atol=1e-10)
    np.testing.assert_allclose(root @ root.swapaxes(1, 2), np.linalg.inv(precision), atol=1e-10)
    assert not np.triu(root, 1).any()


def test_one_broken_matrix_spares_its_batch():
    factors = cholesky(np.stack([np.eye(2), -np.eye(2), 4 * np.eye(2)]))
    assert np.isnan(factors[1]).all() and factors[2, 0, 0] == 2 and factors[0, 1, 1] == 1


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


def test_each_problem_of_a_batch_climbs_to_its_own_peak():
    random = np.random.default_rng(0)
    peaks, curvatures = random.normal(size=(5, 4)), 10 ** random.uniform(-1, 2, (5, 4))

    def objective(x, which):
        slope = curvatures[which] * (peaks[which] - x)
        return -0.5 * np.sum(slope * (peaks[which] - x), 1), slope, lambda _: None

    start, reach, tolerance = np.zeros((5, 4)), np.ones((5, 4)), np.full(5, 1e-12)
    with np.errstate(all="ignore"):
        x, _, converged = maximise(objective, start, reach, tolerance, 3, 200, lambda: None)
    assert converged.all()
    np.testing.assert_allclose(x, peaks, atol=1e-4)

"""Linear algebra and L-BFGS against their dense forms, and the hold on BLAS's threads."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from gpflow_modular.numerics.lbfgs import _History, maximise
from gpflow_modular.numerics.linalg import cholesky, inverse_root, invert_lower
from gpflow_modular.numerics.threads import computing

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
generators = st.integers(0, 999).map(np.random.default_rng)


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


@seeded
@given(generators, st.integers(0, 7))
def test_the_direction_is_that_of_dense_bfgs_on_the_latest_steps(random, count):
    A, gradient = random.normal(size=(5, 5)), random.normal(size=5)
    history, steps = _History(1, 5, depth=4), random.normal(size=(count, 5))
    changes = steps @ (A @ A.T + np.eye(5))
    for step, change in zip(steps, changes):
        history.record(np.arange(1), step[None], change[None])
    inverse = history.scale[0] * np.eye(5)
    for step, change in zip(steps[-4:], changes[-4:]):
        turn = np.eye(5) - np.outer(step, change) / (step @ change)
        inverse = turn @ inverse @ turn.T + np.outer(step, step) / (step @ change)
    np.testing.assert_allclose(
        history.direction(np.arange(1), gradient[None])[0], inverse @ gradient
    )


def test_blas_gets_its_threads_back_when_the_outermost_computation_ends():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2):
        with computing():
            with computing():
                pass
            assert counts() == {1}
        assert counts() == {2}

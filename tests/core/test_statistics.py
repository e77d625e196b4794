"""The closed form of `q`, whichever latents touch each other."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpflow_modular.core.statistics import Statistics


@pytest.mark.parametrize("seed", range(8))
def test_the_means_solve_the_dense_system(seed):
    random, (B, Q, M) = np.random.default_rng(seed), (2, 6, 3)
    dense, shift, pairs = np.zeros((B, Q, M, Q, M)), random.normal(size=(B, Q, M)), set()
    for _ in range(1 + seed):
        touched = np.sort(random.choice(Q, 3, replace=False))
        A = random.normal(size=(B, Q, M, 5)) * np.isin(range(Q), touched)[:, None, None]
        dense += np.einsum("bqmn,bpkn->bqmpk", A, A)
        pairs |= {(q, p) for q in touched for p in touched if p <= q}
    blocks = {(q, p): dense[:, q, :, p] for q, p in pairs}
    sums = Statistics(dict(enumerate(shift.swapaxes(0, 1))), blocks)
    q, _ = sums.closed_form(SimpleNamespace(Z=[None] * Q, size=M, count=B))
    joint = dense.reshape(B, Q * M, Q * M) + np.eye(Q * M)
    np.testing.assert_allclose(joint @ q.mean.reshape(B, -1, 1), shift.reshape(B, -1, 1), atol=1e-9)

"""How a default `W` comes to share latents between functions."""

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.conditional import Conditional
from ...core.covariance import Stationary
from ...core.prior import Prior
from ...core.spec import Spec
from .plan import Plan, best_posterior


def shared_latents(plan: Plan, gp: Spec) -> Array:
    """A mask on a square `W`: each function's own latent, and a few that explain it best.

    All on all would cost the cube of their number. The few are picked as in a pivoted Cholesky
    factorisation of the correlation between the functions' means, so that functions which move
    together come to share a latent. Entries that `W` has stay.
    """
    prior = Prior.of(gp, plan.jitter)
    mask = prior.W[0] != 0
    if not (alone := mask.sum(1) == 1).any():
        return mask
    q = best_posterior(plan, gp)
    means = Conditional.of(prior, q).marginals(gp.Z)[0]
    left = means - means.mean(0)
    left /= np.linalg.norm(left, axis=0) + np.finfo(float).tiny
    for _ in range(len(mask)):
        squares = np.sum(left**2, 0) + 1e-9
        gains = (left.T @ left) ** 2 / squares * ~mask
        has_room = alone & (mask.sum(1) <= policy.MOST_SHARED)
        gains *= (gains > policy.LEAST_SHARED_GAIN) & has_room[:, None]
        if not gains.any():
            break
        joining = gains[:, best := gains.sum(0).argmax()] > 0
        mask[joining, best], pivot = True, left[:, [best]]
        joining[best] = True
        left[:, joining] -= pivot * (pivot.T @ left[:, joining]) / squares[best]
    return mask


def leaning_on_others(plan: Plan, gp: Spec) -> Spec:
    """From functions that were fitted apart, a start at which each leans on a better known one.

    A function that its own latent explains has little slope towards sharing, so a search from
    there alone can miss that two outputs are one.
    """
    structure, prior = gp.structure, Prior.of(gp, plan.jitter)
    means, variances = Conditional.of(prior, best_posterior(plan, gp)).marginals(gp.Z)
    order = np.argsort(np.quantile(variances, 0.1, 0) / plan.survey.sizes.variance[0])
    W, changes = prior.W[0].copy(), {}
    for rank, j in enumerate(order[1:], 1):
        # Two functions are compared where both are known.
        covariances = [
            np.cov(
                means[:, [j, i]].T,
                aweights=1 / (variances[:, [j, i]] / prior.variances[0, [j, i]]).sum(1),
            )
            for i in order[:rank]
        ]
        explained = np.nan_to_num([C[0, 1] ** 2 / (C[0, 0] * C[1, 1]) for C in covariances])
        if explained[best := explained.argmax()] > policy.LEAST_SHARED_GAIN:
            W[j, order[best]] = covariances[best][0, 1] / covariances[best][1, 1]
            if isinstance(kernel := structure.covariances[j], Stationary):
                changes[kernel.variance] = gp.values[kernel.variance] * (1.001 - explained[best])
    return gp.with_values(changes | {structure.mixing: W})

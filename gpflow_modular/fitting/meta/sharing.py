"""Which latents each of many functions draws on. All on all would cost the cube of their number."""

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.conditional import Conditional
from ...core.prior import Prior
from ...core.spec import Spec
from .plan import Plan, evidence_sums


def shared_latents(plan: Plan, gp: Spec) -> Array:
    """A mask on a square `W`: each function's own latent, and a few that explain it best.

    They are picked as in a pivoted Cholesky factorisation of the correlation between the functions'
    means, so that functions which move together come to share a latent. Entries that `W` has stay.
    """
    prior = Prior.of(gp, plan.jitter)
    mask = prior.W[0] != 0
    if not (alone := mask.sum(1) == 1).any():
        return mask
    q = evidence_sums(plan.evidence, plan, gp).closed_form(prior)[0]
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

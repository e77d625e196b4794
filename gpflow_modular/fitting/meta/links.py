"""Which latents each of many functions draws on. All on all would cost the cube of their number."""

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.conditional import Conditional
from ...core.prior import Prior
from ...core.spec import Spec
from .plan import Plan, evidence_sums


def links_between(plan: Plan, gp: Spec) -> Array:
    """A mask on a square `W`: each function's own latent, and a few that explain it best.

    They are picked as in a pivoted Cholesky factorisation of the correlation between the functions'
    means, so that functions which move together come to share a latent. Links that `W` has stay.
    """
    prior = Prior.of(gp, plan.jitter)
    if np.count_nonzero(links := prior.W[0] != 0) > len(links):
        return links
    q = evidence_sums(plan.evidence, plan, gp).closed_form(prior)[0]
    means = Conditional.of(prior, q).marginals(gp.Z)[0]
    left = means - means.mean(0)
    left /= np.linalg.norm(left, axis=0) + np.finfo(float).tiny
    for _ in range(len(links)):
        squares = np.sum(left**2, 0) + 1e-9
        gains = (left.T @ left) ** 2 / squares * ~links
        gains *= (gains > policy.LEAST_LINK_GAIN) & (links.sum(1) <= policy.MOST_LINKS)[:, None]
        if not gains.any():
            break
        linked = gains[:, best := gains.sum(0).argmax()] > 0
        links[linked, best], pivot = True, left[:, [best]]
        linked[best] = True
        left[:, linked] -= pivot * (pivot.T @ left[:, linked]) / squares[best]
    return links

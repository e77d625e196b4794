"""Where a meta-GP's default inducing points `Z*` go."""

import numpy as np

from ..blueprint import Blueprint
from ..engine.bound import unexplained
from ..engine.covariance import Stationary
from ..engine.prior import Prior
from ..engine.structure import inducing_points, structure_of
from ..inputs import Array
from ..modules.evidence import Evidence
from .meta_plan import Plan
from .placement import cluster, cluster_by_task, pivots, standardise
from .survey import Survey
from .terms import index_columns

# The most inducing points that a default `Z*` grows to, for one latent and for all together.
MOST_INDUCING = 512
MOST_INDUCING_VALUES = 1536
# `Z*` is chosen for somewhat shorter lengthscales, so that it does not hold the search back.
HEADROOM = 0.8
# Nats a row that `Z*` may miss of an added module, beyond a multiple of what it misses of the rest.
_MISSED_A_ROW = 0.01
# Multiplications to spend on moving a default `Z*` of given size, beyond its first steps.
_BUDGET = 5e8


def most_inducing(latents: int) -> int:
    return min(MOST_INDUCING, max(MOST_INDUCING_VALUES // latents, 32))


def steps_to_move(gp: Blueprint, points: int) -> int:
    """Points that were placed well gain most in their first steps, so these have a budget.

    :param points: those of the sites that each step visits.
    """
    cost = points * (len(inducing_points(gp)) * len(structure_of(gp).latents)) ** 2
    return int(np.clip(_BUDGET / cost, 30, 100))


def place(
    plan: Plan, gp: Blueprint, found: Survey, headroom: float = HEADROOM, share: float = 1.0
) -> Blueprint:
    """`gp` with a default `Z*`: as many points as were asked for, or as the evidence needs.

    :param share: of the usual cap on its size.
    """
    structure = structure_of(gp)
    stationary = [c for c in structure.covariances if isinstance(c, Stationary)]
    roomy = {c.lengthscales: gp.values[c.lengthscales] * headroom for c in stationary}
    prior = Prior.of(
        gp.with_values(
            roomy | {structure.inducing[0]: found.points[:: len(found.points) // 16 + 1]}
        ),
        plan.jitter,
    )
    weights = prior.W[0].T ** 2 @ found.weights
    most = most_inducing(len(prior.Z))
    one_grid = all(
        len(own.site.Z) == len(found.points) for each in plan.witnesses(gp) for own in each
    )
    if plan.num_inducing == len(found.points) or (
        not plan.num_inducing and one_grid and len(found.points) <= most
    ):
        Z = found.points
    elif plan.num_inducing:
        Z = _spread_over(
            found, gp, stationary, prior.latent_variances[0] @ weights, plan.num_inducing
        )
    else:
        Z = pivots(
            prior, found.points, weights, int(share * most), 0.02 + 1e-5 * found.sizes.rows[0]
        )
        # A task that looks like the others needs no point now, but may come to differ from them.
        if whole := index_columns(structure.kernel, structure.mean_node, Z.shape[1]):
            first = np.unique(np.concatenate([Z, found.points])[:, whole], True, axis=0)[1] - len(Z)
            Z = np.concatenate([Z, found.points[first[first >= 0]]])
    return gp.with_values({structure.inducing[0]: Z})


def _spread_over(
    found: Survey, gp: Blueprint, stationary: list[Stationary], weights: Array, count: int
) -> Array:
    unit = np.full(len(found.extent), np.inf)
    for covariance in stationary:
        unit[covariance.dims] = np.minimum(
            unit[covariance.dims], gp.values[covariance.lengthscales]
        )
    unit = np.where(np.isfinite(unit), unit, found.extent)
    shares = np.round(np.sqrt(weights / weights.max()), 4) + 1e-4
    structure = structure_of(gp)
    if whole := index_columns(structure.kernel, structure.mean_node, len(unit)):
        return cluster_by_task(found.points, shares, unit, count, 0, whole)
    points = standardise(found.points, found.points[0], unit)
    return found.points[0] + unit * cluster(points[None], shares[None], count, 0, steps=20)[0]


def reaches(plan: Plan, gp: Blueprint, addition: Evidence) -> bool:
    """Whether `Z*` is the user's, or represents further modules about as well as the plan's."""
    if not (plan.inducing and structure_of(gp).learns_inducing):
        return True
    prior = Prior.of(gp, plan.jitter)

    def missed(evidence: Evidence) -> float:
        blocks, _ = evidence.blocks(prior.structure, plan.outputs, prior.size)
        return unexplained(prior, blocks, None)[1].sum() / max(evidence.rows(), 1)

    own = missed(addition) - _MISSED_A_ROW
    return own < 0 or own < 3 * missed(plan.evidence)

"""Where a meta-GP's default inducing points `Z*` go."""

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.bound import unexplained
from ...core.covariance import Stationary
from ...core.prior import Prior
from ...core.spec import Spec
from ...data.inputs import standardise
from ...evidence.evidence import Evidence
from ..placement import cluster, cluster_by_task, pivots
from ..starts.terms import index_columns
from .plan import Plan
from .survey import Survey


def place(
    plan: Plan, gp: Spec, found: Survey, headroom: float = policy.HEADROOM, share: float = 1.0
) -> Spec:
    """`gp` with a default `Z*`: as many points as were asked for, or as the evidence needs.

    :param share: of the usual cap on its size.
    """
    structure = gp.structure
    stationary = [c for c in structure.covariances if isinstance(c, Stationary)]
    roomy = {c.lengthscales: gp.values[c.lengthscales] * headroom for c in stationary}
    prior = Prior.of(
        gp.with_values(
            roomy | {structure.inducing[0]: found.points[:: len(found.points) // 16 + 1]}
        ),
        plan.jitter,
    )
    weights = prior.W[0].T ** 2 @ found.weights
    most = policy.most_meta_inducing(len(prior.Z))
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
            prior,
            found.points,
            weights,
            int(share * most),
            policy.unexplained_nats(found.sizes.rows[0]),
        )
        # A task that looks like the others needs no point now, but may come to differ from them.
        if whole := index_columns(structure.kernel, structure.mean_node, Z.shape[1]):
            first = np.unique(np.concatenate([Z, found.points])[:, whole], True, axis=0)[1] - len(Z)
            Z = np.concatenate([Z, found.points[first[first >= 0]]])
    return gp.with_Z(Z)


def _spread_over(
    found: Survey, gp: Spec, stationary: list[Stationary], weights: Array, count: int
) -> Array:
    unit = np.full(len(found.extent), np.inf)
    for covariance in stationary:
        unit[covariance.dims] = np.minimum(
            unit[covariance.dims], gp.values[covariance.lengthscales]
        )
    unit = np.where(np.isfinite(unit), unit, found.extent)
    shares = np.round(np.sqrt(weights / weights.max()), 4) + 1e-4
    structure = gp.structure
    if whole := index_columns(structure.kernel, structure.mean_node, len(unit)):
        return cluster_by_task(found.points, shares, unit, count, 0, whole)
    points = standardise(found.points, found.points[0], unit)
    return found.points[0] + unit * cluster(points[None], shares[None], count, 0, steps=20)[0]


def reaches(plan: Plan, gp: Spec, addition: Evidence) -> bool:
    """Whether `Z*` is the user's, or represents further modules about as well as the plan's."""
    if not (plan.default_inducing and gp.structure.learns_inducing):
        return True
    prior = Prior.of(gp, plan.jitter)

    def missed(evidence: Evidence) -> float:
        blocks, _ = evidence.blocks(prior.structure, plan.outputs, prior.size)
        return unexplained(prior, blocks, None)[1].sum() / max(evidence.rows(), 1)

    own = missed(addition) - policy.ADDED_MISSED_A_ROW
    return own < 0 or own < policy.ADDED_MISSED_RATIO * missed(plan.evidence)

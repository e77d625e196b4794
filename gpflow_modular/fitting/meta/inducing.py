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
    plan: Plan, gp: Spec, survey: Survey, headroom: float = policy.HEADROOM, share: float = 1.0
) -> Spec:
    """`gp` with a default `Z*`: as many points as were asked for, or as the evidence needs.

    :param share: of the usual cap on its size.
    """
    structure = gp.structure
    stationary = [c for c in structure.covariances if isinstance(c, Stationary)]
    roomy = {c.lengthscales: gp.values[c.lengthscales] * headroom for c in stationary}
    prior = Prior.of(
        gp.with_values(
            roomy | {structure.inducing[0]: survey.points[:: len(survey.points) // 16 + 1]}
        ),
        plan.jitter,
    )
    weights = prior.W[0].T ** 2 @ survey.weights
    most = policy.most_meta_inducing(len(prior.Z))
    one_grid = all(
        len(witness.site.Z) == len(survey.points)
        for witnesses in plan.witnesses(gp)
        for witness in witnesses
    )
    if plan.num_inducing == len(survey.points) or (
        not plan.num_inducing and one_grid and len(survey.points) <= most
    ):
        Z = survey.points
    elif plan.num_inducing:
        Z = _spread_over(
            survey, gp, stationary, prior.latent_variances[0] @ weights, plan.num_inducing
        )
    else:
        Z = pivots(
            prior,
            survey.points,
            weights,
            int(share * most),
            policy.unexplained_nats(survey.sizes.rows[0]),
        )
        # A task that looks like the others needs no point now, but may come to differ from them.
        if whole := index_columns(structure.kernel, structure.mean_node, Z.shape[1]):
            tasks = np.concatenate([Z, survey.points])[:, whole]
            first = np.unique(tasks, True, axis=0)[1] - len(Z)
            Z = np.concatenate([Z, survey.points[first[first >= 0]]])
    return gp.with_Z(Z)


def _spread_over(
    survey: Survey, gp: Spec, stationary: list[Stationary], weights: Array, count: int
) -> Array:
    unit = np.full(len(survey.extent), np.inf)
    for covariance in stationary:
        unit[covariance.dims] = np.minimum(
            unit[covariance.dims], gp.values[covariance.lengthscales]
        )
    unit = np.where(np.isfinite(unit), unit, survey.extent)
    shares = np.round(np.sqrt(weights / weights.max()), 4) + 1e-4
    structure = gp.structure
    if whole := index_columns(structure.kernel, structure.mean_node, len(unit)):
        return cluster_by_task(survey.points, shares, unit, count, 0, whole)
    points = standardise(survey.points, survey.points[0], unit)
    return survey.points[0] + unit * cluster(points[None], shares[None], count, 0, steps=20)[0]


def reaches(plan: Plan, gp: Spec, addition: Evidence) -> bool:
    """Whether `Z*` is the user's, or represents further modules about as well as the plan's."""
    if not (plan.default_inducing and gp.structure.learns_inducing):
        return True
    prior = Prior.of(gp, plan.jitter)

    def missed(evidence: Evidence) -> float:
        blocks, _ = evidence.blocks(prior.structure, plan.outputs, prior.size)
        return unexplained(prior, blocks, None)[1].sum() / max(evidence.rows(), 1)

    excess = missed(addition) - policy.ADDED_MISSED_A_ROW
    return excess < 0 or excess < policy.ADDED_MISSED_RATIO * missed(plan.evidence)

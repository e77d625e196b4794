"""Where a meta-GP's search starts, and the weak priors on what the package created."""

from dataclasses import replace

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.coordinates import Hint, Hints
from ...core.covariance import Sloped, Stationary, stationary_part
from ...core.spec import Spec
from ...core.traced import Values
from ..starts.sizing import LIKE_LENGTHSCALES, Created, hints_for, sized
from .plan import Plan
from .sharing import shared_latents
from .survey import Survey


def meta_starts(plan: Plan, gp: Spec, survey: Survey) -> list[Values]:
    """The modules' own lengthscales, and longer ones, which small modules cannot see."""
    longer, sizing = _longer(survey), Created(plan.default_kernel, plan.default_mean, True)
    powers = (0, 0.25, 0.5, 0.75) if longer.max() > 2 else (0,)
    scales = [longer**power for power in powers] if plan.default_kernel else []
    return [sized(gp.structure, gp.batched, survey.sizes.shortened(s), sizing) for s in scales]


def broadened(plan: Plan, gp: Spec, survey: Survey) -> Spec:
    """With a default kernel halfway from the modules' lengthscales to the inputs' extent.

    From the modules' own, the shared function would settle on detail that the deviations can hold.
    """
    sizes = survey.sizes.shortened(_longer(survey) ** 0.5)
    values = sized(gp.structure, gp.batched, sizes, Created(plan.default_kernel))
    return gp.at(values)


def apart(plan: Plan, gp: Spec) -> list[int]:
    """The slot of a default `W` that shares nothing yet. Held so, a rough search costs far less."""
    if (slot := gp.structure.mixing) is None or not plan.default_kernel:
        return []
    return [slot] * np.array_equal(gp.values[slot] != 0, np.eye(len(gp.values[slot])))


def meta_hints(plan: Plan, gp: Spec, survey: Survey, broad: bool = False) -> Hints:
    """:param broad: expect longer lengthscales than the modules', as deviations take the detail."""
    structure, sizes = gp.structure, survey.sizes.shortened(_longer(survey) ** (broad / 2))
    hints = hints_for(structure, gp.batched, sizes, Created(plan.default_kernel, plan.default_mean))
    for q, (node, covariance) in enumerate(zip(structure.latents, structure.covariances)):
        if plan.default_kernel and not plan.new_count and isinstance(covariance, Stationary):
            floor = (
                survey.finest[q % structure.functions, covariance.dims]
                * LIKE_LENGTHSCALES[stationary_part(node.cls)]
            )
            floor = floor if gp.values[covariance.lengthscales].size == len(floor) else floor.min()
            hints[covariance.lengthscales] = replace(hints[covariance.lengthscales], floor=floor)
    if structure.mixing is not None and plan.default_kernel:  # a default W leans towards no sharing
        J, Q = gp.values[structure.mixing].shape
        sd = np.sqrt(sizes.variance[0])
        unit = sd[:, None] / sd[np.arange(Q) % J]
        # A function's weight on its own latent would scale the prior of its slopes, which is held.
        free = ~(np.eye(J, Q, dtype=bool) & [isinstance(c, Sloped) for c in structure.covariances])
        free &= shared_latents(plan, gp) if Q == J > policy.MOST_SHARED + 1 else True
        hints[structure.mixing] = Hint(0.3 * unit * free, 0 * unit, unit)
    return hints


def spread_prior(plan: Plan, gp: Spec, survey: Survey) -> tuple[Array, Hint]:
    """Each function's `Spread` to start from, and how to search them.

    One site alone has nothing to differ from, so its function's spread is held at nothing.
    """
    medians = (
        policy.STUDY_SPREAD_MEDIANS if plan.evidence.columns.is_study else policy.SPREAD_MEDIANS
    )
    several = np.array([[len(witnesses) > 1] for witnesses in plan.witnesses(gp)])
    centre = np.ones((len(several), len(policy.SPREAD_MEDIANS) + len(survey.extent)))
    centre[:, : len(policy.SPREAD_MEDIANS)] = medians * np.where(several, 1, 1e-9)
    centre[:, 0] *= survey.sizes.variance[0]
    width = np.where(
        np.arange(centre.shape[1]) < len(policy.SPREAD_MEDIANS), policy.SPREAD_WIDTH, 1.0
    )
    labels = [*range(-len(policy.SPREAD_MEDIANS), 0), *survey.sizes.groups]
    ties = [label + j * centre.shape[1] for j in range(len(centre)) for label in labels]
    return centre, Hint(several * np.sqrt(width), centre, width, ties=tuple(ties))


def _longer(survey: Survey) -> Array:
    return np.maximum(survey.extent / survey.sizes.lengthscales, 1)

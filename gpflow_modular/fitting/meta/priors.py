"""Where a meta-GP's search starts, and the weak priors on what the package created."""

from dataclasses import replace

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.coordinates import Hint, Hints
from ...core.covariance import Stationary
from ...core.mixed import SharedKernel
from ...core.spec import Spec
from ...core.traced import Values
from ..starts.sizing import LIKE_LENGTHSCALES, Created, hints_for, sized
from .defaults import first_mixing
from .plan import Plan
from .sharing import shared_latents
from .survey import Survey


def with_held_values(plan: Plan, gp: Spec) -> Spec:
    """With what the mixed model's kernels take from the evidence, and no search changes."""
    survey, structure, held = plan.survey, gp.structure, {}
    for q, node in enumerate(structure.latents):
        if node.cls is SharedKernel and plan.default_kernel:
            j = q % structure.functions
            broad = policy.BROAD_SD**2 * survey.row_variance[j]
            held[node["scaling"].index] = survey.scaling[j]
            held[node["intercept_variance"].index] = np.array(broad)
            held[node["slope_variances"].index] = broad / survey.extent**2
    for node, (centre, *sizes), varies in zip(gp.tree[4:], survey.scaling, survey.varies):
        held[node["scaling"].index] = np.array([centre, *(size * varies for size in sizes)])
    return gp.with_values(held)


def restarted(plan: Plan, gp: Spec, breadth: float = 0.0) -> Spec:
    """With a default kernel and mean sized from the evidence, whatever values they had.

    :param breadth: how far the lengthscales are from the modules' own to the inputs' extent.
    """
    structure, created = gp.structure, Created(plan.default_kernel, plan.default_mean)
    sizes = plan.survey.sizes.shortened(_longer(plan.survey) ** breadth)
    gp = gp.at(sized(structure, gp.batched, sizes, created))
    if structure.learns_mixing and plan.default_kernel:
        gp = gp.with_values({structure.mixing: first_mixing(sizes, len(structure.latents))})
    return gp


def meta_starts(plan: Plan, gp: Spec) -> list[Values]:
    """The modules' own lengthscales, and longer ones, which small modules cannot see."""
    longer, sizing = _longer(plan.survey), Created(plan.default_kernel, plan.default_mean, True)
    powers = (0, 0.25, 0.5, 0.75) if longer.max() > 2 else (0,)
    scales = [longer**power for power in powers] if plan.default_kernel else []
    return [sized(gp.structure, gp.batched, plan.survey.sizes.shortened(s), sizing) for s in scales]


def apart(plan: Plan, gp: Spec) -> list[int]:
    """The slot of a default `W` that shares nothing yet. Held so, a rough search costs far less."""
    if (slot := gp.structure.mixing) is None or not plan.default_kernel:
        return []
    return [slot] * np.array_equal(gp.values[slot] != 0, np.eye(len(gp.values[slot])))


def meta_hints(plan: Plan, gp: Spec, broad: bool = False) -> Hints:
    """
    :param broad: for the mixed model, which expects longer lengthscales than the modules'. The
        paper's model has a floor on them instead, as sites flatter a rough kernel.
    """
    survey = plan.survey
    structure, sizes = gp.structure, survey.sizes.shortened(_longer(survey) ** (broad / 2))
    hints = hints_for(structure, gp.batched, sizes, Created(plan.default_kernel, plan.default_mean))
    for q, covariance in enumerate(structure.covariances):
        floored = plan.default_kernel and not (plan.new_count or broad)
        if floored and isinstance(covariance, Stationary):
            finest = survey.finest[q % structure.functions, covariance.dims]
            floor = finest * LIKE_LENGTHSCALES[covariance.family]
            floor = floor if gp.values[covariance.lengthscales].size == len(floor) else floor.min()
            hints[covariance.lengthscales] = replace(hints[covariance.lengthscales], floor=floor)
    if structure.mixing is not None and plan.default_kernel:  # a default W leans towards no sharing
        J, Q = gp.values[structure.mixing].shape
        sd = np.sqrt(sizes.variance[0])
        unit = sd[:, None] / sd[np.arange(Q) % J]
        # A function's weight on its own latent would scale the prior of its slopes, which is held.
        free = ~(
            np.eye(J, Q, dtype=bool) & [node.cls is SharedKernel for node in structure.latents]
        )
        free &= shared_latents(plan, gp) if Q == J > policy.MOST_SHARED + 1 else True
        hints[structure.mixing] = Hint(0.3 * unit * free, 0 * unit, unit)
    return hints


def _longer(survey: Survey) -> Array:
    return np.maximum(survey.extent / survey.sizes.lengthscales, 1)

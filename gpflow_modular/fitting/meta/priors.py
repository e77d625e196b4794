"""Where a meta-GP's search starts, and the weak priors on what the package created."""

from dataclasses import replace

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.coordinates import Hint, Hints
from ...core.covariance import Stationary
from ...core.spec import Spec
from ...core.traced import Values
from ..starts.sizing import LIKE_LENGTHSCALES, Created, hints_for, sized
from .plan import Plan
from .survey import Survey


def meta_starts(plan: Plan, gp: Spec, found: Survey) -> list[Values]:
    """The modules' own lengthscales, and longer ones, which small modules cannot see."""
    longer, sizing = _longer(found), Created(plan.default_kernel, plan.default_mean, True)
    powers = (0, 0.25, 0.5, 0.75) if longer.max() > 2 else (0,)
    scales = [longer**power for power in powers] if plan.default_kernel else []
    return [sized(gp.structure, gp.batched, found.sizes.shortened(s), sizing) for s in scales]


def broadened(plan: Plan, gp: Spec, found: Survey) -> Spec:
    """With a default kernel halfway from the modules' lengthscales to the inputs' extent.

    From the modules' own, the shared function would settle on detail that the deviations can hold.
    """
    sizes = found.sizes.shortened(_longer(found) ** 0.5)
    values = sized(gp.structure, gp.batched, sizes, Created(plan.default_kernel))
    return gp.at(values)


def meta_hints(plan: Plan, gp: Spec, found: Survey, broad: bool = False) -> Hints:
    """:param broad: expect longer lengthscales than the modules', as deviations take the detail."""
    structure, sizes = gp.structure, found.sizes.shortened(_longer(found) ** (broad / 2))
    hints = hints_for(structure, gp.batched, sizes, Created(plan.default_kernel, plan.default_mean))
    for q, (node, own) in enumerate(zip(structure.latents, structure.covariances)):
        if plan.default_kernel and not plan.new_count and isinstance(own, Stationary):
            floor = found.finest[q % structure.functions, own.dims] * LIKE_LENGTHSCALES[node.cls]
            floor = floor if gp.values[own.lengthscales].size == len(floor) else floor.min()
            hints[own.lengthscales] = replace(hints[own.lengthscales], floor=floor)
    if structure.mixing is not None and plan.default_kernel:  # a default W leans towards no sharing
        J, Q = gp.values[structure.mixing].shape
        sd = np.sqrt(sizes.variance[0])
        unit = sd[:, None] / sd[np.arange(Q) % J]
        hints[structure.mixing] = Hint(0.3 * unit, 0 * unit, unit)
    return hints


def spread_prior(plan: Plan, gp: Spec, found: Survey) -> tuple[Array, Hint]:
    """Each function's `Spread` to start from, and how to search them.

    One site alone has nothing to differ from, so its function's spread is held at nothing.
    """
    several = np.array([[len(own) > 1] for own in plan.witnesses(gp)])
    centre = np.ones((len(several), len(policy.SPREAD_MEDIANS) + len(found.extent)))
    centre[:, : len(policy.SPREAD_MEDIANS)] = policy.SPREAD_MEDIANS * np.where(several, 1, 1e-9)
    centre[:, 0] *= found.sizes.variance[0]
    width = np.where(
        np.arange(centre.shape[1]) < len(policy.SPREAD_MEDIANS), policy.SPREAD_WIDTH, 1.0
    )
    return centre, Hint(several * np.sqrt(width), centre, width)


def _longer(found: Survey) -> Array:
    return np.maximum(found.extent / found.sizes.lengthscales, 1)

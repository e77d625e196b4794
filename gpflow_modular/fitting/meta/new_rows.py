"""Rows that are given to a meta-GP's `fit`, as modules: one more site, which may deviate too."""

from dataclasses import replace

import numpy as np

from ...aliases import Array
from ...blueprints.tree import slots_of
from ...core.spec import Spec
from ...data.dataset import Dataset
from ...evidence.module import FrozenModule, identify
from ..parts.recipe import Recipe
from ..parts.rivals import fit_part
from ..starts.terms import index_columns
from .plan import Plan


def modules_of(rows: Dataset, plan: Plan, gp: Spec, exact: bool = False) -> list[FrozenModule]:
    """One for each output that has rows. It learns its own noise if the modules learned theirs.

    :param exact: whether each row keeps a point.
    """
    modules, structure = [], gp.structure
    # Only a kernel that knows a column to be a task's number keeps that whole.
    tasks = index_columns(structure.latents[0], None, rows.columns.width)
    kernel = gp.sketch(structure.latents[0]) if tasks else None
    for name, output, y in zip(plan.outputs, structure.outputs, rows.Y.T):
        if not (seen := ~np.isnan(y)).any():
            continue
        own_noise = name in plan.default_noise and output.noise is not None
        own_noise = own_noise and any(w.learned_noise for w in plan.evidence.witnesses(name))
        recipe = Recipe.of(
            likelihood=None if own_noise else gp.sketch(output.node),
            kernel=kernel,
            output=name,
            allow_disclosure=exact,
        )
        given = (
            None if rows.given is None or output.given is None else rows.given[:, [output.given]]
        )
        module = fit_part(
            replace(rows, Y=y[:, None], outputs=(name,), given=given).take(seen), recipe
        )
        identity = identify(module.sites, "new rows")[1]
        modules.append(replace(module, name=identity[:12], identity=identity))
    return modules


def with_learned_likelihoods(plan: Plan, gp: Spec) -> Spec:
    """`gp` with what the new rows' modules learned of any likelihood that the user gave."""
    outputs = dict(zip(plan.outputs, gp.structure.outputs))
    changes: dict[int, Array] = {}
    for module in plan.new_modules:
        if (name := module.outputs[0]) not in plan.default_noise:
            source = module.source
            for slot, learned in zip(
                slots_of(outputs[name].node), slots_of(source.structure.likelihood)
            ):
                changes |= {slot.index: source.gp.values[learned.index]} if slot.trainable else {}
    return gp.with_values(changes)

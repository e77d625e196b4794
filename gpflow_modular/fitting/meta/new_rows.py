"""Rows that are given to a meta-GP's `fit`, as modules: one more site, which may deviate too."""

from dataclasses import replace
from itertools import chain, count

import numpy as np

from ...aliases import Array
from ...blueprints.tree import slots_of
from ...core.spec import Spec
from ...data.align import aligned
from ...data.columns import Columns
from ...data.dataset import Dataset
from ...evidence.module import FrozenModule, checked_name, identify
from ...prediction.snapshot import Snapshot
from ..parts.recipe import Recipe
from ..parts.rivals import fit_part
from ..starts.terms import index_columns
from .plan import Plan

NEW_ROWS = "new rows"


def site_name(name: str, plan: Plan) -> str:
    """The name of the rows' site. The default one is numbered, if earlier rows have taken it."""
    if checked_name(name) not in (NEW_ROWS, None):
        return name
    names = chain([NEW_ROWS], (f"{NEW_ROWS} {number}" for number in count(2)))
    return next(name for name in names if not plan.modules_of_site(name))


def modules_of(
    rows: Dataset,
    plan: Plan,
    gp: Spec,
    site: str = NEW_ROWS,
    exact: bool = False,
    shared: Snapshot | None = None,
) -> list[FrozenModule]:
    """One for each output that has rows. It learns its own noise if the modules learned theirs.

    :param exact: whether each row keeps a point.
    :param shared: a mixed model of the plan's modules. Only what the rows add to its shared
        function is then summed up at their few points, so its detail is not taken for their noise.
    """
    modules, structure = [], gp.structure
    # Only a kernel that knows a column to be a task's number keeps that whole.
    tasks = index_columns(structure.latents[0], None, rows.columns.width)
    kernel = gp.sketch(structure.latents[0]) if tasks else None
    for name, output, y in zip(plan.outputs, structure.outputs, rows.Y.T):
        if not (seen := ~np.isnan(y)).any():
            continue
        own_noise = name in plan.default_noise and output.noise is not None
        learned = any(w.learned_noise for w in plan.evidence.witnesses(name))
        own_noise = own_noise and (learned or output.noise.slot is None)
        recipe = Recipe.of(
            likelihood=None if own_noise else gp.sketch(output.node),
            kernel=kernel,
            output=name,
            allow_disclosure=exact,
        )
        given = (
            None if rows.given is None or output.given is None else rows.given[:, [output.given]]
        )
        own = replace(rows, Y=y[:, None], outputs=(name,), given=given).take(seen)

        def baseline(X: Array, columns: Columns, functions: slice = output.functions) -> Array:
            assert shared
            return shared.shared_mean(aligned(X, columns, shared.columns))[:, functions]

        module = fit_part(own, replace(recipe, baseline=baseline if shared else None))
        if shared:  # it now holds a little of what the modules do
            module = replace(module, risks=(*module.risks, *plan.evidence.risks()))
        modules.append(module)
    names = [f"{site}: {module.outputs[0]}" if modules[1:] else site for module in modules]
    return [named(module, name) for module, name in zip(modules, names)]


def named(module: FrozenModule, name: str) -> FrozenModule:
    return replace(module, name=name, identity=identify(module.sites, NEW_ROWS)[1])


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

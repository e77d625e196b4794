"""Give each part of a batch its own model: the default one, unless a rival does clearly better."""

from dataclasses import replace

import numpy as np
from gpflow import kernels

from ... import policy
from ...aliases import Array
from ...data.dataset import Dataset
from ...evidence.module import FrozenModule
from ...numerics.threads import computing
from ...privacy.standouts import linear_leverage
from ..starts.sizing import LIKE_LENGTHSCALES
from .batch import Batch, Part, screened
from .freeze import Outcome, freeze_batch
from .recipe import Recipe


def fit_own(recipe: Recipe, parts: list[Part]) -> list[Outcome]:
    batch = Batch(recipe, parts)
    batch.train()
    if recipe.may_disclose and recipe.num_inducing is None:
        return _fit_openly(batch)
    if (
        batch.sampled
        and recipe.created.kernel
        and not recipe.kernel_class
        and (needy := batch.needy()).size
    ):
        # Points that are too few for a rough kernel may do for a smooth one. On a sample, that is
        # cheap to find out.
        smooth = _continued(batch, needy, replace(recipe, kernel_class=kernels.SquaredExponential))
        if (wins := smooth.objective > batch.objective[needy] + policy.SMOOTHER_GAIN).any():
            won = [parts[b] for b in needy[wins]]
            groups = (smooth.recipe, won), (recipe, [part for part in parts if part not in won])
            by_key = {o.key: o for how, group in groups if group for o in fit_own(how, group)}
            return [by_key[part.key] for part in parts]
    if recipe.Z is None:
        batch.move_inducing()
    batch.polish()
    outcomes = freeze_batch(batch)
    if recipe.hides and recipe.created.mean and recipe.created.likelihood and not recipe.sloped:
        # Fewer points than inputs cannot span a plane, which a linear mean does without them.
        losing = [
            b
            for b in batch.losing()
            if linear_leverage(parts[b].data.X).max() <= policy.MOST_LEVERAGE
        ]
        rivals = fit_own(replace(recipe, sloped=True), [parts[b] for b in losing]) if losing else []
        for b, rival in zip(losing, rivals):
            outcomes[b] = max(outcomes[b], rival, key=_bound)
    return outcomes


def _bound(outcome: Outcome) -> float:
    """For a row, as rivals may have withheld different ones."""
    module = outcome.result
    return module.elbo / (module.num_data or 1) if isinstance(module, FrozenModule) else -np.inf


def _fit_openly(batch: Batch) -> list[Outcome]:
    """With no guard to pass, an exact fit may be smoother, and any other may get more points."""
    recipe, outcomes, exact = batch.recipe, freeze_batch(batch), np.flatnonzero(batch.on_rows)
    if exact.size and recipe.created.kernel:
        smooth = _continued(batch, exact, replace(recipe, kernel_class=kernels.SquaredExponential))
        for b, rival, objective in zip(exact, freeze_batch(smooth), smooth.objective):
            outcomes[b] = (
                rival if objective > batch.objective[b] + policy.SMOOTHER_GAIN else outcomes[b]
            )
    for b in np.setdiff1d(batch.needy(), exact):
        count = min(
            policy.OPEN_GROWTH * batch.inducing,
            policy.MOST_OPEN_INDUCING,
            len(batch.parts[b].repeats.distinct),
        )
        (grown,) = freeze_batch(
            _continued(batch, np.array([b]), replace(recipe, num_inducing=count))
        )
        outcomes[b] = max(outcomes[b], grown, key=_bound)
    return outcomes


def _continued(batch: Batch, which: Array, recipe: Recipe) -> Batch:
    """Some parts, trained on from where they are under another recipe."""
    rival, values = Batch(recipe, [batch.parts[b] for b in which]), [v[which] for v in batch.values]
    values[rival.structure.inducing[0]] = rival.values[rival.structure.inducing[0]]
    for old, new in zip(batch.structure.latents, rival.structure.latents):
        if old.cls is not new.cls:
            values[new["lengthscales"].index] *= (
                LIKE_LENGTHSCALES[new.cls] / LIKE_LENGTHSCALES[old.cls]
            )
    rival.train(values)
    return rival


@computing()
def fit_part(rows: Dataset, recipe: Recipe) -> FrozenModule:
    """`fit_module` for rows that are read already, and without its warnings."""
    (outcome,) = fit_own(recipe, screened(recipe, [Part(0, None, rows, (False,))]))
    if isinstance(outcome.result, Exception):
        raise outcome.result
    return outcome.result

"""Learn one set of hyperparameters for all parts. Only bounds and gradients leave a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..blueprint import Blueprint
from ..engine.coordinates import HELD
from ..engine.search import Accept, search
from ..engine.structure import structure_of
from ..engine.threads import computing, each
from ..engine.traced import Gradients, Values, accumulate
from ..errors import DataError
from ..inputs import Array
from .batch import MOST_STEPS, Batch, Outcome, scales_to_try, starts_for, tolerance_for
from .recipe import Recipe
from .sizing import Moments, Sizes, hints_for

# A worker's batches, and the outcomes of the parts that it could not read.
Share = tuple[list[Batch], list[Outcome]]
# Calls a function on every share, wherever that is held.
Ask = Callable[..., list[Any]]


def fit_shared(ask: Ask, recipe: Recipe, on_step: Callable[[], Any]) -> list[Outcome]:
    surveys = [survey for own in ask(_survey) for survey in own]
    if not surveys:
        return [outcome for own in ask(_finish, [], True) for outcome in own]
    if len({(gp.tree, moments.mean.shape[1]) for gp, moments in surveys}) > 1:
        raise DataError(
            'With hyperparameters="shared", all parts need the same columns and outputs.'
        )
    gp = surveys[0][0]
    structure, values = structure_of(gp), [value[None] for value in gp.values]
    moments = Moments(
        *(np.concatenate(own) for own in zip(*(vars(m).values() for _, m in surveys)))
    )
    sizes = Sizes.of_rows(structure.likelihoods, moments.pooled())
    within = np.median(Sizes.of_rows(structure.likelihoods, moments).lengthscales, 0)
    inducing, inputs = gp.values[structure.inducing[0]].shape
    narrower = np.minimum(within / sizes.lengthscales, 1)
    scales = [1.0, narrower**0.5, *(narrower * s for s in scales_to_try(inducing, inputs))]

    def evaluate(values: Values, which: Array, gradient: bool) -> tuple[Array, Gradients, Accept]:
        return *_total(ask(_bound, values, gradient)), lambda good: None

    starts = starts_for(structure, values, sizes, scales, recipe.created)
    hints = hints_for(structure, values, sizes, recipe.created) | {structure.inducing[0]: HELD}
    tolerance = tolerance_for(0.1 * sizes.rows)
    found = search(evaluate, structure.tree, starts, hints, tolerance, MOST_STEPS, on_step)
    return [outcome for own in ask(_finish, found.values, found.converged[0]) for outcome in own]


def _survey(share: Share) -> list[tuple[Blueprint, Moments]]:
    return [(batch.template, batch.moments) for batch in share[0]]


def _for_each_part(batch: Batch, values: Values) -> list[Array]:
    return [
        own if slot in batch.structure.inducing else np.repeat(value, len(own), 0)
        for slot, (own, value) in enumerate(zip(batch.values, values))
    ]


def _total(parts: Sequence[tuple[Array, Gradients]]) -> tuple[Array, Gradients]:
    gradients: Gradients = {}
    for _, own in parts:
        accumulate(gradients, own)
    return sum((bound for bound, _ in parts), np.zeros(1)), gradients


@computing()
def _bound(share: Share, values: Values, gradient: bool) -> tuple[Array, Gradients]:
    def of(batch: Batch) -> tuple[Array, Gradients]:
        everyone = np.arange(len(batch.parts))
        bounds, gradients, accept = batch.problems(
            _for_each_part(batch, values), everyone, gradient
        )
        accept(np.isfinite(bounds))
        own = {k: g.sum(0)[None] for k, g in gradients.items() if k not in batch.structure.inducing}
        return bounds.sum()[None], own

    return _total(list(each(of, share[0])))


@computing()
def _finish(share: Share, values: Values, converged: bool) -> list[Outcome]:
    def of(batch: Batch) -> list[Outcome]:
        batch.values, batch.converged[:] = _for_each_part(batch, values), converged
        return batch.freeze()

    return [outcome for own in each(of, share[0]) for outcome in own] + share[1]

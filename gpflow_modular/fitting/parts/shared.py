"""Learn one set of hyperparameters for all parts. Only bounds and gradients leave a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.coordinates import HELD
from ...core.problems import Accept
from ...core.spec import Spec
from ...core.traced import Gradients, Values, accumulate
from ...data.columns import Columns
from ...errors import DataError
from ...numerics.threads import computing, each
from ..starts.sizing import Moments, Sizes
from ..starts.starts import Starts, periods_in
from ..starts.trend import Sums, Trend
from ..trainer import Trainer
from .batch import Batch
from .freeze import Outcome, freeze_batch
from .recipe import Recipe

# A worker's batches, and the outcomes of the parts that it could not read.
Share = tuple[list[Batch], list[Outcome]]
# Calls a function on every share, wherever that is held.
Ask = Callable[..., list[Any]]
Summary = TypeVar("Summary", Moments, Sums)


@dataclass(frozen=True)
class _Survey:
    """What the search needs to know of one batch."""

    gp: Spec
    columns: Columns
    booleans: tuple[bool, ...]
    moments: Moments
    sums: Sums
    # Its first part's inducing points and strongest periods.
    Z: Array
    periods: Array | None


def fit_shared(ask: Ask, recipe: Recipe, on_step: Callable[[], object]) -> list[Outcome]:
    surveys = [survey for answer in ask(_survey) for survey in answer]
    if not surveys:
        return [outcome for answer in ask(_finish, [], None, True) for outcome in answer]
    if len({(survey.Z.shape[1], survey.booleans) for survey in surveys}) > 1:
        raise DataError(
            'With hyperparameters="shared", all parts need the same columns and outputs.'
        )
    # A default kernel's family goes by the number of points, and here the part with most decides.
    largest = max(surveys, key=lambda survey: len(survey.Z))
    structure, values = largest.gp.structure, largest.gp.batched
    kernel_class = structure.latents[0].cls if recipe.created.kernel else None
    values[structure.inducing[0]] = np.concatenate([survey.Z for survey in surveys])[None]
    moments, sums = _joined([s.moments for s in surveys]), _joined([s.sums for s in surveys])
    sizes = Sizes.of_rows(structure.likelihoods, moments.pooled(), largest.columns)
    within = np.median(
        Sizes.of_rows(structure.likelihoods, moments, largest.columns).lengthscales, 0
    )
    narrower = np.minimum(within / sizes.lengthscales, 1)
    scales = [1.0, narrower**0.5, *(narrower * s for s in policy.scales_to_try(*largest.Z.shape))]

    def evaluate(values: Values, which: Array, gradient: bool) -> tuple[Array, Gradients, Accept]:
        return *_total(ask(_bound, values, kernel_class, gradient)), lambda good: None

    trend = Trend.of(sums.pooled())
    starts = Starts(structure, values, sizes, trend, recipe.created, largest.periods)
    usual = starts.usual(scales)
    hints = starts.hints(usual[-1], recipe.hides) | {structure.inducing[0]: HELD}
    tolerance = policy.part_tolerance(policy.SHARED_ROWS * sizes.rows)
    trainer = Trainer(policy.PART_STEPS, on_step)
    restraints = None if recipe.hides else starts.restraints()
    best = trainer.climb(
        "shared hyperparameters",
        evaluate,
        structure.tree,
        usual,
        hints,
        tolerance,
        restraints=restraints,
    )
    finished = ask(_finish, best.values, kernel_class, best.converged[0])
    return [outcome for answer in finished for outcome in answer]


def _joined(parts: Sequence[Summary]) -> Summary:
    return type(parts[0])(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))


@computing()
def _survey(share: Share) -> list[_Survey]:
    return [
        _Survey(
            batch.template,
            batch.parts[0].data.columns,
            batch.parts[0].booleans,
            batch.moments,
            batch.sums,
            batch.values[batch.structure.inducing[0]][0],
            periods_in(batch.structure, batch.X[:1], batch.Y[:1]),
        )
        for batch in share[0]
    ]


def _with_kernel(share: Share, kernel_class: type | None) -> list[Batch]:
    for place, batch in enumerate(share[0]):
        if kernel_class not in (None, batch.structure.latents[0].cls):
            Z = batch.values[batch.structure.inducing[0]]
            share[0][place] = Batch(
                replace(batch.recipe, kernel_class=kernel_class), batch.parts, Z
            )
    return share[0]


def _for_each_part(batch: Batch, values: Values) -> list[Array]:
    return [
        present if slot in batch.structure.inducing else np.repeat(value, len(present), 0)
        for slot, (present, value) in enumerate(zip(batch.values, values))
    ]


def _total(parts: Sequence[tuple[Array, Gradients]]) -> tuple[Array, Gradients]:
    gradients: Gradients = {}
    for _, addition in parts:
        accumulate(gradients, addition)
    return sum((bound for bound, _ in parts), np.zeros(1)), gradients


@computing()
def _bound(
    share: Share, values: Values, kernel_class: type | None, gradient: bool
) -> tuple[Array, Gradients]:
    def of(batch: Batch) -> tuple[Array, Gradients]:
        everyone = np.arange(len(batch.parts))
        bounds, gradients, accept = batch.searched(
            _for_each_part(batch, values), everyone, gradient
        )
        accept(np.isfinite(bounds))
        summed = {
            k: g.sum(0)[None] for k, g in gradients.items() if k not in batch.structure.inducing
        }
        return bounds.sum()[None], summed

    return _total(list(each(of, _with_kernel(share, kernel_class))))


@computing()
def _finish(
    share: Share, values: Values, kernel_class: type | None, converged: bool
) -> list[Outcome]:
    def of(batch: Batch) -> list[Outcome]:
        batch.values, batch.converged[:] = _for_each_part(batch, values), converged
        return freeze_batch(batch)

    by_batch = each(of, _with_kernel(share, kernel_class))
    return [outcome for released in by_batch for outcome in released] + share[1]

"""Freeze a trained batch into modules that pass the disclosure guard."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ... import policy
from ...aliases import Array
from ...blueprints.tree import slots_of
from ...core.bound import solve, unexplained
from ...core.condense import exact_factors
from ...core.interpolation import leverages
from ...core.prior import Prior
from ...data.dataset import Dataset
from ...errors import NumericalError
from ...evidence.module import FrozenModule
from ...freezing.assemble import Assembly, row_blocks
from ...numerics.threads import each
from ...privacy.guard import Known, may_isolate, might_expose
from ...privacy.protect import may_be_exposed, move_off_rows, protect
from ...privacy.standouts import Reader
from ..starts.sizing import noise_slots
from .batch import Batch, Part, batches, screened, stacks


@dataclass(frozen=True, eq=False)
class Outcome:
    key: object
    result: FrozenModule | Exception
    converged: bool = True
    blunted: int = 0


def freeze_batch(batch: Batch, retries: int = 2) -> list[Outcome]:
    """:param retries: how often a part may be trained again after losing rows."""
    spans = batch.problems.spans(batch.values, len(batch.parts))
    if batch.sampled:  # each then needs all its own rows
        spans = [slice(b, b + 1) for b in range(len(batch.parts))]
    retries = 0 if batch.recipe.shared else retries
    results = list(chain(*each(lambda span: _span(batch, span, retries > 0), spans)))

    def afresh(parts: list[Part]) -> list[Outcome]:
        """So that the withheld rows leave no trace in the hyperparameters."""
        again = Batch(batch.recipe, parts)
        again.train()
        again.move_inducing()
        again.polish()
        return freeze_batch(again, retries - 1)

    # A row that went may have left a level, or a far value, with too few.
    left = screened(batch.recipe, [result for result in results if isinstance(result, Part)])
    groups = batches(batch.recipe, left)
    redone = {outcome.key: outcome for outcome in chain(*each(afresh, groups))}
    return [redone[result.key] if isinstance(result, Part) else result for result in results]


def _span(batch: Batch, span: slice, may_retry: bool) -> list[Outcome | Part]:
    """A part that has lost rows comes back as what is left of it, if it may be trained again."""
    recipe, which = batch.recipe, np.arange(len(batch.parts))[span]
    values = [value[span].copy() for value in batch.values]
    Z, parts = values[batch.structure.inducing[0]], batch.parts[span]
    alike = list(stacks(parts))
    suspect = np.ones(1, bool) if batch.sampled else _may_lead_to_rows(Z, parts, alike)
    for place in np.flatnonzero(suspect & batch.hiding[span]):
        X, repeats = parts[place].data.X, parts[place].repeats
        Z[place], cleared = move_off_rows(Z[place], X, recipe.seed, batch.whole, repeats)
        suspect[place] = not cleared
    if batch.sampled:
        assembly = _assemble(batch, Prior(batch.structure, values, recipe.jitter), parts[0].data)
    else:
        prior, solution = batch.problems.solve(values, which, tolerance=1e-4)
        assembly = Assembly.solved(prior, solution, batch.problems.blocks_of(which), batch.linear)
    assembly = _calibrated(batch, assembly, which)

    exposed, isolating = np.zeros(len(parts), bool), suspect
    if recipe.guarded:
        for places, X in alike:
            repeats_of = [parts[place].repeats for place in places]
            exposed[places] = may_be_exposed(X, repeats_of, assembly.leverage[places, : X.shape[1]])
    else:
        isolating = suspect | may_isolate(assembly.leverage, batch.structure)
    return [
        _protected(batch, assembly, place, b, may_retry)
        if exposed[place]
        else _outcome(
            assembly,
            place,
            parts[place],
            batch.converged[b],
            Known(not suspect[place], not isolating[place]),
        )
        for place, b in enumerate(which)
    ]


def _may_lead_to_rows(Z: Array, parts: list[Part], alike: list[tuple[list[int], Array]]) -> Array:
    suspect = np.zeros(len(Z), bool)
    for places, X in alike:
        suspect[places] = might_expose(Z[places], X)
        if off_grid := [k for k, place in enumerate(places) if not parts[place].repeats.on_grid]:
            checked = np.take(places, off_grid)
            suspect[checked] |= (
                Reader(X[off_grid], [parts[k].repeats for k in checked]).hits(Z[checked]).any(1)
            )
    return suspect


def _assemble(batch: Batch, prior: Prior, data: Dataset) -> Assembly:
    blocks = row_blocks(batch.structure, data, prior.size)
    solution = solve(prior, blocks, tolerance=1e-4 + 1e-7 * len(data.X))
    return Assembly.solved(prior, solution, blocks, batch.linear)


def _leverage(batch: Batch, prior: Prior, data: Dataset) -> Array:
    blocks = row_blocks(batch.structure, data, prior.size)
    if factors := exact_factors(prior, blocks):
        return leverages(prior, blocks, factors, batch.linear)[0]
    return _assemble(batch, prior, data).leverage[0]


def _calibrated(batch: Batch, assembly: Assembly, which: Array) -> Assembly:
    """With default noise on points that the package placed, predict with the noise alone.

    The bound's noise level also holds the signal that `Z` misses: once from the residuals and
    once from the trace term. That is right for weighing the site, but a prediction adds the
    missed signal yet again. The more freely `Z` could fit these rows, the less is taken off.
    """
    recipe, prior = batch.recipe, assembly.prior
    if recipe.Z is not None or recipe.shared or not recipe.created.likelihood:
        return assembly
    missed = unexplained(prior, batch.problems.blocks_of(which), batch.problems.memory_of(which))[0]
    rows = batch.sizes.rows[which, None]
    missed *= (rows >= policy.CALIBRATED_ROWS) * 2 / (1 + 2 * prior.Z[0][0].size / rows)
    values = list(prior.values)
    for function, slot, _ in noise_slots(batch.structure):
        values[slot] = np.maximum(values[slot] - missed[:, function], values[slot] / 3)
        if recipe.sloped:
            # The slopes have no posterior, so the noise carries their cross-validated error.
            spent = batch.starts.trend.freedom[which, function] / batch.sums.count[which, function]
            values[slot] /= (1 - spent) ** 2
    return replace(assembly, values=values)


def _protected(
    batch: Batch, assembly: Assembly, place: int, b: int, may_retry: bool
) -> Outcome | Part:
    part, slot = batch.parts[b], batch.structure.inducing[0]
    values = [value[[place]] for value in assembly.prior.values]

    def on(Z: Array) -> Prior:
        moved = [*values[:slot], Z[None], *values[slot + 1 :]]
        return Prior(batch.structure, moved, batch.recipe.jitter)

    Z, data = protect(
        values[slot][0],
        part.data,
        assembly.leverage[place, : len(part.data.X)],
        batch.sizes.lengthscales[b, 0],
        batch.whole,
        lambda Z, data: _leverage(batch, on(Z), data),
        last=not may_retry,
    )
    if Z.shape == values[slot][0].shape and data is part.data:
        return _outcome(assembly, place, part, batch.converged[b], Known())
    left = part.keeping(data)
    if may_retry and left.withheld > part.withheld:
        return left
    protected = _calibrated(batch, _assemble(batch, on(Z), data), np.array([b]))
    return _outcome(protected, 0, left, batch.converged[b], Known())


def _outcome(assembly: Assembly, place: int, part: Part, converged: bool, known: Known) -> Outcome:
    data = part.data
    facts = assembly.row_facts(
        place, data, known._replace(levels=part.guarded, repeats=part.repeats)
    )
    learned = any(slot.trainable for slot in slots_of(assembly.prior.structure.kernel))
    facts |= {"withheld": part.withheld, "learned_kernel": learned}
    try:
        module = assembly.module(place, part.name, data.columns, data.outputs, **facts)
    except NumericalError as error:
        return Outcome(part.key, error)
    return Outcome(part.key, module, converged, part.blunted)

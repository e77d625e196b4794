"""Train parts of one shape together, and freeze them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data import Dataset
from ..engine.blocks import BATCH_ENTRIES, BLOCK_ENTRIES, Rows, block_length
from ..engine.bound import solve, unexplained
from ..engine.coordinates import HELD
from ..engine.linalg import padded_size
from ..engine.prior import Prior
from ..engine.search import Problems, search
from ..engine.structure import Structure, structure_of
from ..engine.threads import each
from ..engine.traced import Values
from ..errors import NumericalError
from ..inputs import Array
from ..modules.assemble import Assembly, row_blocks
from ..modules.disclosure import might_expose
from ..modules.frozen import FrozenModule
from .placement import cluster_rows, move_off_rows
from .protect import leverage_limits, protect
from .recipe import Recipe
from .sizing import Created, Moments, Sizes, hints_for, noise_slots, sized

MOST_STEPS = 300
_EVERYTHING = Created(True, True, True)
# Inducing points are optimised, for this many steps, where what they miss costs this many nats.
_INDUCING_STEPS = 30
_COST_A_ROW = 0.003


@dataclass(frozen=True, eq=False)
class Part:
    key: Any
    name: str | None
    data: Dataset
    withheld: int = 0


@dataclass(frozen=True, eq=False)
class Outcome:
    key: Any
    result: FrozenModule | Exception
    converged: bool = True


def sample_size(inducing: int) -> int:
    """The rows that hyperparameters are learned on. The site is always made from all rows."""
    return max(2048, BLOCK_ENTRIES // 2 // inducing, 16 * inducing)


def batches(recipe: Recipe, parts: Sequence[Part]) -> list[list[Part]]:
    """Group parts by their own shape alone, so that no result depends on the company it keeps."""
    alike = defaultdict(list)
    for part in parts:
        inducing, rows = recipe.inducing_count(part.data), len(part.data.X)
        length = padded_size(rows) if rows <= sample_size(inducing) else 0
        alike[inducing, length, part.data.X.shape[1], part.data.Y.shape[1]].append(part)
    groups = []
    for (inducing, length, *_), own in alike.items():
        step = max(BATCH_ENTRIES // (inducing * ((length or sample_size(inducing)) + inducing)), 1)
        groups += [own[start : start + step] for start in range(0, len(own), step)]
    return groups


def scales_to_try(inducing: int, inputs: int) -> list[float]:
    """Starting lengthscales, in input sds: down to the finest that the inducing points resolve."""
    finest = 4 * inducing ** (-1 / inputs)
    if finest > 0.7:
        return [float(np.clip(1.5 * finest, 1, 2))]
    return [1.0, finest**0.5, finest] if finest < 0.3 else [1.0, finest]


def starts_for(
    structure: Structure, values: Values, sizes: Sizes, scales: Sequence[Any], created: Created
) -> list[list[Array]]:
    """Given objects start as given, unless sizing them from the data does better."""
    first = sized(structure, values, sizes, created)
    others = [sized(structure, first, sizes.shortened(scale), _EVERYTHING) for scale in scales]
    return others if created == _EVERYTHING else [first, *others]


def tolerance_for(rows: Any) -> Array:
    """The gain, in nats, below which a search stops."""
    rows = np.atleast_1d(rows)
    return 0.01 + 2e-4 * rows * np.minimum(rows / 2000, 1)


class Batch:
    def __init__(self, recipe: Recipe, parts: list[Part]) -> None:
        self.recipe, self.parts = recipe, parts
        first = parts[0].data
        self.inducing = recipe.inducing_count(first)
        self.template = template = recipe.template(
            first.X.shape[1], first.Y.shape[1], self.inducing
        )
        self.structure = structure_of(template)
        self.sampled = len(first.X) > sample_size(self.inducing)
        self.X, Y = self._sample()
        self.seen = ~np.isnan(Y).all(2)
        self.moments = Moments.of(self.X, Y)
        self.sizes = Sizes.of_rows(self.structure.likelihoods, self.moments)
        self.values = [np.repeat(value[None], len(parts), 0) for value in template.values]
        self.values[self.structure.inducing[0]] = self._first_inducing()
        Prior(self.structure, [value[:1] for value in self.values], recipe.jitter)  # checks shapes
        blocks = Rows.split(self.structure, self.X, Y, block_length(self.inducing))
        # A sample's own optimum is several nats from that of all rows, so it is not chased.
        self.tolerance = tolerance_for(self.sizes.rows) * (5 if self.sampled else 1)
        self.problems = Problems(self.structure, blocks, recipe.jitter, self.tolerance)
        self.converged = np.ones(len(parts), bool)

    def train(self) -> None:
        """Give each part its own hyperparameters, then better inducing points if it needs them."""
        structure, created = self.structure, self.recipe.created
        hints = hints_for(structure, self.values, self.sizes, created)
        scales = scales_to_try(self.inducing, self.X.shape[2])
        starts = starts_for(structure, self.values, self.sizes, scales, created)
        still = hints | {structure.inducing[0]: HELD}
        found = search(self.problems, structure.tree, starts, still, self.tolerance, MOST_STEPS)
        self.values, self.converged = found.values, found.converged
        if self.recipe.Z is None:
            self._move_inducing()

    def _move_inducing(self) -> None:
        problems, structure = self.problems, self.structure
        prior = Prior(structure, self.values, self.recipe.jitter)
        cost = unexplained(prior, problems.blocks, problems.memory)[1].sum(1)
        needy = np.flatnonzero(cost > 1 + _COST_A_ROW * self.sizes.rows)
        if not needy.size:
            return
        values = [value[needy] for value in self.values]
        found = search(
            lambda own, which, gradient: problems(own, needy[which], gradient),
            structure.tree,
            [values],
            hints_for(structure, values, self.sizes.take(needy), self.recipe.created),
            0.3 + 3 * self.tolerance[needy],
            _INDUCING_STEPS,
        )
        for value, better in zip(self.values, found.values):
            value[needy] = better

    def _sample(self) -> tuple[Array, Array]:
        first = self.parts[0].data
        if self.sampled:
            size, seed = sample_size(self.inducing), self.recipe.seed
            own = [part.data.sample(size, seed) for part in self.parts]
            return np.stack([data.X for data in own]), np.stack([data.Y for data in own])
        shape = len(self.parts), padded_size(len(first.X))
        X, Y = np.empty((*shape, first.X.shape[1])), np.full((*shape, first.Y.shape[1]), np.nan)
        for b, part in enumerate(self.parts):
            rows = len(part.data.X)
            X[b, :rows], X[b, rows:], Y[b, :rows] = part.data.X, part.data.X[0], part.data.Y
        return X, Y

    def _first_inducing(self) -> Array:
        if self.recipe.Z is not None:
            return np.repeat(self.recipe.Z[None], len(self.parts), 0)
        unit = self.sizes.lengthscales[:, 0]
        return cluster_rows(self.X, self.seen, unit, self.inducing, self.recipe.seed)

    def freeze(self) -> list[Outcome]:
        spans = self.problems.spans(self.values, len(self.parts))
        if self.sampled:  # each then needs all its own rows
            spans = [slice(b, b + 1) for b in range(len(self.parts))]
        return [outcome for own in each(self._freeze_span, spans) for outcome in own]

    def _freeze_span(self, span: slice) -> list[Outcome]:
        which, values = np.arange(len(self.parts))[span], [v[span].copy() for v in self.values]
        Z = values[self.structure.inducing[0]]
        suspect = np.ones(1, bool) if self.sampled else might_expose(Z, self.X[span])
        for place in np.flatnonzero(suspect) if self.recipe.Z is None else []:
            X = self.parts[which[place]].data.X
            Z[place], cleared = move_off_rows(Z[place], X, self.recipe.seed)
            suspect[place] = not cleared
        if self.sampled:
            assembly = self._assemble(values, self.parts[which[0]].data)
        else:
            prior, solution = self.problems.solve(values, which, tolerance=1e-4)
            assembly = Assembly.solved(prior, solution, self.problems.blocks_of(which))
        assembly = self._calibrated(assembly, which)

        def outcome(place: int, b: int) -> Outcome:
            X, default = self.parts[b].data.X, self.recipe.num_inducing is None
            if default and (assembly.leverage[place, : len(X)] > leverage_limits(X)).any():
                return self._protected(assembly, place, b)
            return self._outcome(assembly, place, b, self.parts[b], not suspect[place])

        return [outcome(place, b) for place, b in enumerate(which)]

    def _assemble(self, values: Values, data: Dataset) -> Assembly:
        prior = Prior(self.structure, values, self.recipe.jitter)
        blocks = row_blocks(self.structure, data, prior.size)
        solution = solve(prior, blocks, tolerance=1e-4 + 1e-7 * len(data.X))
        return Assembly.solved(prior, solution, blocks)

    def _calibrated(self, assembly: Assembly, which: Array) -> Assembly:
        """With default options, predict with the noise alone.

        The bound's noise level also holds the signal that `Z` misses: once from the residuals and
        once from the trace term. That is right for weighing the site, but a prediction adds the
        missed signal yet again. The more freely `Z` could fit these rows, the less is taken off.
        """
        recipe, prior = self.recipe, assembly.prior
        if recipe.num_inducing or recipe.shared or not recipe.created.likelihood:
            return assembly
        missed, values = (
            unexplained(prior, self.problems.blocks_of(which), None)[0],
            list(prior.values),
        )
        rows = self.sizes.rows[which, None]  # very few of them tend to understate the noise
        missed *= (rows >= 50) * 2 / (1 + 2 * prior.Z[0][0].size / rows)
        for function, slot, _ in noise_slots(self.structure):
            values[slot] = np.maximum(values[slot] - missed[:, function], values[slot] / 3)
        return replace(assembly, values=values)

    def _protected(self, assembly: Assembly, place: int, b: int) -> Outcome:
        part, slot = self.parts[b], self.structure.inducing[0]
        values = [value[[place]] for value in assembly.prior.values]

        def on(Z: Array, data: Dataset) -> Assembly:
            return self._assemble([*values[:slot], Z[None], *values[slot + 1 :]], data)

        Z, data = protect(
            values[slot][0],
            part.data,
            assembly.leverage[place, : len(part.data.X)],
            self.sizes.lengthscales[b, 0],
            lambda Z, data: on(Z, data).leverage[0],
        )
        left = replace(part, data=data, withheld=part.withheld + len(part.data.X) - len(data.X))
        if left.withheld and not part.withheld and not self.recipe.shared:
            # Start afresh, so that the withheld rows leave no trace in the hyperparameters.
            again = Batch(self.recipe, [left])
            again.train()
            return again.freeze()[0]
        return self._outcome(self._calibrated(on(Z, data), np.array([b])), 0, b, left, False)

    def _outcome(
        self, assembly: Assembly, place: int, b: int, part: Part, off_rows: bool
    ) -> Outcome:
        data = part.data
        facts = assembly.row_facts(place, data, off_rows) | {"withheld": part.withheld}
        try:
            module = assembly.module(place, part.name, data.columns, data.outputs, **facts)
        except NumericalError as error:
            return Outcome(part.key, error)
        return Outcome(part.key, module, self.converged[b])

"""Train parts of one shape together, and freeze them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data import Dataset
from ..engine.blocks import BLOCK_ENTRIES, Rows, block_length
from ..engine.bound import solve
from ..engine.linalg import padded_size
from ..engine.prior import Prior
from ..engine.search import Problems, search
from ..engine.structure import Structure, structure_of
from ..engine.threads import each
from ..engine.traced import Values
from ..errors import NumericalError
from ..inputs import Array
from ..modules.assemble import Assembly, row_blocks
from ..modules.disclosure import MOST_LEVERAGE
from ..modules.frozen import FrozenModule
from .placement import cluster_rows, move_off_rows, nearest, standardise
from .recipe import Recipe
from .sizing import Created, Moments, Sizes, hints_for, sized

MOST_STEPS = 300
_EVERYTHING = Created(True, True, True)
# Rounds of dropping inducing points, before isolated rows are withheld instead.
_DROP_ROUNDS = 4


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
    return max(2048, BLOCK_ENTRIES // inducing, 16 * inducing)


def batches(recipe: Recipe, parts: Sequence[Part]) -> list[list[Part]]:
    """Group parts by their own shape alone, so that no result depends on the company it keeps."""
    alike = defaultdict(list)
    for part in parts:
        inducing, rows = recipe.inducing_count(part.data), len(part.data.X)
        length = padded_size(rows) if rows <= sample_size(inducing) else 0
        alike[inducing, length, part.data.X.shape[1], part.data.Y.shape[1]].append(part)
    groups = []
    for (inducing, length, *_), own in alike.items():
        step = max(4 * BLOCK_ENTRIES // (inducing * (length + inducing)), 1) if length else 1
        groups += [own[start : start + step] for start in range(0, len(own), step)]
    return groups


def scales_to_try(inducing: int, inputs: int) -> list[float]:
    """Starting lengthscales, in input sds: down to the finest that the inducing points resolve."""
    finest = 4 * inducing ** (-1 / inputs)
    return [1.0, finest**0.5, finest] if finest < 0.3 else [1.0, finest] if finest < 0.7 else [1.0]


def starts_for(
    structure: Structure, values: Values, sizes: Sizes, scales: Sequence[Any], created: Created
) -> list[list[Array]]:
    """Given objects start as given, unless sizing them from the data does better."""
    first = sized(structure, values, sizes, created)
    others = [sized(structure, first, sizes.shortened(scale), _EVERYTHING) for scale in scales]
    return others if created == _EVERYTHING else [first, *others]


def tolerance_for(rows: Any) -> Array:
    """The gain, in nats, below which a search stops."""
    return 0.01 + 1e-5 * np.atleast_1d(rows)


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
        self.off_rows = [False] * len(parts)
        self._place(self.sizes.lengthscales[:, 0])
        Prior(self.structure, [value[:1] for value in self.values], recipe.jitter)  # checks shapes
        blocks = Rows.split(self.structure, self.X, Y, block_length(self.inducing))
        self.tolerance = tolerance_for(self.sizes.rows)
        self.problems = Problems(self.structure, blocks, recipe.jitter, self.tolerance)
        self.converged = np.ones(len(parts), bool)

    def train(self) -> None:
        """Give each part its own hyperparameters."""
        inputs = self.X.shape[2]
        hints = hints_for(self.structure, self.values, self.sizes, self.recipe.created)
        starts = starts_for(
            self.structure,
            self.values,
            self.sizes,
            scales_to_try(self.inducing, inputs),
            self.recipe.created,
        )
        found = search(
            self.problems, self.structure.tree, starts, hints, self.tolerance, MOST_STEPS
        )
        self.values, self.converged = found.values, found.converged

    def _sample(self) -> tuple[Array, Array]:
        first = self.parts[0].data
        if self.sampled:
            random = np.random.default_rng(self.recipe.seed)
            own = first.take(
                np.sort(random.choice(len(first.X), sample_size(self.inducing), False))
            )
            return own.X[None], own.Y[None]
        shape = len(self.parts), padded_size(len(first.X))
        X, Y = np.empty((*shape, first.X.shape[1])), np.full((*shape, first.Y.shape[1]), np.nan)
        for b, part in enumerate(self.parts):
            rows = len(part.data.X)
            X[b, :rows], X[b, rows:], Y[b, :rows] = part.data.X, part.data.X[0], part.data.Y
        return X, Y

    def _place(self, unit: Array) -> None:
        if self.recipe.Z is not None:
            Z = np.repeat(self.recipe.Z[None], len(self.parts), 0)
        else:
            Z = cluster_rows(self.X, self.seen, unit, self.inducing, self.recipe.seed)
            for b, part in enumerate(self.parts):
                Z[b], self.off_rows[b] = move_off_rows(Z[b], part.data.X, self.recipe.seed)
        self.values[self.structure.inducing[0]] = Z

    def freeze(self) -> list[Outcome]:
        everyone = np.arange(len(self.parts))

        def of(span: slice) -> list[Outcome]:
            which, values = everyone[span], [value[span] for value in self.values]
            if self.sampled:
                assembly = self._assemble(values, self.parts[0].data)
            else:
                prior, solution = self.problems.solve(values, which, tolerance=1e-4)
                assembly = Assembly.of(prior, solution.q, self.problems.blocks_of(which))
            return [self._outcome(assembly, place, b) for place, b in enumerate(which)]

        return [o for own in each(of, self.problems.spans(self.values, len(everyone))) for o in own]

    def _assemble(self, values: Values, data: Dataset) -> Assembly:
        prior = Prior(self.structure, values, self.recipe.jitter)
        blocks = row_blocks(self.structure, data, prior.size)
        return Assembly.of(
            prior, solve(prior, blocks, tolerance=1e-4 + 1e-7 * len(data.X)).q, blocks
        )

    def _outcome(self, assembly: Assembly, place: int, b: int) -> Outcome:
        part = self.parts[b]
        if self.recipe.num_inducing is None and assembly.leverage[place].max() > MOST_LEVERAGE:
            assembly, part = self._protect(assembly, place, part, self.sizes.lengthscales[b, 0])
            if part.withheld and not self.parts[b].withheld and not self.recipe.shared:
                # Start afresh, so that the withheld rows leave no trace in the hyperparameters.
                again = Batch(self.recipe, [part])
                again.train()
                return again.freeze()[0]
            place = 0
        data = part.data
        facts = assembly.row_facts(place, data, self.off_rows[b] and part is self.parts[b])
        try:
            module = assembly.module(
                place, part.name, data.columns, data.outputs, withheld=part.withheld, **facts
            )
        except NumericalError as error:
            return Outcome(part.key, error)
        return Outcome(part.key, module, self.converged[b])

    def _protect(
        self, assembly: Assembly, place: int, part: Part, unit: Array
    ) -> tuple[Assembly, Part]:
        """Drop the inducing points that single out rows; withhold the rows that still stand out."""
        values, slot = [v[[place]] for v in assembly.prior.values], self.structure.inducing[0]
        leverage, rounds = assembly.leverage[place, : len(part.data.X)], 0
        while (exposed := leverage > MOST_LEVERAGE).any() and not exposed.all():
            Z, data = values[slot][0], part.data
            if rounds % (_DROP_ROUNDS + 1) < _DROP_ROUNDS and len(Z) > 1:
                closest = nearest(*(standardise(p, Z[0], unit)[None] for p in (data.X[exposed], Z)))
                Z = np.delete(Z, np.unique(closest)[: len(Z) // 2], 0)
            else:
                data = data.take(~exposed)
                part = replace(part, data=data, withheld=part.withheld + int(exposed.sum()))
                Z = move_off_rows(Z[: self.recipe.inducing_count(data)], data.X, self.recipe.seed)[
                    0
                ]
            values[slot], rounds = Z[None], rounds + 1
            assembly, place = self._assemble(values, data), 0
            leverage = assembly.leverage[0]
        return (assembly, part) if rounds else (self._assemble(values, part.data), part)

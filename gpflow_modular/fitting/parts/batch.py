"""Train parts of one shape together."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.blocks import RowBlock, block_length
from ...core.bound import unexplained
from ...core.coordinates import HELD, Hints
from ...core.prior import Prior
from ...core.problems import Problems
from ...core.traced import Values
from ...data.columns import Columns
from ...data.dataset import Dataset
from ...numerics.linalg import padded_size
from ...numerics.threads import even_runs
from ...privacy.protect import need_screening, screen
from ...privacy.rare import without_rare
from ...privacy.standouts import Repeats
from ..placement import blend, cluster_by_task, cluster_rows
from ..starts.sizing import Moments, Sizes
from ..starts.starts import Starts, periods_in
from ..starts.terms import index_columns
from ..starts.trend import Sums, Trend, curved_inputs
from ..trainer import Trainer
from .dispersion import tempered
from .recipe import Recipe


@dataclass(frozen=True, eq=False)
class Part:
    key: object
    name: str | None
    data: Dataset
    # For each output, whether it came as booleans and so gets a `Bernoulli` by default.
    booleans: tuple[bool, ...]
    withheld: int = 0
    # The rows whose far values were withheld, while the rest of the row stayed.
    blunted: int = 0
    # Whether its rare levels and empty cells were hidden.
    guarded: bool = False
    # From a look at many parts at once.
    known_repeats: Repeats | None = None

    @cached_property
    def repeats(self) -> Repeats:
        return self.known_repeats or Repeats.of(self.data.X)

    def keeping(self, data: Dataset) -> "Part":
        withheld = self.withheld + len(self.data.X) - len(data.X)
        return replace(self, data=data, withheld=withheld, known_repeats=None)


def stacks(parts: Sequence[Part]) -> Iterator[tuple[list[int], Array]]:
    """The places of parts whose inputs have one shape, and those inputs `[K, n, D]`."""
    alike = defaultdict(list)
    for place, part in enumerate(parts):
        alike[part.data.X.shape].append(place)
    for (rows, inputs), places in alike.items():
        step = max(policy.BLOCK_ENTRIES // (rows * inputs), 1)
        for chunk in (places[start : start + step] for start in range(0, len(places), step)):
            yield chunk, np.stack([parts[place].data.X for place in chunk])


def screened(recipe: Recipe, parts: Sequence[Part]) -> list[Part]:
    """Without what would single out a row, before that can shape anything."""
    parts = [_without_rare(recipe, part) for part in parts]
    for places, X in stacks(parts):
        suspect = need_screening(X) if recipe.guarded else np.zeros(len(X), bool)
        for place, repeats, screening in zip(places, Repeats.each(X), suspect):
            part = parts[place]
            if screening:
                data, blunted = screen(part.data, recipe.whole_columns(X.shape[2]))
                part = replace(part.keeping(data), blunted=part.blunted + blunted)
            parts[place] = (
                _without_rare(recipe, part) if screening else replace(part, known_repeats=repeats)
            )
    return parts


def _without_rare(recipe: Recipe, part: Part) -> Part:
    if recipe.Z is not None or part.data.columns.is_plain:
        return part
    data, blurred = without_rare(part.data, policy.LEAST_ROWS if recipe.guarded else 1)
    return replace(part, data=data, blunted=part.blunted + blurred, guarded=recipe.guarded)


def batches(recipe: Recipe, parts: Sequence[Part]) -> list[list[Part]]:
    """Group parts by their own shape alone, so that no result depends on the company it keeps."""
    alike = defaultdict(list)
    for part in parts:
        inducing, rows = recipe.inducing_count(part.data, part.repeats), len(part.data.X)
        length = padded_size(rows) if rows <= policy.part_sample_rows(inducing) else 0
        alike[inducing, length, _layout(part.data.columns), part.booleans].append(part)
    groups: list[list[Part]] = []
    for (inducing, length, *_), group in alike.items():
        step = max(
            policy.BATCH_ENTRIES
            // (inducing * ((length or policy.part_sample_rows(inducing)) + inducing)),
            1,
        )
        groups += map(list, even_runs(group, step))
    return groups


def _layout(columns: Columns) -> Hashable:
    return columns.is_study, *(one[:2] for one in columns.inputs)


class Batch:
    """The parts' `values`, which start unsized, and once trained their `bound` and `objective`."""

    def __init__(
        self, recipe: Recipe, parts: list[Part], Z: Array | None = None, sample: int | None = None
    ) -> None:
        """
        :param Z: the parts' inducing points, if they have been placed already.
        :param sample: the most rows of a part to learn on, if not the usual number.
        """
        self.recipe, self.parts = recipe, parts
        first, inputs = parts[0], parts[0].data.X.shape[1]
        self.inducing = (
            recipe.inducing_count(first.data, first.repeats) if Z is None else Z.shape[1]
        )
        self.template = recipe.template(first.data.columns, first.booleans, self.inducing)
        self.structure = self.template.structure
        self.whole = index_columns(self.structure.kernel, self.structure.mean_node, inputs)
        # Whether its sites hold linear effects exactly. A given kernel is obeyed.
        self.linear = first.data.columns.is_study and recipe.created.kernel and recipe.hides
        sample = sample or policy.part_sample_rows(self.inducing)
        self.sampled = len(first.data.X) > sample
        self.X, targets, given = self._sample(sample)
        self.Y = self.structure.per_unit(targets, given)
        self.moments, self.sums = Moments.of(self.X, self.Y), Sums.of(self.X, self.Y)
        self.sizes = Sizes.of_rows(self.structure.likelihoods, self.moments, first.data.columns)
        self.values = [np.repeat(value[None], len(parts), 0) for value in self.template.values]
        self.values[self.structure.inducing[0]] = self._first_inducing() if Z is None else Z
        Prior(self.structure, [value[:1] for value in self.values], recipe.jitter)  # checks shapes
        blocks = RowBlock.split(self.structure, self.X, targets, block_length(self.inducing), given)
        self.tolerance = policy.part_tolerance(self.sizes.rows) * (
            policy.SAMPLE_SLACK if self.sampled else 1
        )
        self.problems = Problems(self.structure, blocks, recipe.jitter, self.tolerance)
        # Hyperparameters are learned on these, and the site is made from the rows as they are.
        self.searched = self.problems
        if (lighter := tempered(blocks)) is not blocks:
            self.searched = Problems(self.structure, lighter, recipe.jitter, self.tolerance)
        self.converged = np.ones(len(parts), bool)
        self.bound, self.objective = np.full((2, len(parts)), -np.inf)

    @cached_property
    def starts(self) -> Starts:
        periods, trend = periods_in(self.structure, self.X, self.Y), Trend.of(self.sums)
        given = [value.copy() for value in self.values]
        return Starts(self.structure, given, self.sizes, trend, self.recipe.created, periods)

    def train(self, start: Values | None = None) -> None:
        """Give each part its own hyperparameters, from `start` or the best of the usual ones."""
        scales = policy.scales_to_try(self.inducing, self.X.shape[2])
        starts = [start] if start else self.starts.usual(scales)
        if not start and self.X.shape[2] >= policy.MANY_INPUTS:
            starts.append(self.starts.among(curved_inputs(self.X, self.Y[..., 0])))
        self.hints = self.starts.hints(starts[-1], self.recipe.hides)
        self.values = [v.copy() for v in starts[0]]
        if self.recipe.sloped:  # shrunk slopes predict better than those that fit best
            self.hints[self.structure.mean_node["A"].index] = HELD
        restraints = None if start or self.recipe.hides else self.starts.restraints()
        self._climb(starts, np.arange(len(self.parts)), restraints=restraints)
        if not start and (losing := self.losing()).size:
            fresh = [[value[losing] for value in values] for values in self.starts.afresh()]
            self._climb(fresh, losing)

    def losing(self) -> Array:
        """The parts whose bound is well below the evidence of a constant or a linear model."""
        if not all(output.learns_noise for output in self.structure.outputs):
            return np.zeros(0, int)
        allowed = policy.LOSS + policy.LOSS_A_ROW * self.sizes.rows
        return np.flatnonzero(~(self.bound > self.starts.trend.evidence.sum(1) - allowed))

    def needy(self) -> Array:
        """The parts whose inducing points miss much of the function."""
        prior = Prior(self.structure, self.values, self.recipe.jitter)
        cost = unexplained(prior, self.searched.blocks, self.searched.memory)[1].sum(1)
        return np.flatnonzero(cost > 1 + policy.MISSING_COST_A_ROW * self.sizes.rows)

    def move_inducing(self) -> None:
        if (needy := self.needy()).size:
            tolerance = policy.ROUGH_SLACK * policy.part_tolerance(self.sizes.rows[needy])
            start = [value[needy] for value in self.values]
            self._climb([start], needy, (tolerance, policy.PART_INDUCING_STEPS))

    def polish(self) -> None:
        """Train each vast part on, from a share of its rows.

        With so many, its error comes from its points and hyperparameters, and not from noise.
        """
        for b, part in enumerate(self.parts):
            if (rows := len(part.data.X) // policy.POLISH_SHARE) < self.X.shape[1]:
                continue
            values = [value[[b]] for value in self.values]
            one = Batch(self.recipe, [part], values[self.structure.inducing[0]], rows)
            one.values, one.hints = values, self._hints_of(np.array([b]))
            one._climb(
                [values], np.arange(1), (np.array([policy.POLISH_NATS]), policy.POLISH_STEPS)
            )
            for whole, polished in zip(self.values, one.values):
                whole[b] = polished[0]

    def _hints_of(self, which: Array) -> Hints:
        return {slot: hint.take(which) for slot, hint in self.hints.items()}

    def _climb(
        self,
        starts: Sequence[Values],
        which: Array,
        moving: tuple[Array, int] | None = None,
        restraints: Hints | None = None,
    ) -> None:
        """Search for the parts `which`, and keep what beats their present values.

        :param moving: a tolerance and a budget of steps, if the inducing points are to move too.
        """
        hints, (tolerance, steps) = self._hints_of(which), moving or (self.tolerance[which], None)
        best = Trainer(policy.PART_STEPS).climb(
            "inducing points" if moving else "hyperparameters",
            lambda values, active, gradient: self.searched(values, which[active], gradient),
            self.structure.tree,
            starts,
            hints if moving else hints | {self.structure.inducing[0]: HELD},
            tolerance,
            steps,
            brief=not moving,
            restraints=restraints,
        )
        better = best.objective > self.objective[which]
        converged = self.converged[which] if moving else best.converged
        kept = *self.values, self.bound, self.objective, self.converged
        for old, new in zip(kept, (*best.values, best.bound, best.objective, converged)):
            old[which[better]] = new[better]

    def _sample(self, size: int) -> tuple[Array, Array, Array | None]:
        """The inputs, the targets and the likelihoods' columns, of one length for all parts."""
        samples = [part.data for part in self.parts]
        if self.sampled:
            samples = [data.sample(size, self.recipe.seed) for data in samples]
        first, inputs = samples[0], samples[0].X.shape[1]
        shape = len(samples), size if self.sampled else padded_size(len(first.X))
        X, Y = (
            np.empty((*shape, first.with_given.shape[1])),
            np.full((*shape, first.Y.shape[1]), np.nan),
        )
        for b, data in enumerate(samples):
            rows = len(data.X)
            X[b, :rows], Y[b, :rows] = data.with_given, data.Y
            X[b, rows:] = X[b, 0]
        return (
            np.ascontiguousarray(X[..., :inputs]),
            Y,
            None if first.given is None else X[..., inputs:],
        )

    @cached_property
    def hiding(self) -> Array:
        """Which parts keep their points off the rows. With too many points, that would not help."""
        rows = np.array([len(part.data.X) for part in self.parts])
        return (rows >= policy.LEAST_ROWS * self.inducing) & self.recipe.hides

    @cached_property
    def on_rows(self) -> Array:
        """Which parts have a point on every distinct row, and so are exact."""
        pairs = zip(self.parts, self.hiding)
        return np.array(
            [not hides and len(part.repeats.distinct) == self.inducing for part, hides in pairs]
        )

    def _first_inducing(self) -> Array:
        if self.recipe.Z is not None:
            return np.repeat(self.recipe.Z[None], len(self.parts), 0)
        Z = np.empty((len(self.parts), self.inducing, self.X.shape[2]))
        for b in np.flatnonzero(self.on_rows):
            Z[b] = self.parts[b].data.X[self.parts[b].repeats.distinct]
        if (others := np.flatnonzero(~self.on_rows)).size:
            Z[others] = self._centres(others)
        return Z

    def _centres(self, which: Array) -> Array:
        X, unit = self.X[which], self.sizes.lengthscales[which, 0]
        count, seed = self.inducing, self.recipe.seed
        weights, secret = 1.0 * ~np.isnan(self.Y[which]).all(2), np.zeros(len(X), bool)
        for place, b in enumerate(which if X.shape[2] > 1 else []):
            repeats = Repeats.of(X[place]) if self.sampled else self.parts[b].repeats
            if self.hiding[b] and not repeats.on_grid:
                # A row's few repeats lend it their weight, so that they do not pass for a crowd.
                weights[place] = np.bincount(repeats.groups, minlength=X.shape[1])
                secret[place] = np.count_nonzero(weights[place]) >= policy.LEAST_ROWS * count
        least = min(policy.LEAST_MEMBERS, X.shape[1] // count)
        if self.whole:
            parts = zip(X, weights, unit)
            return np.stack(
                [cluster_by_task(*arrays, count, seed, self.whole, least) for arrays in parts]
            )
        Z = cluster_rows(X, weights, unit, count, seed, least)
        if secret.any():
            Z[secret] = blend(Z[secret], X[secret], weights[secret], unit[secret])
        return Z

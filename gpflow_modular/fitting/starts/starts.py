"""Where a search for hyperparameters may start, whatever the kernel and the mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ... import policy
from ...aliases import Array
from ...core.coordinates import Hint, Hints
from ...core.structure import Structure
from ...core.traced import Values
from .means import MeanProbe
from .periods import strongest_periods
from .sizing import Created, Sizes, hints_for, sized
from .terms import KernelSizer, cyclic_terms, kernel_terms, period_of, slot_of
from .trend import Trend


def periods_in(structure: Structure, X: Array, Y: Array) -> Array | None:
    """The strongest periods `[B, terms, D]` of each part's first output, if the kernel has any."""
    if not (terms := cyclic_terms(structure, X.shape[2])):
        return None
    columns = np.unique(np.concatenate([dims for _, dims in terms]))
    periods = np.full((len(X), len(terms), X.shape[2]), np.nan)
    for b, (x, y) in enumerate(zip(X, Y)):
        periods[b][:, columns] = strongest_periods(x[:, columns], y[:, 0], len(terms))
    return periods


@dataclass(frozen=True, eq=False)
class Starts:
    """Starting values and hints for a batch of problems, from summaries of their rows."""

    structure: Structure
    given: Values
    data: Sizes
    trend: Trend
    created: Created
    periods: Array | None = None

    @cached_property
    def _with_mean(self) -> tuple[list[Array], Sizes]:
        """The values with a mean that follows the data, and the sizes of what that leaves."""
        structure, data = self.structure, self.data
        values = sized(structure, self.given, data, Created(mean=True))
        if self.created.mean and structure.mean.slot is not None:
            return values, data
        probe = MeanProbe(structure, values, data.lengthscales[:, 0])
        target = np.repeat(data.level[..., None], probe.points.shape[1], 2)
        noise = data.variance.copy()
        for d, function in self._located:
            offsets = probe.points - self.trend.centre[:, d, None]
            target[:, function] += (offsets @ self.trend.slope[:, d, :, None])[..., 0]
            noise[:, function] *= self.trend.left[:, d]
        if structure.mean.slot is None:
            values = probe.fitted(values, target, np.sqrt(data.variance))
        missed = np.nan_to_num(target - probe.at(values))
        return values, replace(data, variance=noise + np.mean(missed**2, 2))

    @property
    def _located(self) -> list[tuple[int, int]]:
        """Each output whose function is in the units of its targets, with that function."""
        outputs = enumerate(self.structure.outputs)
        return [(d, o.functions.start) for d, o in outputs if o.family.is_location]

    @cached_property
    def sizes(self) -> Sizes:
        """What weak priors are centred on. A mean that misses the data adds nothing to noise."""
        return self._with_mean[1].shortened(policy.usual_scale(self.data.lengthscales.shape[2]))

    def hints(self, values: Values, sparse: bool) -> Hints:
        """:param sparse: whether the guard keeps the inducing points few."""
        hints = hints_for(self.structure, values, self.sizes, self.created, self.data.variance)
        # The site would lose an ignored input for good, so even a given kernel stays restrained.
        return hints | self.restraints() if sparse else hints

    def restraints(self) -> Hints:
        """Priors that hold a given kernel back from ignoring an input, or all of them.

        Few points or much noise make the bound favour that, and there it has no slope to come back.
        """
        if self.created.kernel:
            return {}
        hints, inputs = {}, self.data.lengthscales.shape[2]
        edge = self._sized(
            policy.LONGEST_SCALE * policy.usual_scale(inputs), variance=policy.WEAKEST_VARIANCE
        )
        for latent in self.structure.latents:
            terms = [term for term, _ in kernel_terms(latent, np.arange(inputs))]
            limited = [(slot_of(term, "lengthscales"), 1) for term in terms if not period_of(term)]
            for slot, side in (*limited, (slot_of(latent, "variance"), -1)):
                if slot and slot.transform:
                    hints[slot.index] = Hint(centre=edge[slot.index], side=side)
        return hints

    def usual(self, scales: Sequence[Array | float]) -> list[list[Array]]:
        """Given objects start as given, unless sizing them from the data does better.

        :param scales: the lengthscales to try, in input sds.
        """
        if self.created == Created(True, True, True):
            return [self._sized(scale) for scale in scales]
        given = self._with_mean[0] if self.created.mean else self.given
        # Held values come from the first start, and it is the only one that keeps given ones.
        starts = [sized(self.structure, given, self.sizes, self.created)]
        if not self.created.kernel:
            scales = [*scales, *policy.FURTHER_SCALES]
        starts += [self._sized(scale) for scale in scales]
        if self.periods is not None:
            starts += [self._sized(scale, self.periods) for scale in scales]
        return starts

    def among(self, chosen: Array) -> list[Array]:
        """A start at which only the `chosen [B, D]` inputs count for much."""
        few = np.maximum(0.75 * np.sqrt(chosen.sum(1, keepdims=True)), 1.5)
        return self._sized(np.where(chosen, few, 3 * policy.usual_scale(chosen.shape[1]))[:, None])

    def afresh(self) -> list[list[Array]]:
        """For a fit that has lost to a linear model: a start that is nearly that model."""
        left = self._with_mean[1]
        counts = [
            output.functions.stop - output.functions.start for output in self.structure.outputs
        ]
        effects = np.repeat(np.abs(self.trend.slope), counts, 1) * left.lengthscales
        shares = np.nan_to_num(effects / np.linalg.norm(effects, axis=2, keepdims=True))
        # No input is ruled out: it may matter in a way that no line shows.
        scale = policy.STRAIGHT_SCALE / np.maximum(shares, 0.3 / effects.shape[2] ** 0.5)
        values = self._sized(scale, variance=policy.STRAIGHT_SCALE**2 / 4)
        noise = self.data.variance * np.repeat(self.trend.left, counts, 1)
        return [
            sized(
                self.structure,
                values,
                replace(left, variance=noise / policy.STARTING_NOISE),
                Created(likelihood=True),
            )
        ]

    def _sized(
        self, scale: Array | float, periods: Array | None = None, variance: float = 1.0
    ) -> list[Array]:
        values, left = self._with_mean
        capped = replace(left, variance=np.minimum(left.variance, self.data.variance))
        sizer = KernelSizer(
            sized(self.structure, values, capped, Created(likelihood=True)),
            self.trend.centre[:, 0],
            left.lengthscales[:, 0],
            periods,
        )
        sizer.size_latents(self.structure, variance * left.variance, left.lengthscales * scale)
        sizes = replace(left, variance=variance * left.variance).shortened(scale)
        seasonal = sizes.seasonal(self.structure, values)
        return [seasonal.get(slot, value) for slot, value in enumerate(sizer.values)]

"""Start and scale any mean function, from what its parameters do to it near the data."""

import numpy as np

from ...aliases import Array
from ...blueprints.tree import slots_of
from ...core.coordinates import Hint, Hints, whitening
from ...core.structure import Structure
from ...core.traced import Values
from ...data.inputs import spread
from ...numerics.linalg import T
from .terms import index_columns

# A mean is nearly always linear in its parameters, so further steps only mend rounding.
_NEWTON_STEPS = 3


class MeanProbe:
    """A mean at points scattered around the inducing points, which stand in for the rows."""

    def __init__(self, structure: Structure, values: Values, extent: Array) -> None:
        """:param extent: the inputs' sds `[B, D]`, for columns where the points do not differ."""
        self.structure, self.functions = structure, range(structure.functions)
        self.slots = [
            slot.index
            for slot in slots_of(structure.mean_node)
            if slot.trainable and not slot.transform
        ]
        Z = values[structure.inducing[0]]
        count = 32 + 2 * sum(values[slot][0].size for slot in self.slots) // structure.functions
        sd = spread(Z)
        reach = 0.3 * np.where(sd > 0, sd, extent)
        reach[:, index_columns(structure.kernel, structure.mean_node, Z.shape[2])] = 0
        draws = np.random.default_rng(0).normal(size=(count, Z.shape[2]))
        self.points = Z[:, np.linspace(0, Z.shape[1] - 1, count).round().astype(int)]
        self.points += draws * reach[:, None]

    def at(self, values: Values) -> Array:
        """The mean at the points, `[B, J, n]`."""
        return self.structure.mean(values, self.points, self.functions)[0]

    def effects(self, values: Values, sd: Array) -> dict[int, Array]:
        """By slot, each element's slope on the mean at each point, in `sd`s: `[B, size, J n]`."""
        B, n, D = self.points.shape
        # Each point is a problem of its own, as gradients are summed within a problem.
        mean_slots = {slot.index for slot in slots_of(self.structure.mean_node)}
        tiled = [
            np.repeat(value, n, 0) if i in mean_slots else value for i, value in enumerate(values)
        ]
        pull = self.structure.mean(tiled, self.points.reshape(-1, 1, D), self.functions)[1]
        scales = np.repeat(1 / (sd * np.sqrt(n)), n, 0)[..., None]
        pulls = [pull(scales * (np.array(self.functions) == j)[:, None]) for j in self.functions]
        return {
            slot: np.nan_to_num(np.concatenate([T(g[slot].reshape(B, n, -1)) for g in pulls], 2))
            for slot in self.slots
        }

    def hints(self, values: Values, sd: Array) -> Hints:
        return {slot: Hint(effect=effect) for slot, effect in self.effects(values, sd).items()}

    def fitted(self, values: Values, target: Array, sd: Array) -> list[Array]:
        """`values` with the mean as near to `target [B, J, n]` as least squares brings it."""
        values = list(values)

        def misfit(values: Values) -> Array:
            gaps = (target - self.at(values)) / (sd[..., None] * np.sqrt(target.shape[2]))
            return np.nan_to_num(gaps).reshape(len(gaps), -1, 1)

        if not self.slots:
            return values
        effect = np.concatenate(list(self.effects(values, sd).values()), 1)
        basis, ends = whitening(effect), np.cumsum([values[s][0].size for s in self.slots])
        for _ in range(_NEWTON_STEPS):
            gaps, moved = misfit(values), list(values)
            step = basis @ (T(basis) @ effect @ gaps)
            for slot, change in zip(self.slots, np.split(step, ends[:-1], 1)):
                moved[slot] = values[slot] + change.reshape(values[slot].shape)
            worse = np.sum(misfit(moved) ** 2 - gaps**2, (1, 2)) > 0
            for slot in self.slots:
                moved[slot][worse] = values[slot][worse]
            values = moved
        return values

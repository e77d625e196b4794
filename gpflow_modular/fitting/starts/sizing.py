"""Starting values and weak priors from the sizes of the data, for a batch of problems."""

from dataclasses import dataclass, replace

import numpy as np
from gpflow import functions, kernels, likelihoods
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood
from gpflow.quadrature import NDiagGHQuadrature

from ... import policy
from ...aliases import Array
from ...blueprints.build import sketch
from ...blueprints.internals import attributes
from ...blueprints.tree import Slot, free, positive, slots_of
from ...core.coordinates import Hint, Hints
from ...core.covariance import Sloped, Stationary
from ...core.kernels import SlopedMatern52
from ...core.structure import Structure
from ...core.traced import Values
from ...data.columns import Columns, pooled_by_group
from ...likelihoods.stock import family_of
from . import terms
from .seasons import seasonal_sizes
from .units import natural_units

# The lengthscales at which kernels of each family look alike.
LIKE_LENGTHSCALES = {
    kernels.SquaredExponential: 1.0,
    kernels.Matern52: 1.6,
    kernels.Matern32: 2.2,
    kernels.Matern12: 6.0,
}


@dataclass(frozen=True)
class Created:
    """Which parts the package made itself. Only those get weak priors."""

    kernel: bool = False
    mean: bool = False
    likelihood: bool = False


@dataclass(frozen=True)
class Sizes:
    """Each function's `level`, `variance` `[B, J]`, `lengthscales` `[B, J, D]`; `rows` `[B]`."""

    level: Array
    variance: Array
    lengthscales: Array
    rows: Array
    # For each input, the first that shares its lengthscale.
    groups: tuple[int, ...]
    # For a kernel with slopes: their prior sds `[B, J, D]`, and the inputs' means `[B, D]`.
    slopes: Array | None = None
    centre: Array | None = None

    @classmethod
    def of_rows(cls, parts: list[Likelihood], moments: "Moments", columns: Columns) -> "Sizes":
        """:param parts: each output's likelihood."""
        D = moments.mean.shape[1] - len(parts)
        by_output = [
            family_of(part).sizes(
                *(m[:, D + d] for m in (moments.mean, moments.var, moments.count))
            )
            for d, part in enumerate(parts)
        ]
        level, variance = (np.concatenate(column, 1) for column in zip(*by_output))
        # A category then adds as much to a distance as a number does.
        var = pooled_by_group(moments.var[:, None, :D], columns.groups, np.sum)
        sd = np.sqrt(np.where(var > 0, var, 1))
        return cls(
            level, variance, np.repeat(sd, level.shape[1], 1), moments.count[:, 0], columns.groups
        )

    def shortened(self, factor: Array | float) -> "Sizes":
        return replace(self, lengthscales=self.lengthscales * factor)

    def seasonal(self, structure: Structure, values: Values) -> dict[int, Array]:
        return seasonal_sizes(structure, values, self.variance, self.lengthscales, self.groups)


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of each column of `[X | Y]`, each `[B, D + outputs]`."""

    count: Array
    mean: Array
    var: Array

    @classmethod
    def of(cls, X: Array, Y: Array) -> "Moments":
        seen = ~np.isnan(Y)
        seen = np.concatenate([np.broadcast_to(seen.any(2, keepdims=True), X.shape), seen], 2)
        cells = np.concatenate([X, Y], 2)
        seen, cells = (np.ascontiguousarray(array.swapaxes(1, 2)) for array in (seen, cells))
        return cls._weighted(seen, cells, 0)

    def pooled(self) -> "Moments":
        return self._weighted(self.count.T[None], self.mean.T[None], self.var.T[None])

    @classmethod
    def _weighted(cls, weights: Array, cells: Array, variances: Array | int) -> "Moments":
        # Measured from one of the cells, so that a constant column has a variance of exactly 0.
        origin = np.nan_to_num(np.take_along_axis(cells, weights.argmax(2)[..., None], 2))
        cells, count = np.where(weights > 0, cells - origin, 0), weights.sum(2)
        mean = np.sum(weights * cells, 2) / np.maximum(count, 1)
        var = np.sum(weights * ((cells - mean[..., None]) ** 2 + variances), 2) / np.maximum(
            count, 1
        )
        return cls(count, origin[..., 0] + mean, var)


def default_kernel(
    inputs: int, cls: type = kernels.Matern52, active_dims: slice | Array = slice(None)
) -> Kernel:
    lengthscales = positive(np.ones(inputs)[active_dims])
    return sketch(cls, active_dims=active_dims, variance=positive(1.0), lengthscales=lengthscales)


def sloped_kernel(inputs: int) -> Kernel:
    held = {name: free(np.zeros(inputs), trainable=False) for name in ("slopes", "centre")}
    return sketch(SlopedMatern52, **attributes(default_kernel(inputs)), **held)


def default_mean(count: int) -> Function:
    return sketch(functions.Constant, c=free(np.zeros(count)))


def gaussian(variance: object) -> Likelihood:
    """A sketch of a Gaussian likelihood without GPflow's absolute floor, which has units."""
    return sketch(
        likelihoods.Gaussian,
        input_dim=None,
        latent_dim=None,
        observation_dim=None,
        quadrature=_QUADRATURE,
        variance_lower_bound=0.0,
        scale_lower_bound=0.0,
        variance=variance,
        scale=None,
    )


_QUADRATURE = object.__new__(NDiagGHQuadrature)
_QUADRATURE.dim, _QUADRATURE.n_gh = 1, 20


def sized(structure: Structure, values: Values, sizes: Sizes, which: Created) -> list[Array]:
    """`values` with the stationary kernels, constant mean and noise levels of `which` sized."""
    values = list(values)

    trainable = {slot.index for slot in slots_of(structure.tree) if slot.trainable}

    def put(index: int, new: Array) -> None:
        if index in trainable:
            terms.put(values, index, new)

    for q, covariance in enumerate(structure.covariances):
        if which.kernel and isinstance(covariance, Stationary):
            function = q % structure.functions
            put(covariance.variance, sizes.variance[:, function])
            # Latents beyond one for each function start at finer scales.
            finer = 2.0 ** -(q // structure.functions)
            put(
                covariance.lengthscales, finer * sizes.lengthscales[:, function][:, covariance.dims]
            )
        if which.kernel and isinstance(covariance, Sloped) and sizes.slopes is not None:
            values[covariance.slopes] = sizes.slopes[:, q % structure.functions]
            values[covariance.centre] = np.asarray(sizes.centre)
            put(
                covariance.variance,
                policy.CURVED_SHARE * sizes.variance[:, q % structure.functions],
            )
    for slot, size in sizes.seasonal(structure, values).items() if which.kernel else ():
        put(slot, size)
    if which.mean and structure.mean.slot is not None:
        put(structure.mean.slot, sizes.level)
    for function, slot, power in noise_slots(structure) if which.likelihood else []:
        put(slot, (policy.STARTING_NOISE * sizes.variance[:, function]) ** power)
    return values


def hints_for(
    structure: Structure,
    values: Values,
    sizes: Sizes,
    created: Created,
    targets: Array | None = None,
) -> Hints:
    """Natural units for all parameters; weak priors and a noise floor for the `created` ones.

    :param targets: the variances that the floor is a share of, if not those of `sizes`.
    """
    floors = policy.NOISE_FLOOR * (sizes.variance if targets is None else targets)
    sd = np.sqrt(sizes.variance)
    latent_sd = sd[:, np.arange(len(structure.latents)) % structure.functions]
    hints = natural_units(structure, values, sd, latent_sd, sizes.lengthscales[:, 0], sizes.rows)
    centres = sized(structure, values, sizes, created)
    for covariance in structure.covariances:
        if created.kernel and isinstance(covariance, Stationary):
            for slot in covariance.variance, covariance.lengthscales:
                hints[slot] = Hint(centre=centres[slot])
            if isinstance(covariance, Sloped):
                hints[covariance.variance] = replace(
                    hints[covariance.variance], width=policy.CURVED_WIDTH
                )
        if isinstance(covariance, Stationary) and len(set(sizes.groups)) < len(sizes.groups):
            slot, ties = covariance.lengthscales, np.array(sizes.groups)[covariance.dims]
            if values[slot][0].size == len(ties):
                hints[slot] = replace(hints.get(slot, Hint()), ties=tuple(ties))
    for slot, size in sizes.seasonal(structure, values).items():
        groups = sizes.groups if size.ndim > 1 else ()
        hints[slot] = Hint(centre=size, width=policy.SEASONAL_WIDTH, ties=groups)
    if created.mean and (slot := structure.mean.slot) is not None:
        hints[slot] = replace(hints[slot], centre=centres[slot], width=hints[slot].unit)
    for function, slot, power in noise_slots(structure) if created.likelihood else []:
        hints[slot] = replace(hints[slot], floor=floors[:, function] ** power)
    return hints


def noise_slots(structure: Structure) -> list[tuple[int, int, float]]:
    """The function, the slot and the power of the variance of each constant noise level."""
    return [
        (output.functions.start, slot.index, power)
        for output in structure.outputs
        if output.family.is_location
        for name, power in (("variance", 1.0), ("scale", 0.5))
        if isinstance(slot := getattr(output.likelihood, name, None), Slot)
    ]

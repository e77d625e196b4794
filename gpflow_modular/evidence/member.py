"""One output of one module, as a meta-GP sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gpflow import kernels
from scipy.linalg import block_diag

from .. import policy
from ..aliases import Array
from ..core.condense import Scatter
from ..core.covariance import Stationary, stationary_part
from ..core.site import Site
from ..core.structure import Output
from ..data.align import Alignment
from ..data.inputs import spread
from ..deviations.witness import SHAPES, Level, OwnKernel, Witness
from .module import FrozenModule

_SHAPES = {family: np.array(shape) for family, shape in SHAPES.items()}


@dataclass(frozen=True, eq=False)
class Member:
    """`alignment` maps the module's inputs onto the meta-GP's, if they differ."""

    module: FrozenModule
    output: Output
    alignment: Alignment | None
    # For each of the output's functions: one, or those of a frozen meta-GP with deviations.
    witnesses: tuple[tuple[Witness, ...], ...]

    @classmethod
    def of(cls, module: FrozenModule, d: int, alignment: Alignment | None) -> "Member":
        source = module.source
        output = source.structure.outputs[d]
        functions = range(output.functions.start, output.functions.stop)
        if source.deviations:
            by_function = [source.deviations[j].witnesses for j in functions]
        else:
            by_function = [
                (_witness(module, d, j),) if len(module.sites[j].y) else () for j in functions
            ]
        witnesses = tuple(tuple(w.aligned(alignment) for w in group) for group in by_function)
        return cls(module, output, alignment, witnesses)

    @property
    def rows(self) -> int:
        return max(sum(witness.rows for witness in group) for group in self.witnesses)

    @property
    def values(self) -> Sequence[Array]:
        return self.module.source.gp.values

    @property
    def white(self) -> float:
        return _white(self.module, self.output)

    def named(self, name: str) -> "Member":
        """With the witnesses of this name alone."""
        kept = (
            tuple(witness for witness in group if witness.name == name) for group in self.witnesses
        )
        return replace(self, witnesses=tuple(kept))

    def weighed(self, levels: Iterator[Level | None]) -> "Member":
        """With the next of these levels for each witness. Only the first function has any."""
        first = tuple(
            witness if level == witness.level else replace(witness, level=level)
            for witness, level in zip(self.witnesses[0], levels)
        )
        if first == self.witnesses[0]:
            return self
        return replace(self, witnesses=(first, *self.witnesses[1:]))


def _witness(module: FrozenModule, d: int, function: int) -> Witness:
    output, site = module.source.structure.outputs[d], module.sites[function]
    rows = module.rows[d] or policy.ROWS_A_POINT * len(site.Z)
    scatter, noise, learned = Scatter(*module.scatter[function].tolist()), None, False
    kernel, exact = _own_kernel(module, function)
    if (field := output.noise) is not None:
        values, white = module.source.gp.values, _white(module, output)
        if field.slot is not None and values[field.slot].size == 1:
            noise = np.full(len(site.Z), values[field.slot].item() + white)
            learned = module.learned_noise[d] and not white
        else:
            noise = (
                output.noise_at([value[None] for value in values], site.Z[None])[0][0, 0] + white
            )
        if learned and not scatter.noise:  # its residuals were not kept, so its level must do
            scatter = Scatter(0.0, noise[0], noise[0], max(rows - len(site.Z), (rows - 1) / 2))
    scatter = scatter if exact else scatter._replace(missed=0.0)
    facts = module.flat[d], module.moments[function], kernel, scatter, noise, learned
    witness = Witness(module.name, site, rows, *facts, output.family.is_poisson)
    hidden = module.input_sd is not None and scatter.noise
    return _with_slopes(witness, module, function) if hidden else witness


def _with_slopes(witness: Witness, module: FrozenModule, function: int) -> Witness:
    """With the slopes of the module's mean as evidence: a difference across each input."""
    assert module.input_sd is not None
    site, source, steps = witness.site, module.source, np.diag(module.input_sd)
    steps = steps[module.input_sd > 0]
    ends = site.centre + np.concatenate([steps, -steps])
    mean = source.structure.mean(source.prior.values, ends[None], [function])[0][0, 0]
    half = np.hstack([np.eye(len(steps)), -np.eye(len(steps))]) / 2
    root, rises = (witness.rows / witness.scatter.noise) ** 0.5, half @ mean
    R, y = block_diag(site.R, root * half), np.append(site.y, root * rises)
    variance = witness.moments[1] + rises @ rises
    return replace(
        witness,
        site=Site(np.vstack([site.Z, ends]), R, y),
        moments=np.array([witness.moments[0], variance]),
        kernel=witness.kernel._replace(variance=variance),
        scatter=witness.scatter._replace(missed=0.0),
        own_noise=None if witness.own_noise is None else np.resize(witness.own_noise, R.shape[1]),
    )


def _own_kernel(module: FrozenModule, function: int) -> tuple[OwnKernel, bool]:
    """A function's kernel and True if it is a usual one; else a stationary look-alike and False."""
    source, latent = module.source, function
    structure, values = source.structure, source.gp.values
    if structure.mixing is not None:
        latent = int(np.argmax(source.prior.W[0, function] ** 2 * source.prior.latent_variances[0]))
    covariance, variance = structure.covariances[latent], float(module.moments[function, 1])
    if not isinstance(covariance, Stationary):
        sd = spread(module.sites[function].Z)
        return OwnKernel(
            _SHAPES[kernels.Matern52], variance, 1 / np.where(sd > 0, sd, np.inf)
        ), False
    rates, exact = (
        np.zeros(source.columns.width),
        structure.mixing is None and type(covariance) is Stationary,
    )
    rates[covariance.dims] = 1 / values[covariance.lengthscales]
    variance = values[covariance.variance].item() if exact else variance
    return OwnKernel(
        _SHAPES[stationary_part(structure.latents[latent].cls)], variance, rates
    ), exact


def _white(module: FrozenModule, output: Output) -> float:
    source = module.source
    if not source.structure.has_white:
        return 0.0
    return source.prior.W[0, output.functions.start] ** 2 @ source.prior.white()[0]

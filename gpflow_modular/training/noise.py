"""A meta-GP's default likelihood, from those of its modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gpflow.likelihoods import Gaussian

from ..blueprint import Slot, attributes, free, holding, positive
from ..functions import LocalNoise
from ..inputs import Array, spread
from ..modules.evidence import Member
from .placement import cluster, nearest, stacked_inputs, standardise
from .sizing import gaussian

MOST_PATCHES = 128


class Patches(NamedTuple):
    """The arguments of `LocalNoise`."""

    centres: Array
    widths: Array
    rows: Array
    noise: Array


def default_likelihood(
    members: Sequence[Member], add_white: bool, patches: Patches | None = None
) -> tuple[Any, Patches | None]:
    """A sketch that is not trainable, and for Gaussian noise the patches behind it.

    :param add_white: whether the modules' `White` terms count as noise: the meta has none.
    :param patches: those of earlier members, which `members` then leaves out.
    """
    largest = max(members, key=lambda member: member.rows)
    gaussians = [member for member in members if type(member.output.likelihood) is Gaussian]
    if patches is None and 2 * sum(m.rows for m in gaussians) < sum(m.rows for m in members):
        return _averaged(
            [m for m in members if m.output.node.cls is largest.output.node.cls], largest
        ), None
    own, plain = [patches] if patches else [], {}
    for member in gaussians:
        white = _white(member) if add_white else 0.0
        if type(member.output.likelihood.variance) is LocalNoise:
            own.append(_inherited(member, white))
        else:
            plain[member] = white
    own += [_around_inducing(list(plain), list(plain.values()))] if plain else []
    patches = _fewer(Patches(*map(np.concatenate, zip(*own))))
    if np.ptp(patches.noise) <= 1e-12 * patches.noise.max():
        return gaussian(positive(patches.noise[0], trainable=False)), patches
    # A column that was constant in a module has no width of its own.
    extent = np.sqrt(spread(patches.centres) ** 2 + np.mean(patches.widths**2, 0))
    widths = np.maximum(patches.widths, 1e-3 * np.where(extent > 0, extent, 1e3))
    arrays = patches._replace(widths=widths)
    return gaussian(LocalNoise(*(free(array, trainable=False) for array in arrays))), patches


def _averaged(members: Sequence[Member], largest: Member) -> Any:
    """The largest module's likelihood, with each parameter averaged over rows."""
    changes = {}
    for name, slot in attributes(largest.output.likelihood).items():
        if isinstance(slot, Slot):
            slots = [(m, getattr(m.output.likelihood, name)) for m in members]
            own = [(m.values[s.index].mean(), m.rows) for m, s in slots if isinstance(s, Slot)]
            changes[slot.index] = np.array(
                np.average([v for v, _ in own], weights=[w for _, w in own])
            )
    gp = largest.module.source.gp.with_values(changes)
    return gp.sketch(holding(largest.output.node, range(len(gp.values))))


def _white(member: Member) -> float:
    source = member.module.source
    if not source.structure.has_white:
        return 0.0
    return source.prior.W[0, member.output.functions.start] ** 2 @ source.prior.white()[0]


def _inherited(member: Member, white: float) -> Patches:
    """The patches of a frozen meta-GP."""
    variance = member.output.likelihood.variance
    centres, widths, rows, noise = (
        member.values[getattr(variance, f).index] for f in Patches._fields
    )
    rows = rows * member.rows / rows.sum()
    return Patches(member.aligned(centres), member.aligned(widths), rows, noise + white)


def _around_inducing(members: Sequence[Member], white: Sequence[float]) -> Patches:
    """A patch at each inducing point of each module."""
    Z, sizes, sd = stacked_inputs([member.sites[0] for member in members])
    owner = np.repeat(np.arange(len(members)), sizes)
    # About the spacing of the points, so that neighbouring regions hardly blur into each other.
    spacing = np.minimum(
        2 * sizes ** (-1 / np.maximum(np.count_nonzero(sd, 1), 1)) + 3 / sizes, 0.7
    )
    rows = np.array([member.rows for member in members]) / sizes
    noise = np.concatenate([member.noise() for member in members]) + np.array(white)[owner]
    return Patches(Z, (sd * spacing[:, None])[owner], rows[owner], noise)


def _fewer(patches: Patches) -> Patches:
    """Join patches that are alike in place and in noise, keeping their moments."""
    if len(patches.rows) <= MOST_PATCHES:
        return patches
    order = np.lexsort((patches.noise, *patches.centres.T))
    centres, widths, rows, noise = (array[order] for array in patches)
    features = np.column_stack([centres, np.log(noise)])
    points = standardise(features, features[0], np.append(spread(centres), 1.0))[None]
    every = max(len(rows) // (16 * MOST_PATCHES), 1)
    means = cluster(points[:, ::every], rows[None, ::every], MOST_PATCHES, 0, steps=3)
    runs = np.array_split(points, len(rows) // 4096 + 1, 1)
    labels = np.unique(
        np.concatenate([nearest(run, means)[0] for run in runs]), return_inverse=True
    )[1]
    total = np.bincount(labels, rows)

    def average(columns: Array) -> Array:
        return (
            np.stack([np.bincount(labels, rows * column) for column in columns.T], 1)
            / total[:, None]
        )

    middle = centres[0] + average(centres - centres[0])
    width = np.sqrt(average(widths**2 + (centres - middle[labels]) ** 2))
    return Patches(middle, width, total, noise[0] + average(noise[:, None] - noise[0])[:, 0])

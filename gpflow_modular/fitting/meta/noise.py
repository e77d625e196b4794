"""A meta-GP's default likelihood, from those of its modules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gpflow.likelihoods import Gaussian, Likelihood

from ... import policy
from ...aliases import Array
from ...blueprints.internals import attributes
from ...blueprints.tree import Slot, Value, free, holding, parts_of, positive, slots_of
from ...core.functions import UNUSED_ROWS, LocalNoise, SiteNoise
from ...core.neighbours import Neighbourhood
from ...core.spec import Spec
from ...data.inputs import spread, standardise
from ...deviations.witness import Witness, neighbourhood
from ...evidence.member import Member
from ..placement import cluster, nearest, stacked_inputs
from ..starts.sizing import gaussian


class Patches(NamedTuple):
    """The arguments of `LocalNoise`."""

    centres: Array
    widths: Array
    rows: Array
    noise: Array


def default_likelihood(
    members: Sequence[Member],
    add_white: bool,
    earlier: Patches | None = None,
    *,
    deviating: bool = False,
    alike: float = 1e-12,
) -> Likelihood:
    """A sketch that is not trainable.

    :param add_white: whether the modules' `White` terms count as noise: the meta has none.
    :param earlier: the patches of earlier members, which `members` then leaves out.
    :param alike: the share by which noise levels may differ and still be given as one number.
    """
    largest = max(members, key=lambda member: member.rows)
    gaussians = [member for member in members if type(member.output.likelihood) is Gaussian]
    if earlier is None and 2 * sum(m.rows for m in gaussians) < sum(m.rows for m in members):
        return _averaged(
            [m for m in members if m.output.node.cls is largest.output.node.cls], largest
        )
    if deviating:
        near = _sites_near(members, add_white)
        rows, noise = near.mass, near.noise
    else:
        patches = _patches(gaussians, add_white, earlier)
        rows, noise = patches.rows, patches.noise
    if np.ptp(noise[rows > 0]) <= alike * noise.max():
        level = noise[0] + np.average(noise - noise[0], weights=rows)
        return gaussian(positive(level, trainable=False))
    if deviating:
        return gaussian(SiteNoise(Neighbourhood(*(Value(a, Slot(0, None, None)) for a in near))))
    return gaussian(_local_noise(_fewer(patches)))


def patches_in(likelihood: Likelihood, values: Sequence[Array]) -> Patches | None:
    """Those in use, if this likelihood with slots for parameters has a `LocalNoise`."""
    if type(variance := getattr(likelihood, "variance", None)) is not LocalNoise:
        return None
    whole = Patches(*(values[getattr(variance, field).index] for field in Patches._fields))
    return Patches(*(array[whole.rows > UNUSED_ROWS] for array in whole))


def patch_slots(gp: Spec) -> list[int]:
    """The slots of every `LocalNoise`."""
    nodes = [part for part in parts_of(gp.tree) if getattr(part, "cls", None) is LocalNoise]
    return [slot.index for node in nodes for slot in slots_of(node)]


def _sites_near(members: Sequence[Member], add_white: bool) -> Neighbourhood:
    pairs = []
    for member in members:
        white = (not add_white) * member.white
        for witness in member.witnesses[0]:
            noise = None if witness.noise is None else witness.noise - witness.blur - white
            pairs.append((witness, noise))
    return neighbourhood(*zip(*pairs))


def _patches(members: Sequence[Member], add_white: bool, earlier: Patches | None) -> Patches:
    pieces, plain = [earlier] if earlier else [], []
    for member in members:
        white = 0.0 if add_white else member.white
        if frozen := patches_in(member.output.likelihood, member.values):
            pieces.append(_inherited(frozen, member, member.white - white))
        else:
            plain += [(witness, white) for witness in member.witnesses[0]]
    pieces += [_around_inducing(*zip(*plain))] if plain else []
    return Patches(*map(np.concatenate, zip(*pieces)))


def _local_noise(patches: Patches) -> LocalNoise:
    """Always of one size, so that `fit` can assign to it and compiled functions follow."""
    # A column that was constant in a module has no width of its own.
    extent = np.sqrt(spread(patches.centres) ** 2 + np.mean(patches.widths**2, 0))
    widths = np.maximum(patches.widths, 1e-3 * np.where(extent > 0, extent, 1e3))
    places = np.arange(policy.MOST_PATCHES)
    centres, widths, rows, noise = (
        array[places % len(widths)] for array in patches._replace(widths=widths)
    )
    rows[len(patches.rows) :] = UNUSED_ROWS
    return LocalNoise(*(free(a, trainable=False) for a in (centres, widths, rows, noise)))


def _averaged(members: Sequence[Member], largest: Member) -> Likelihood:
    """The largest module's likelihood, with each parameter averaged over rows."""
    changes = {}
    for name, slot in attributes(largest.output.likelihood).items():
        if isinstance(slot, Slot):
            slots = [(m, getattr(m.output.likelihood, name)) for m in members]
            weighted = [(m.values[s.index].mean(), m.rows) for m, s in slots if isinstance(s, Slot)]
            changes[slot.index] = np.array(
                np.average([v for v, _ in weighted], weights=[w for _, w in weighted])
            )
    gp = largest.module.source.gp.with_values(changes)
    return gp.sketch(holding(largest.output.node, range(len(gp.values))))


def _inherited(patches: Patches, member: Member, white: float) -> Patches:
    """The patches of a frozen meta-GP."""
    centres, widths, rows, noise = patches
    rows = rows * member.rows / rows.sum()
    if member.alignment:
        centres, widths = member.alignment.points(centres), member.alignment.by_input(widths)
    return Patches(centres, widths, rows, noise + white)


def _around_inducing(witnesses: Sequence[Witness], white: Sequence[float]) -> Patches:
    """A patch at each inducing point of each site. `white` is taken off its noise."""
    Z, sizes, sd = stacked_inputs([witness.site for witness in witnesses])
    owner = np.repeat(np.arange(len(witnesses)), sizes)
    # About the spacing of the points, so that neighbouring regions hardly blur into each other.
    spacing = np.minimum(
        2 * sizes ** (-1 / np.maximum(np.count_nonzero(sd, 1), 1)) + 3 / sizes, 0.7
    )
    rows = np.array([witness.rows for witness in witnesses]) / sizes
    noise = np.concatenate([witness.noise for witness in witnesses]) - np.array(white)[owner]
    return Patches(Z, (sd * spacing[:, None])[owner], rows[owner], noise)


def _fewer(patches: Patches) -> Patches:
    """Join patches that are alike in place and in noise, keeping their moments."""
    if len(patches.rows) <= policy.MOST_PATCHES:
        return patches
    order = np.lexsort((patches.noise, *patches.centres.T))
    centres, widths, rows, noise = (array[order] for array in patches)
    features = np.column_stack([centres, np.log(noise)])
    points = standardise(features, features[0], np.append(spread(centres), 1.0))[None]
    every = max(len(rows) // (16 * policy.MOST_PATCHES), 1)
    means = cluster(points[:, ::every], rows[None, ::every], policy.MOST_PATCHES, 0, steps=3)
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

"""The kernel, mean and likelihood that a meta-GP takes from its modules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from gpflow import functions, kernels
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ...blueprints.tree import POSITIVE, Node, Slot, Tree, map_slots, slots_of
from ...core.covariance import PROFILES, stationary_part
from ...core.kernels import SlopedMatern52, mixed
from ...core.seasonal import Seasonal, seasonal_sketch
from ...data.columns import Columns
from ...errors import IncompatibleModulesError, listing
from ...evidence.evidence import Evidence
from ...evidence.member import Member
from ...likelihoods import HeterogeneousLikelihood
from ...likelihoods.family import function_count
from ...likelihoods.heterogeneous import declared_outputs, output_likelihoods
from ..starts.sizing import Sizes, default_kernel, default_mean, sloped_kernel
from ..widen import copy_of
from .noise import default_likelihood


def outputs_and_likelihood(
    evidence: Evidence, given: Likelihood | None, add_white: bool
) -> tuple[tuple[str, ...], Likelihood, tuple[str, ...]]:
    """The outputs in order, their likelihood, and the outputs for which that is a default.

    A likelihood with names may leave out outputs of the modules, and may add new ones.
    """
    names = declared_outputs(given)
    evidence.check_names(names or ())
    if given is not None and names is None:
        parts = output_likelihoods(given, len(evidence.members))
        if len(parts) != len(evidence.members):
            raise IncompatibleModulesError(
                f"likelihood has {len(parts)} output(s), but the modules have "
                f"{listing(evidence.members)}. To add an output, give a dict by output name."
            )
        names = tuple(evidence.members)
    by_name = dict(zip(names or (), output_likelihoods(given, len(names)) if names else []))
    for name, part in by_name.items():
        evidence.check_likelihood(name, part, "the likelihood given")
    if missing := [name for name in evidence.members if name not in by_name]:
        defaults = {name: default_likelihood(evidence.members[name], add_white) for name in missing}
        parts_ = {name: by_name.get(name) or defaults[name] for name in evidence.members} | by_name
        return tuple(parts_), joined(parts_), tuple(defaults)
    return tuple(by_name), given, ()


def joined(parts: dict[str, Likelihood]) -> Likelihood:
    return HeterogeneousLikelihood(parts) if len(parts) > 1 else next(iter(parts.values()))


def functions_of(
    evidence: Evidence, outputs: Sequence[str], likelihoods: Sequence[Likelihood]
) -> list[tuple[list[Member], int]]:
    """For each function: the members that speak of it, and its place within their output."""
    return [
        (evidence.members.get(name, []), offset)
        for name, likelihood in zip(outputs, likelihoods)
        for offset in range(function_count(likelihood))
    ]


def kernel_for(
    by_function: Sequence[tuple[list[Member], int]],
    sizes: Sizes,
    columns: Columns,
    latents: int | None,
    form: Kernel | None = None,
) -> tuple[Kernel, list[int]]:
    """A sketch of the kernel, and which of its latents are copies that need no sizing.

    With several functions, each starts with a latent of its own: sharing is for `fit` to find.
    """
    count, inputs = latents or len(by_function), columns.width
    sketches = [
        (copy_of(form), False)
        if form
        else _latent(*by_function[q % len(by_function)], columns)
        if q < len(by_function)
        else (default_kernel(inputs), False)
        for q in range(count)
    ]
    copies = [q for q, (_, copied) in enumerate(sketches) if copied]
    if len(by_function) == count == 1:
        return sketches[0][0], copies
    loadings = np.eye(len(by_function), count)
    if count != len(by_function):  # any start will do that is nowhere zero and has full rank
        loadings += 0.3 * np.cos(1 + np.outer(np.arange(len(by_function)), 1 + np.arange(count)))
    sd = np.sqrt(sizes.variance[0])
    W = loadings * sd[:, None] / sd[np.arange(count) % len(by_function)]
    return mixed([kernel for kernel, _ in sketches], W), copies


def mean_for(by_function: Sequence[tuple[list[Member], int]]) -> tuple[Function, bool]:
    """A sketch of the mean, and whether it is a copy that needs no sizing."""
    members = [member for group, _ in by_function for member in group]
    nodes = [member.module.source.structure.mean_node for member in members]
    if all(group for group, _ in by_function) and all(node.cls is functions.Zero for node in nodes):
        return functions.Zero(len(by_function)), True
    single = len(by_function) == 1 and all(len(member.module.sites) == 1 for member in members)
    agreed = _agreed(members, nodes) if single else None
    if agreed and (agreed.is_set or nodes[0].cls is not functions.Constant):
        return agreed.sketch, True
    return default_mean(len(by_function)), False


def _latent(members: list[Member], offset: int, columns: Columns) -> tuple[Kernel, bool]:
    inputs = columns.width
    structures = [member.module.source.structure for member in members]
    nodes = [
        _smooth(s.latents[m.output.functions.start + offset])
        for m, s in zip(members, structures)
        if s.mixing is None
    ]
    # A module's seasonal kernel is sized for its own short span, so only the periods are taken.
    seasonal = [node for node in nodes if node.cls is Seasonal and _is_learned(node)]
    if len(times := {node["column"] for node in seasonal}) == 1:
        return seasonal_sketch(sum({node["periods"] for node in seasonal}, ()), *times), False
    if not nodes or len(nodes) < len(members):
        return default_kernel(inputs), False
    if (agreed := _agreed(members, nodes)) and (
        agreed.is_set or stationary_part(nodes[0].cls) not in PROFILES
    ):
        return agreed.sketch, True
    families = {node.cls for node in nodes}
    sees_all = not agreed or len(np.arange(inputs)[agreed.sketch.active_dims]) == inputs
    if (columns.is_study or SlopedMatern52 in families) and sees_all:
        return sloped_kernel(inputs), False
    if len(families) > 1 or nodes[0].cls not in PROFILES:
        return default_kernel(inputs), False
    dims = agreed.sketch.active_dims if agreed else slice(None)
    return default_kernel(inputs, nodes[0].cls, dims), False


def _is_learned(node: Node) -> bool:
    return any(slot.trainable for slot in slots_of(node))


class _Agreed(NamedTuple):
    """The largest module's kernel or mean, with the settings that all modules gave theirs."""

    sketch: Kernel | Function
    # Whether they all have its values too, or all held, bounded or put a prior on any of them.
    is_set: bool


def _agreed(members: Sequence[Member], nodes: Sequence[Node]) -> _Agreed | None:
    """None unless the members' objects have one form."""
    pairs = list(zip(members, nodes))
    in_order = [(member, node) for member, node in pairs if not member.alignment]
    if not in_order or len({_form(node)[0] for node in nodes}) > 1:
        return None
    largest, largest_node = max(in_order, key=lambda pair: (pair[0].rows, pair[0].module.elbo))
    settled, equal, is_set = {}, True, False
    for place, slot in enumerate(_form(largest_node)[1]):
        by_member = [(member.values, _form(node)[1][place]) for member, node in pairs]
        same = all(np.array_equal(v[s.index], largest.values[slot.index]) for v, s in by_member)
        # A value for each column means something else in another order.
        same &= len(in_order) == len(pairs) or largest.values[slot.index].size == 1
        plain = _plain(slot)
        if len({(s.transform, s.prior, s.prior_on) for _, s in by_member}) > 1:
            slot = replace(plain, trainable=slot.trainable)
        held = same and not any(s.trainable for _, s in by_member)
        settled[slot.index] = replace(slot, trainable=plain.trainable and not held)
        equal, is_set = equal and same, is_set or settled[slot.index] != plain
    tree = map_slots(largest_node, lambda slot: settled[slot.index])
    return _Agreed(largest.module.source.gp.sketch(tree), equal or is_set)


def _plain(slot: Slot) -> Slot:
    """A parameter without the user's settings."""
    return Slot(slot.index, slot.transform and POSITIVE, None if slot.trainable is None else True)


@lru_cache(maxsize=256)
def _form(node: Node) -> tuple[Tree, tuple[Slot, ...]]:
    """A node without its settings and its place in a larger tree, and its slots as they are."""
    slots = slots_of(node)
    return map_slots(node, lambda slot: Slot(slots.index(slot))), slots


@lru_cache(maxsize=256)
def _smooth(node: Node) -> Node:
    """A kernel without its `White` terms, which go to the noise."""
    if node.cls is not kernels.Sum:
        return node
    parts = tuple(part for part in node["kernels"]["items"] if part.cls is not kernels.White)
    if len(parts) < 2:
        return parts[0] if parts else node
    fields = dict(node.fields) | {"kernels": Node(list, (("items", parts),))}
    return Node(node.cls, tuple(fields.items()))

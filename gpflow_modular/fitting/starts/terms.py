"""Walk a kernel term by term, and size each term for the input columns that it sees."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from gpflow import functions, kernels
from gpflow.kernels.categorical import Categorical

from ... import policy
from ...aliases import Array
from ...blueprints.build import bind
from ...blueprints.tree import Node, Slot, Tree, parts_of
from ...core.structure import Structure
from ...errors import UnsupportedModelError

# These read the last of their columns as a whole number.
_INDEXED = kernels.Coregion, Categorical


def slot_of(node: Node, name: str) -> Slot | None:
    """A term's parameter of this name, if it has one and that may be trained."""
    slot = dict(node.fields).get(name)
    return slot if isinstance(slot, Slot) and slot.trainable else None


def inner(node: Node, kind: type) -> list[Node]:
    """The objects of this kind that a term holds, directly or in a list."""

    def found(tree: Tree) -> list[Node]:
        if isinstance(tree, Node) and tree.cls is list:
            tree = tree["items"]
        if isinstance(tree, tuple):
            return [term for part in tree for term in found(part)]
        return [tree] if isinstance(tree, Node) and issubclass(tree.cls, kind) else []

    return found(tuple(part for _, part in node.fields))


def active(kernel: Node, columns: Array) -> Array:
    """Those of `columns` that a kernel acts on."""
    if issubclass(kernel.cls, kernels.Periodic):
        return columns  # its base kernel picks them
    dims = bind(dict(kernel.fields).get("active_dims", slice(None)))
    try:
        return columns[dims]
    except IndexError:
        raise UnsupportedModelError(
            f"The kernel's active_dims {dims} reach past the {len(columns)} input column(s)."
        ) from None


def kernel_terms(kernel: Node, columns: Array) -> Iterator[tuple[Node, Array]]:
    """A kernel and every kernel inside it, each with the columns that it acts on."""
    dims = active(kernel, columns)
    parts = inner(kernel, kernels.Kernel)
    yield kernel, active(parts[0], dims) if issubclass(kernel.cls, kernels.Periodic) else dims
    for part in parts:
        yield from kernel_terms(part, dims)


def index_columns(kernel: Node | None, mean: Node | None, inputs: int) -> list[int]:
    """The columns that a kernel or mean reads as whole numbers, such as a `Coregion`'s task."""
    terms = kernel_terms(kernel, np.arange(inputs)) if kernel else ()
    indexed = {int(columns[-1]) for node, columns in terms if issubclass(node.cls, _INDEXED)}
    means = (node.cls for node in parts_of(mean) if isinstance(node, Node))
    if any(issubclass(cls, functions.SwitchedFunction) for cls in means):
        indexed.add(inputs - 1)
    return sorted(indexed)


def period_of(kernel: Node) -> Slot | None:
    return slot_of(kernel, "lengthscales" if issubclass(kernel.cls, kernels.Cosine) else "period")


def cyclic_terms(structure: Structure, inputs: int) -> list[tuple[Slot, Array]]:
    """Each period that may be trained, with the columns that it acts on."""
    terms = (
        term for latent in structure.latents for term in kernel_terms(latent, np.arange(inputs))
    )
    return list({slot: dims for node, dims in terms if (slot := period_of(node))}.items())


def put(values: list[Array], index: int, new: Array) -> None:
    """Set a slot from `new [B, ·]`, or from its mean if the slot has another number of elements."""
    new, old = new.reshape(len(new), -1), values[index]
    if new.shape[1] != old[0].size:
        new = np.repeat(new.mean(1, keepdims=True), old[0].size, 1)
    values[index] = new.reshape(old.shape)


@dataclass
class KernelSizer:
    """Sets the trainable parameters in `values`, so that a kernel has about a given size.

    Parameters are known by GPflow's names for them, so subclasses and wrappers are sized too.
    """

    values: list[Array]
    # The inputs' means and sds, `[B, D]`.
    centre: Array
    sd: Array
    # The periods `[B, terms, D]` to hand out, or None to keep them as they are.
    periods: Array | None = None
    _cycles: list[Slot] = field(default_factory=list)

    def size_latents(self, structure: Structure, variance: Array, lengths: Array) -> None:
        """:param variance: each function's, `[B, J]`, and `lengths` its own, `[B, J, D]`."""
        for q, latent in enumerate(structure.latents):
            # Latents beyond one for each function start at finer scales.
            turn, function = divmod(q, structure.functions)
            self.size(
                latent,
                np.arange(self.sd.shape[1]),
                variance[:, function],
                lengths[:, function] / 2**turn,
            )

    def size(self, kernel: Node, columns: Array, variance: Array, lengths: Array) -> None:
        """:param variance: `[B]`; `lengths`, `[B, D]`, are the lengthscales for all inputs."""
        dims, parts = active(kernel, columns), inner(kernel, kernels.Kernel)
        squares = (self.centre**2 + self.sd**2)[:, dims] * len(dims)
        new = {"variance": variance, "lengthscales": lengths[:, dims]}
        shares = [variance] * len(parts)
        if issubclass(kernel.cls, kernels.Periodic):
            # Its base kernel measures phases, which have no units.
            dims, lengths = active(parts[0], dims), np.clip(lengths / self.sd, 0.5, None)
        elif issubclass(kernel.cls, kernels.Polynomial):
            half = variance ** (1 / bind(kernel["degree"])) / 2
            new = {"offset": half, "variance": half[:, None] / squares}
        elif issubclass(kernel.cls, kernels.Linear):
            new["variance"] = variance[:, None] / squares
        elif issubclass(kernel.cls, kernels.ArcCosine):
            new |= {"weight_variances": 1 / squares, "bias_variance": np.ones_like(variance)}
        elif issubclass(kernel.cls, kernels.Coregion):
            self._size_tasks(kernel, variance)
        elif issubclass(kernel.cls, kernels.ChangePoints):
            places = np.linspace(-1.5, 1.5, len(parts) + 1)[1:-1]
            first = self.centre[:, dims[:1]], self.sd[:, dims[:1]]
            new = {"locations": first[0] + first[1] * places, "steepness": 5 / first[1]}
        elif issubclass(kernel.cls, kernels.Product):
            carrier = next((part for part in parts if _has_scale(part)), None)
            shares = [variance if part is carrier else np.ones_like(variance) for part in parts]
        elif issubclass(kernel.cls, kernels.Sum):
            weights = [policy.WHITE_SHARE if issubclass(p.cls, kernels.White) else 1 for p in parts]
            shares = [variance * weight / sum(weights) for weight in weights]
        for name, value in new.items():
            if (slot := slot_of(kernel, name)) and (
                slot != period_of(kernel) or self.periods is None
            ):
                put(self.values, slot.index, value)
        if (slot := period_of(kernel)) and self.periods is not None:
            self._size_period(slot, dims)
        alike: list[tuple[type, list[int]]] = []
        for part, share in zip(parts, shares):
            seen = columns if issubclass(kernel.cls, kernels.Periodic) else dims
            # Terms of a sum that started alike would stay alike.
            alike.append((part.cls, active(part, seen).tolist()))
            twins = alike.count(alike[-1]) - 1 if issubclass(kernel.cls, kernels.Sum) else 0
            self.size(part, seen, share, lengths * 4.0**twins)

    def _size_tasks(self, kernel: Node, variance: Array) -> None:
        if kappa := slot_of(kernel, "kappa"):
            put(self.values, kappa.index, variance / 2)
        if slot := slot_of(kernel, "W"):
            # Tasks start alike, and each further column of `W` starts small and different.
            tasks, rank = self.values[slot.index].shape[1:]
            pattern = np.cos(np.pi * np.outer(np.arange(tasks) + 0.5, range(rank)) / tasks)
            pattern[:, 1:] *= 0.3
            put(self.values, slot.index, np.sqrt(variance / 2)[:, None, None] * pattern)

    def _size_period(self, slot: Slot, columns: Array) -> None:
        assert self.periods is not None
        self._cycles += [] if slot in self._cycles else [slot]
        periods = self.periods[:, self._cycles.index(slot)][:, columns]
        put(self.values, slot.index, np.where(np.isnan(periods), 4 * self.sd[:, columns], periods))


def _has_scale(kernel: Node) -> bool:
    scaled = any(slot_of(kernel, name) for name in ("variance", "kappa"))
    return scaled or any(map(_has_scale, inner(kernel, kernels.Kernel)))

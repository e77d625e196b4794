"""The parts of a tree, and ways to walk and change one."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from ..aliases import Array

Tree: TypeAlias = Any

TFP_CLASSES = (tfp.distributions.Distribution, tfp.bijectors.Bijector)


@dataclass(frozen=True, eq=False)
class Node:
    """An object: its class, and its attributes or constructor arguments."""

    cls: type
    fields: tuple[tuple[str, Tree], ...] = ()

    def __getitem__(self, name: str) -> Tree:
        return dict(self.fields)[name]

    @cached_property
    def _key(self) -> tuple[int, tuple[object, ...]]:
        # As class labels, 0, 0.0 and False differ, though Python calls them equal.
        kinds = tuple(tuple(map(type, part)) for _, part in self.fields if isinstance(part, tuple))
        return hash((self.cls, self.fields)), (self.cls, self.fields, kinds)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Node) and self._key == other._key)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Node, (self.cls, self.fields)  # a hash does not hold in another process


@dataclass(frozen=True)
class Slot:
    """The place of a parameter's array. `trainable` is None for a plain tensor or number.

    `paused` marks a trainable parameter that the package holds still for one fit. A module has
    none of those, so there `trainable` is what the user set.
    """

    index: int
    transform: Node | None = None
    trainable: bool | None = True
    prior: Node | None = None
    prior_on: Literal["constrained", "unconstrained"] = "constrained"
    paused: bool = False


@dataclass(frozen=True)
class Fixed:
    """An array that is part of the structure, such as `active_dims`."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True, eq=False)
class Opaque:
    """A private copy of an attribute that has no other description. It cannot be saved."""

    value: object


@dataclass(eq=False)
class Value:
    """A stand-in for a `gpflow.Parameter` that costs microseconds, not milliseconds, to make."""

    array: Array
    slot: Slot


POSITIVE = Node(tfp.bijectors.Exp)


def free(array: ArrayLike, trainable: bool = True) -> Value:
    return Value(np.asarray(array, float), Slot(0, None, trainable))


def positive(array: ArrayLike, trainable: bool = True) -> Value:
    return Value(np.asarray(array, float), Slot(0, POSITIVE, trainable))


def map_slots(tree: Tree, change: Callable[[Slot], Slot]) -> Tree:
    if isinstance(tree, Node):
        return Node(tree.cls, tuple((name, map_slots(part, change)) for name, part in tree.fields))
    if isinstance(tree, tuple):
        return tuple(map_slots(part, change) for part in tree)
    return change(tree) if isinstance(tree, Slot) else tree


def holding(tree: Tree, slots: Container[int]) -> Tree:
    """The tree with these slots paused: not trainable in this fit."""

    def pause(slot: Slot) -> Slot:
        wanted = slot.trainable and slot.index in slots
        return replace(slot, trainable=False, paused=True) if wanted else slot

    return map_slots(tree, pause)


@lru_cache(maxsize=256)
def as_kept(tree: Tree) -> Tree:
    """The tree as a module keeps it: with the user's priors, bounds and `trainable`."""

    def settle(slot: Slot) -> Slot:
        slot = replace(slot, trainable=True, paused=False) if slot.paused else slot
        # One spelling of "above 0" lets the same kernel from two sources have the same tree.
        return replace(slot, transform=POSITIVE) if is_just_positive(slot) else slot

    return map_slots(tree, settle)


def is_just_positive(slot: Slot) -> bool:
    """Whether the transform says "above 0" and no more: no bound, and no prior depends on it."""
    transform = slot.transform
    return (
        transform is not None
        and transform.cls in (tfp.bijectors.Softplus, tfp.bijectors.Exp)
        and all(part is None for _, part in transform.fields)
        and not (slot.prior and slot.prior_on == "unconstrained")
    )


def parts_of(tree: Tree) -> Iterator[Tree]:
    """The tree and everything below it."""
    yield tree
    below = [part for _, part in tree.fields] if isinstance(tree, Node) else tree
    if isinstance(tree, Node | tuple):
        for part in below:
            yield from parts_of(part)


def holds(tree: Tree, cls: type) -> bool:
    """Whether an instance of this class is anywhere in the tree."""
    return any(isinstance(part, Node) and issubclass(part.cls, cls) for part in parts_of(tree))


def slots_of(tree: Tree) -> tuple[Slot, ...]:
    return tuple(dict.fromkeys(part for part in parts_of(tree) if isinstance(part, Slot)))

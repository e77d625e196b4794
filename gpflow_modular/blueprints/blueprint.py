"""A tree with its arrays."""

from collections.abc import Container, Mapping
from typing import Any, Self

import tensorflow as tf

from ..aliases import Array
from .build import bind, parameter
from .tree import Tree, Value, holding


class Blueprint:
    """Never changed once made."""

    def __init__(self, tree: Tree, values: tuple[Array, ...]) -> None:
        self.tree, self.values = tree, values

    def sketch(self, part: Tree) -> Any:
        """A part of the tree with `Value`s for parameters: to edit and describe again."""
        return bind(part, lambda slot: Value(self.values[slot.index], slot))

    def constants(self, part: Tree) -> Any:
        """A part of the tree with tensors for parameters: to compute with."""
        return bind(part, lambda slot: tf.constant(self.values[slot.index]))

    def build(self, part: Tree) -> Any:
        """A part of the tree as ordinary GPflow objects."""
        return bind(part, lambda slot: parameter(slot, self.values[slot.index]))

    def with_values(self, changes: Mapping[int, Array]) -> Self:
        return type(self)(self.tree, tuple(changes.get(i, v) for i, v in enumerate(self.values)))

    def holding(self, slots: Container[int]) -> Self:
        """With these slots paused: not trainable in this fit."""
        return type(self)(holding(self.tree, slots), self.values)

"""GPflow objects without variables: a hashable tree of classes, and the arrays that fill it.

Modules hold their kernel, mean and likelihood this way, files store it, and training varies the
arrays alone. Equal trees share their traced TensorFlow functions.
"""

import copy
import inspect
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, TypeAlias

import gpflow
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow.likelihoods import HeteroskedasticTFPConditional
from gpflow.quadrature import NDiagGHQuadrature

from .inputs import Array

Tree: TypeAlias = Any

_TFP = (tfp.distributions.Distribution, tfp.bijectors.Bijector)
_TFP_SWITCHES = {"name", "validate_args", "allow_nan_stats", "parameters", "kwargs_split_fn"}
# The parameters of stock kernels and means that the engine reads itself. GPflow lets plain numbers
# stand in for them.
_READ_DIRECTLY = {"variance", "lengthscales", "W", "c", "A", "b"}


@dataclass(frozen=True, eq=False)
class Node:
    """An object: its class, and its attributes or constructor arguments."""

    cls: type
    fields: tuple[tuple[str, Tree], ...] = ()

    def __getitem__(self, name: str) -> Tree:
        return dict(self.fields)[name]

    @cached_property
    def _key(self) -> tuple[int, Any]:
        # As class labels, 0, 0.0 and False differ, though Python calls them equal.
        kinds = tuple(tuple(map(type, part)) for _, part in self.fields if isinstance(part, tuple))
        return hash((self.cls, self.fields)), (self.cls, self.fields, kinds)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Node) and self._key == other._key)

    def __reduce__(self) -> Any:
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
    prior_on: str = "constrained"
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

    value: Any


@dataclass(eq=False)
class Value:
    """A stand-in for a `gpflow.Parameter` that costs microseconds, not milliseconds, to make."""

    array: Array
    slot: Slot


POSITIVE = Node(tfp.bijectors.Exp)


def free(array: Any, trainable: bool = True) -> Value:
    return Value(np.asarray(array, float), Slot(0, None, trainable))


def positive(array: Any, trainable: bool = True) -> Value:
    return Value(np.asarray(array, float), Slot(0, POSITIVE, trainable))


def sketch(cls: Any, **attributes: Any) -> Any:
    """An instance of a GPflow class with these attributes, made without its constructor."""
    instance = cls.__new__(cls)
    # A scope's name may not start with an underscore, as a private class's would.
    tf.Module.__init__(instance, "private" if cls.__name__.startswith("_") else None)
    for name, value in attributes.items():
        setattr(instance, name, value)
    return instance


@dataclass(frozen=True, eq=False)
class Blueprint:
    tree: Tree
    values: tuple[Array, ...]

    def sketch(self, part: Tree) -> Any:
        """A part of the tree with `Value`s for parameters: to edit and describe again."""
        return bind(part, lambda slot: Value(self.values[slot.index], slot))

    def constants(self, part: Tree) -> Any:
        """A part of the tree with tensors for parameters: to compute with."""
        return bind(part, lambda slot: tf.constant(self.values[slot.index]))

    def build(self, part: Tree) -> Any:
        """A part of the tree as ordinary GPflow objects."""
        return bind(part, lambda slot: _parameter(slot, self.values[slot.index]))

    def plain_tree(self) -> Tree:
        """The tree as a module keeps it: with the user's priors, bounds and `trainable`."""
        return _plain(self.tree)

    def with_values(self, changes: Mapping[int, Array]) -> "Blueprint":
        return Blueprint(self.tree, tuple(changes.get(i, v) for i, v in enumerate(self.values)))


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
def _plain(tree: Tree) -> Tree:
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


def inherits(thing: object, bases: type | tuple[type, ...], *methods: str) -> bool:
    """Whether `thing` is one of `bases` and overrides none of these methods: by default, of all.

    `isinstance` is too weak a test for a fast path, since a subclass may compute something else.
    """
    cls: type = type(thing)
    return _inherits(cls, bases if isinstance(bases, tuple) else (bases,), methods)


@lru_cache(maxsize=1024)
def _inherits(cls: type, bases: tuple[type, ...], methods: tuple[str, ...]) -> bool:
    def overrides(base: type, name: str) -> bool:
        own, stock = (inspect.getattr_static(holder, name, None) for holder in (cls, base))
        return own is not stock and (callable(stock) or isinstance(stock, property))

    return any(
        issubclass(cls, base)
        and not any(overrides(base, name) for name in methods or set(dir(base)) - {"__init__"})
        for base in bases
    )


def describe(thing: Any, sources: list[Any] | None = None) -> Blueprint:
    """The blueprint of GPflow objects or sketches. `sources` receives what fills each slot."""
    slots: dict[int, Slot] = {}
    values: list[Array] = []
    sources = [] if sources is None else sources

    def place(item: Any) -> Slot:
        if id(item) not in slots:
            if isinstance(item, Value):
                slot, array = item.slot, item.array
            elif isinstance(item, tfp.util.TransformedVariable):  # as every Parameter is
                transform, variable = item.bijector, item.pretransformed_input
                transform = None if isinstance(transform, tfp.bijectors.Identity) else transform
                slot = Slot(0, walk(transform, True), variable.trainable)
                if isinstance(item, gpflow.Parameter):
                    slot = replace(slot, prior=walk(item.prior, True), prior_on=item.prior_on.value)
                array = (item if transform else variable).numpy()
            else:
                slot, array = Slot(0, None, getattr(item, "trainable", None)), item.numpy()
            slots[id(item)] = replace(slot, index=len(values))
            values.append(np.array(array, float))
            sources.append(item)
        return slots[id(item)]

    def walk(item: Any, fixed: bool = False) -> Tree:
        tensor = isinstance(item, tf.Tensor | tf.Variable | tfp.util.DeferredTensor)
        if isinstance(item, Value) or (tensor and item.dtype.is_floating and not fixed):
            return place(item)
        if tensor or isinstance(item, np.ndarray):
            array = np.asarray(item)
            array = array.astype(float) if array.dtype.kind == "f" else array
            return Fixed(array.dtype.str, array.shape, array.tobytes())
        if isinstance(item, np.generic) and not fixed:
            return item.item()
        if isinstance(item, np.generic | float) and fixed:  # TFP takes its dtype from these
            return walk(np.asarray(item))
        if isinstance(item, tuple):
            return tuple(walk(part, fixed) for part in item)
        if (state := _state(item)) is not None:
            fixed = fixed or isinstance(item, _TFP)
            cls = (
                list
                if isinstance(item, list)
                else dict
                if isinstance(item, Mapping)
                else type(item)
            )
            return Node(cls, tuple((name, walk(part, fixed)) for name, part in state.items()))
        return item if isinstance(item, Hashable) else Opaque(copy.deepcopy(item))

    tree = walk(thing)
    return Blueprint(tree, tuple(values))


def bind(tree: Tree, fill: Callable[[Slot], Any] = lambda slot: slot) -> Any:
    """Objects from a tree, with `fill(slot)` for each parameter. Tied parameters stay tied."""
    filled: dict[int, Any] = {}

    def make(item: Tree) -> Any:
        if isinstance(item, Slot):
            if item.index not in filled:
                filled[item.index] = fill(item)
            return filled[item.index]
        if isinstance(item, Fixed):
            return np.frombuffer(item.data, item.dtype).reshape(item.shape).copy()
        if isinstance(item, tuple):
            return tuple(map(make, item))
        if not isinstance(item, Node):
            return item.value if isinstance(item, Opaque) else item
        fields = {name: make(part) for name, part in item.fields}
        if item.cls is list:
            return list(fields["items"])
        if item.cls is slice:
            return slice(*fields["items"])
        if item.cls is dict:
            return fields
        if item.cls is NDiagGHQuadrature:
            return quadrature(**fields)
        if (
            issubclass(item.cls, (*_TFP, NDiagGHQuadrature))
            or item.cls is HeteroskedasticTFPConditional
        ):
            with tf.init_scope():
                return item.cls(**fields)
        return sketch(item.cls, **fields)

    return make(tree)


@lru_cache(maxsize=64)
def quadrature(dim: int, n_gh: int) -> NDiagGHQuadrature:
    """GPflow's Gauss-Hermite grid in float64, whatever its `default_float` is."""
    with tf.init_scope():
        grid = NDiagGHQuadrature(dim, n_gh)
        grid.Z, grid.dZ = tf.cast(grid.Z, tf.float64), tf.cast(grid.dZ, tf.float64)
    return grid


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


def attributes(module: tf.Module) -> dict[str, Any]:
    """A module's own attributes, without TensorFlow's bookkeeping."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in ("_name", "_name_scope") and not name.startswith("_self_")
    }


def _state(item: Any) -> Mapping[str, Any] | None:
    if isinstance(item, list):
        return {"items": tuple(item)}
    if isinstance(item, slice):
        return {"items": (item.start, item.stop, item.step)}
    if isinstance(item, Mapping):
        return item
    if isinstance(item, _TFP):
        return {k: v for k, v in item.parameters.items() if k not in _TFP_SWITCHES}
    if isinstance(item, NDiagGHQuadrature):
        return {"dim": item.dim, "n_gh": item.n_gh}
    if type(item) is HeteroskedasticTFPConditional:
        enclosed = inspect.getclosurevars(inspect.unwrap(item.conditional_distribution)).nonlocals
        return {
            "distribution_class": enclosed["distribution_class"],
            "scale_transform": item.scale_transform,
            "quadrature": item.quadrature,
        }
    if not isinstance(item, tf.Module):
        return None
    state, stock = attributes(item), type(item).__module__.startswith("gpflow.")
    if stock and not isinstance(item, gpflow.likelihoods.Likelihood):
        for name in _READ_DIRECTLY.intersection(state):
            if isinstance(state[name], Real | list | tuple | np.ndarray):
                state[name] = Value(np.asarray(state[name], float), Slot(0, None, None))
    return state


def _parameter(slot: Slot, array: Array) -> Any:
    if slot.trainable is None:
        return tf.constant(array)
    transform, prior = bind(slot.transform), bind(slot.prior)
    if transform and not np.isfinite(free_value := transform.inverse(array)).all():
        # Training can round a value onto its bound, where GPflow cannot make a parameter.
        inward = np.sign(transform.forward(np.zeros(free_value.shape)) - array)
        array = array + inward * np.maximum(1e-12 * np.abs(array), 1e-300)
    return gpflow.Parameter(
        array,
        transform=transform,
        prior=prior,
        prior_on=slot.prior_on,
        trainable=slot.trainable,
        dtype=tf.float64,
    )

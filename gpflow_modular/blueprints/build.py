"""From a tree back to objects."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import gpflow
import numpy as np
import tensorflow as tf
from gpflow.likelihoods import HeteroskedasticTFPConditional
from gpflow.quadrature import NDiagGHQuadrature

from ..aliases import Array
from .internals import set_attributes
from .tree import TFP_CLASSES, Fixed, Node, Opaque, Slot, Tree


def sketch(cls: Any, **attributes: object) -> tf.Module:
    """An instance of a GPflow class with these attributes, made without its constructor."""
    instance = cls.__new__(cls)
    # A scope's name may not start with an underscore, as a private class's would.
    tf.Module.__init__(instance, "private" if cls.__name__.startswith("_") else None)
    set_attributes(instance, attributes)
    return instance


def bind(tree: Tree, fill: Callable[[Slot], object] = lambda slot: slot) -> Any:
    """Objects from a tree, with `fill(slot)` for each parameter. Tied parameters stay tied."""
    filled: dict[int, object] = {}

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
            issubclass(item.cls, (*TFP_CLASSES, NDiagGHQuadrature))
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


def parameter(slot: Slot, array: Array) -> gpflow.Parameter | tf.Tensor:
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

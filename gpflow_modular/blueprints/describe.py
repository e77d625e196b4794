"""From GPflow objects to a blueprint."""

import copy
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import gpflow
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow.likelihoods import HeteroskedasticTFPConditional
from gpflow.quadrature import NDiagGHQuadrature

from ..aliases import Array
from .blueprint import Blueprint
from .internals import attributes
from .tree import TFP_CLASSES, Fixed, Node, Opaque, Slot, Tree, Value

_TFP_SWITCHES = {"name", "validate_args", "allow_nan_stats", "parameters", "kwargs_split_fn"}


# The parameters of stock kernels and means that the engine reads itself. GPflow lets plain numbers
# stand in for them.
_READ_DIRECTLY = {"variance", "lengthscales", "W", "c", "A", "b"}


def describe(thing: object, sources: list[gpflow.Parameter] | None = None) -> Blueprint:
    """The blueprint of GPflow objects or sketches. `sources` receives what fills each slot."""
    slots: dict[int, Slot] = {}
    values: list[Array] = []
    sources = [] if sources is None else sources

    def place(item: Value | tf.Tensor | tf.Variable | tfp.util.DeferredTensor) -> Slot:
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
            fixed = fixed or isinstance(item, TFP_CLASSES)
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


def _state(item: Any) -> Mapping[str, object] | None:
    if isinstance(item, list):
        return {"items": tuple(item)}
    if isinstance(item, slice):
        return {"items": (item.start, item.stop, item.step)}
    if isinstance(item, Mapping):
        return item
    if isinstance(item, TFP_CLASSES):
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

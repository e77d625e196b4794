"""Call any GPflow object, and its gradient, on NumPy arrays with batched hyperparameters.

A function is traced once for each tree of classes, whatever the values and the number of rows.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import gpflow
import numpy as np
import tensorflow as tf
from check_shapes.exceptions import ShapeMismatchError

from ..aliases import Array
from ..blueprints.build import bind
from ..blueprints.tree import Node, slots_of
from ..errors import UnsupportedModelError
from ..likelihoods.heterogeneous import reading_last
from ..likelihoods.ordinal import computable

Values = Sequence[Array]
# By slot, or by a name for what is no parameter.
Gradients = dict[int | str, Array]

_tracing = threading.RLock()


Key = TypeVar("Key")


def accumulate(total: dict[Key, Array], part: dict[Key, Array]) -> None:
    for key, value in part.items():
        total[key] = total[key] + value if key in total else value


def call(node: Node, method: Callable[..., object], values: Values, *inputs: Array) -> list[Array]:
    """The outputs of `method(object, *inputs)` for each problem."""
    return _run(node, method, values, inputs, None)


def pull_back(
    node: Node, method: Callable[..., object], values: Values, inputs: Values, weights: Array
) -> tuple[Array, list[Array], Gradients]:
    """The output, and the gradient of `Σ weights · output` by input and by slot."""
    output, *gradients = _run(node, method, values, inputs, weights)
    by_slot: Gradients = {slot.index: g for slot, g in zip(_slots(node), gradients[len(inputs) :])}
    return output, gradients[: len(inputs)], by_slot


_slots = lru_cache(maxsize=256)(slots_of)


def _run(
    node: Node, method: Callable[..., object], values: Values, inputs: Values, weights: Array | None
) -> list[Array]:
    parameters = [values[slot.index] for slot in _slots(node)]
    shapes = [(None,) * (x.ndim - 2) + x.shape[-1:] for x in inputs]
    shapes += [parameter.shape[1:] for parameter in parameters]
    arrays = [*inputs, *parameters]
    if weights is not None:
        arrays.append(weights)
        shapes.append((None,) * (weights.ndim - 1))
    many = len(inputs[0]) > 1
    with _tracing:
        function = _trace(node, method, tuple(shapes), len(inputs), weights is not None, many)
    outputs = function(*(tf.constant(a if many else a[0], tf.float64) for a in arrays))
    return [output.numpy() if many else np.asarray(output.numpy())[None] for output in outputs]


@lru_cache(maxsize=256)
def _trace(
    node: Node,
    method: Callable[..., object],
    shapes: tuple[tuple[int | None, ...], ...],
    count: int,
    gradient: bool,
    many: bool,
) -> tf.types.experimental.ConcreteFunction:
    indices = [slot.index for slot in slots_of(node)]

    def forward(arrays: Sequence[tf.Tensor]) -> tf.Tensor | Sequence[tf.Tensor]:
        by_slot = dict(zip(indices, arrays[count:]))
        outputs = method(
            reading_last(computable(bind(node, lambda slot: by_slot[slot.index]))), *arrays[:count]
        )
        # The inputs have any number of rows, so a known number comes from the object's own arrays.
        for output in tf.nest.flatten(outputs):
            if output.shape.rank and (output.shape[0] or 0) > 1:
                raise UnsupportedModelError(
                    f"This {node.cls.__name__} holds a value for each of {output.shape[0]} rows, "
                    "so it cannot serve any others."
                )
        return outputs

    def one(arrays: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if not gradient:
            return tf.nest.flatten(forward(arrays))
        *sources, weights = arrays
        output = forward(sources)
        gradients = tf.gradients(output, sources, weights, unconnected_gradients="zero")
        return [output, *map(tf.convert_to_tensor, gradients)]

    def concrete(
        function: Callable[..., object], lead: tuple[None, ...]
    ) -> tf.types.experimental.ConcreteFunction:
        specs = [tf.TensorSpec((*lead, *shape), tf.float64) for shape in shapes]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    try:
        single = concrete(lambda *arrays: one(arrays), ())
    except UnsupportedModelError:
        raise
    except TypeError as error:
        if gpflow.default_float() is np.float64:
            raise
        raise UnsupportedModelError(
            f"This {node.cls.__name__} computes in GPflow's default_float, and gpflow_modular in "
            "float64. Call gpflow.config.set_default_float(numpy.float64) first."
        ) from error
    except (ValueError, IndexError, ShapeMismatchError) as error:
        raise UnsupportedModelError(
            f"This {node.cls.__name__} does not fit inputs with {shapes[0][-1]} column(s): check "
            f"the shapes of its parameters and its active_dims. TensorFlow says: {error}"
        ) from error
    if not many:
        return single
    types = [tf.float64] * len(single.outputs)
    return concrete(
        lambda *a: tf.map_fn(lambda b: single(*b), a, fn_output_signature=types), (None,)
    )

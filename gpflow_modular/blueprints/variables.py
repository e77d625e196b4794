"""Variables that a fit can give another size, so that functions compiled before it stay valid."""

from functools import cached_property

import gpflow
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from ..aliases import Array
from .internals import Trackable, assign_resized


class Resizable(gpflow.Parameter):
    """A parameter whose size is unknown to graphs. Elsewhere it has a shape, as Adam needs."""

    @classmethod
    def like(
        cls, parameter: gpflow.Parameter, shape: list[int | None], free_shape: list[int | None]
    ) -> "Resizable":
        """:param free_shape: that of the unconstrained variable."""
        shapes = {"constrained_shape": shape, "unconstrained_shape": free_shape}
        resizable = cls(parameter, dtype=np.float64, **shapes)
        resizable.assign(parameter.numpy())
        return resizable

    @property
    def shape(self) -> tf.TensorShape:
        if not tf.executing_eagerly():
            return super().shape
        return self.bijector.forward_event_shape(self.unconstrained_variable.shape)

    def assign(self, value: ArrayLike, **_: object) -> None:
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
        free = tf.debugging.check_numerics(self.bijector.inverse(value), "It must be finite")
        assign_resized(self.unconstrained_variable, free)


class Held(Trackable):
    """An array that follows from a meta-GP's modules, and so is no parameter.

    Graphs read it from a variable, which summaries, optimisers and checkpoints do not see.
    """

    def __init__(self, array: ArrayLike, resizable: bool = False) -> None:
        """:param resizable: whether its first axis may change in length."""
        self.resizable = resizable and np.ndim(array) > 0
        self.assign(array)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Held, (self.array, self.resizable)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self.variable.read_value()

    @cached_property
    def variable(self) -> tf.Variable:
        shape = [None, *self.array.shape[1:]] if self.resizable else None
        with tf.init_scope():
            return tf.Variable(self.array, trainable=False, shape=shape)

    def numpy(self) -> Array:
        return self.array

    def assign(self, array: ArrayLike) -> None:
        # The version tells a cache of any change, at no cost.
        self.array, self.version = np.asarray(array), object()
        if "variable" in vars(self):
            self.variable.assign(self.array)

    def _trackable_children(self, save_type: str = "checkpoint", **_: object) -> dict[str, object]:
        return {} if save_type == "checkpoint" else {"variable": self.variable}

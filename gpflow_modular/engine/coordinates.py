"""Unit-free coordinates for the trainable parameters, so that a fit is the same in any units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from ..blueprint import Node, Slot, Tree, bind, slots_of
from ..inputs import Array
from .traced import Gradients, Values


@dataclass(frozen=True)
class Hint:
    """How to search one parameter. A positive parameter is searched, and hinted, by its log.

    :param unit: a typical step; 0 holds an element still.
    :param centre: the value that a weak prior prefers, with sd `width`.
    :param floor: a lower limit for a positive parameter, beside that of its transform.
    """

    unit: Any = 1.0
    centre: Any = None
    width: Any = 1.0
    floor: Any = 0.0


Hints = dict[int, Hint]
HELD = Hint(unit=0.0)


class Coordinates:
    """Maps `x [B, P]`, which is 0 at the starting values, to values and back."""

    def __init__(self, tree: Tree, values: Values, hints: Hints) -> None:
        self.values = values
        self.axes: list[_Axis] = []
        for slot in slots_of(tree):
            hint = hints.get(slot.index, Hint())
            if slot.trainable and np.any(hint.unit):
                start = self.axes[-1].span.stop if self.axes else 0
                self.axes.append(_Axis(slot, values[slot.index], hint, start))

    def encode(self, values: Values) -> Array:
        return self._join([a.encode(values[a.slot.index]) for a in self.axes])

    def reach(self) -> Array:
        """How far one step may go: about a factor of seven for a positive parameter."""
        return self._join(
            [np.where(a.lower is None, np.inf, 2 / np.abs(a.unit)) for a in self.axes]
        )

    def decode(self, x: Array, which: Array) -> list[Array]:
        values = [value[which] for value in self.values]
        for axis in self.axes:
            values[axis.slot.index] = axis.constrain(axis.place(x, which), which)
        return values

    def pull(self, x: Array, which: Array, gradients: Gradients) -> tuple[Array, Array]:
        """The log prior, and the gradient by `x` of it plus whatever has `gradients` by slot."""
        parts = [a.pull(x, which, gradients.get(a.slot.index, 0.0)) for a in self.axes]
        return np.sum([prior for prior, _ in parts], 0), self._join([g for _, g in parts])

    @staticmethod
    def _join(arrays: Values) -> Array:
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


class _Axis:
    def __init__(self, slot: Slot, value: Array, hint: Hint, start: int) -> None:
        self.slot, self.span = slot, slice(start, start + value[0].size)
        self.unit, self.width, floor = (
            np.broadcast_to(a, value.shape) for a in (hint.unit, hint.width, hint.floor)
        )
        limit = _lower_limit(slot.transform)
        # Staying a hair above the limit keeps the value one that GPflow can assign.
        self.lower = None if limit is None else np.maximum(limit + 1e-9 * abs(limit), floor)
        needed = slot.transform and (limit is None or slot.prior)
        self.transform = bind(slot.transform) if needed else None
        self.prior = bind(slot.prior)
        # A value at or below its floor starts just above it, where it can still move.
        self.least = np.maximum(1e-3 * abs(limit or 0), 0.1 * floor)
        self.origin = self.unconstrain(value)
        weak = hint.centre is not None and slot.prior is None
        self.centre = np.broadcast_to(hint.centre, value.shape) if weak else None

    def unconstrain(self, value: Array) -> Array:
        if self.lower is not None:
            return np.log(np.where(value > self.lower, value - self.lower, self.least))
        return self.transform.inverse(value).numpy() if self.transform else value

    def constrain(self, place: Array, which: Array) -> Array:
        if self.lower is not None:
            return self.lower[which] + np.exp(np.clip(place, -300, 300))
        return self.transform.forward(np.clip(place, -30, 30)).numpy() if self.transform else place

    def encode(self, value: Array) -> Array:
        return np.where(self.unit != 0, (self.unconstrain(value) - self.origin) / self.unit, 0)

    def place(self, x: Array, which: Array) -> Array:
        origin = self.origin[which]
        return origin + self.unit[which] * x[:, self.span].reshape(origin.shape)

    def pull(self, x: Array, which: Array, gradient: Any) -> tuple[Array, Array]:
        place, log_prior = self.place(x, which), np.zeros(len(x))
        if self.prior is not None or self.centre is not None:
            value = self.constrain(place, which)
            log_prior, by_value = (
                self._user_prior(value) if self.centre is None else self._weak_prior(value, which)
            )
            gradient = gradient + by_value
        if self.lower is not None:
            gradient = gradient * np.exp(place)
        elif self.transform:
            with tf.GradientTape() as tape:
                tape.watch(source := tf.constant(place))
                value = self.transform.forward(source)
            gradient = tape.gradient(value, source, tf.constant(gradient + 0 * place)).numpy()
        return log_prior, gradient * self.unit[which]

    def _weak_prior(self, value: Array, which: Array) -> tuple[Array, Array]:
        assert self.centre is not None
        centre, width, by_log = self.centre[which], self.width[which], self.lower is not None
        score = (np.log(value / centre) if by_log else value - centre) / width
        slope = -score / width / (value if by_log else 1)
        return -0.5 * np.sum(score.reshape(len(value), -1) ** 2, 1), slope

    def _user_prior(self, value: Array) -> tuple[Array, Array]:
        """What `Parameter.log_prior_density` gives, for a batch of values, and its gradient."""
        with tf.GradientTape() as tape:
            tape.watch(source := tf.constant(value))
            if self.slot.prior_on == "unconstrained" and self.transform:
                density = self.prior.log_prob(self.transform.inverse(source))
                density += self.transform.inverse_log_det_jacobian(source, 0)
            else:
                density = self.prior.log_prob(source)
        by_value = tape.gradient(density, source, unconnected_gradients="zero")
        return density.numpy().reshape(len(value), -1).sum(1), by_value.numpy()


def _lower_limit(transform: Node | None) -> float | None:
    """The limit of a transform made by `gpflow.utilities.positive`, else None."""
    if transform is None:
        return None
    fields = dict(transform.fields)
    if transform.cls in (tfp.bijectors.Exp, tfp.bijectors.Softplus):
        return float(bind(fields.get("low")) or 0.0)
    if issubclass(transform.cls, tfp.bijectors.Chain):
        links = fields["bijectors"]
        links = links["items"] if isinstance(links, Node) else links
        if len(links) == 2 and links[0].cls is tfp.bijectors.Shift and _lower_limit(links[1]) == 0:
            shift = bind(links[0]["shift"])
            return float(shift) if np.ndim(shift) == 0 else None
    return None

"""Unit-free coordinates for the trainable parameters, so that a fit is the same in any units."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.special import expit

from ..aliases import Array
from ..blueprints.build import bind
from ..blueprints.tree import Node, Slot, Tree, slots_of
from ..numerics.linalg import T
from .traced import Gradients, Values


@dataclass(frozen=True)
class Hint:
    """How to search one parameter. A positive one is searched, and hinted, by its log, and one
    between two limits by its logit, whatever transform keeps it there.

    :param unit: a typical step; 0 holds an element still.
    :param centre: the value that a weak prior prefers, with sd `width`.
    :param side: 1 or -1 if that prior only resists values above its centre, or only those below.
    :param floor: a lower limit for a positive parameter, beside that of its transform.
    :param effect: `[B, size, n]`, what each element does to some `n` numbers. Parameters that have
        one are searched together, along directions whose effects are unrelated and of size 1. A
        slope then turns about the data, and not about the origin.
    :param ties: a label for each element. Those of one label move together.
    """

    unit: Array | float = 1.0
    centre: Array | float | None = None
    width: Array | float = 1.0
    floor: Array | float = 0.0
    effect: Array | None = None
    side: int = 0
    ties: tuple[int, ...] = ()

    def take(self, problems: Array) -> "Hint":
        arrays = {name: part for name, part in vars(self).items() if isinstance(part, np.ndarray)}
        return replace(self, **{name: part[problems] for name, part in arrays.items() if part.ndim})


Hints = dict[int, Hint]
HELD = Hint(unit=0.0)


def moved_by(hints: Hints, slot: int | None) -> Array | bool:
    """Which elements of one problem's parameter a search may move."""
    return (
        np.asarray(hints[slot].unit != 0).reshape(np.shape(hints[slot].unit)[-2:])
        if slot in hints
        else True
    )


def whitening(effect: Array) -> Array:
    """Directions `[B, P, P]` in which effects `[B, P, n]` are unrelated and of size 1."""
    sizes = np.linalg.norm(effect, axis=2, keepdims=True)
    sizes = np.where(sizes > 0, sizes, 1)
    missing = max(effect.shape[1] - effect.shape[2], 0)
    padded = np.pad(effect / sizes, ((0, 0), (0, 0), (0, missing)))
    directions, strengths, _ = np.linalg.svd(padded, full_matrices=False)
    # A direction that has no effect gets no gradient either, so any length will do.
    return directions / np.where(strengths > 1e-11, strengths, 1)[:, None] / sizes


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
        joint = [axis for axis in self.axes if axis.effect is not None]
        self.joint = [i for axis in joint for i in range(axis.span.start, axis.span.stop)]
        self.basis = whitening(np.concatenate([a.effect for a in joint], 1)) if joint else None

    def encode(self, values: Values) -> Array:
        x = self._join([a.encode(values[a.slot.index]) for a in self.axes])
        if self.basis is not None:
            x[:, self.joint] = np.linalg.solve(self.basis, x[:, self.joint, None])[..., 0]
        return x

    def _turned(self, x: Array, which: Array, back: bool = False) -> Array:
        """From the joint directions to each parameter's own, or for a gradient, back."""
        if self.basis is None:
            return x
        x, basis = x.copy(), self.basis[which]
        x[:, self.joint] = ((T(basis) if back else basis) @ x[:, self.joint, None])[..., 0]
        return x

    def reach(self) -> Array:
        """How far one step may go: about a factor of seven for a positive parameter."""
        return self._join(
            [a.of_firsts(np.where(a.lower is None, np.inf, 2 / np.abs(a.unit))) for a in self.axes]
        )

    def decode(self, x: Array, which: Array) -> list[Array]:
        values, x = [value[which] for value in self.values], self._turned(x, which)
        for axis in self.axes:
            values[axis.slot.index] = axis.constrain(axis.place(x, which), which)
        return values

    def pull(self, x: Array, which: Array, gradients: Gradients) -> tuple[Array, Array]:
        """The log prior, and the gradient by `x` of it plus whatever has `gradients` by slot."""
        x = self._turned(x, which)
        parts = [a.pull(x, which, gradients.get(a.slot.index, 0.0)) for a in self.axes]
        gradient = self._turned(self._join([g for _, g in parts]), which, back=True)
        return np.sum([prior for prior, _ in parts], 0), gradient

    @staticmethod
    def _join(arrays: Values) -> Array:
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


class _Axis:
    def __init__(self, slot: Slot, value: Array, hint: Hint, start: int) -> None:
        # The first element of each coordinate, and the coordinate of each element.
        _, self.firsts, self.tied, counts = np.unique(
            hint.ties or range(value[0].size), True, True, True
        )
        self.slot, self.span = slot, slice(start, start + len(self.firsts))
        # One prior for each coordinate, however many elements share it.
        self.fellows = counts[self.tied].reshape(value.shape[1:])
        self.unit, self.width, floor = (
            np.broadcast_to(a, value.shape) for a in (hint.unit, hint.width, hint.floor)
        )
        limit, upper = _limits(slot.transform)
        # Staying a hair inside the limits keeps the value one that GPflow can assign.
        self.lower = None if limit is None else np.maximum(limit + 1e-9 * abs(limit), floor)
        self.upper = None if limit is None or upper is None else upper - 1e-9 * (upper - limit)
        needed = slot.transform and (limit is None or slot.prior)
        self.transform = bind(slot.transform) if needed else None
        self.prior, self.effect, self.side = bind(slot.prior), hint.effect, hint.side
        # A value at or below its floor starts just above it, where it can still move.
        self.least = np.maximum(np.maximum(1e-3 * abs(limit or 0), 0.1 * floor), 1e-100)
        self.origin = self.unconstrain(value)
        centre = hint.centre if slot.prior is None else None
        self.centre = None if centre is None else np.broadcast_to(centre, value.shape)

    def unconstrain(self, value: Array) -> Array:
        if self.lower is None:
            return self.transform.inverse(value).numpy() if self.transform else value
        place = np.log(np.where(value > self.lower, value - self.lower, self.least))
        if self.upper is None:
            return place
        return place - np.log(np.maximum(self.upper - value, 1e-3 * (self.upper - self.lower)))

    def constrain(self, place: Array, which: Array) -> Array:
        if self.lower is None:
            return self.transform.forward(place).numpy() if self.transform else place
        lower = self.lower[which]
        if self.upper is None:
            return lower + np.exp(np.clip(place, -300, 300))
        return lower + (self.upper - lower) * expit(place)

    def encode(self, value: Array) -> Array:
        moved = (self.unconstrain(value) - self.origin) / self.unit
        return self.of_firsts(np.where(self.unit != 0, moved, 0))

    def of_firsts(self, by_element: Array) -> Array:
        return by_element.reshape(len(by_element), -1)[:, self.firsts]

    def place(self, x: Array, which: Array) -> Array:
        origin = self.origin[which]
        return origin + self.unit[which] * x[:, self.span][:, self.tied].reshape(origin.shape)

    def pull(self, x: Array, which: Array, gradient: Array | float) -> tuple[Array, Array]:
        place, log_prior = self.place(x, which), np.zeros(len(x))
        if self.prior is not None or self.centre is not None:
            value = self.constrain(place, which)
            log_prior, by_value = (
                self._user_prior(value) if self.centre is None else self._weak_prior(value, which)
            )
            gradient = gradient + by_value
        if self.lower is not None and self.upper is not None:
            gradient = gradient * (self.upper - self.lower[which]) * expit(place) * expit(-place)
        elif self.lower is not None:
            gradient = gradient * np.exp(place)
        elif self.transform:
            with tf.GradientTape() as tape:
                tape.watch(source := tf.constant(place))
                value = self.transform.forward(source)
            gradient = tape.gradient(value, source, tf.constant(gradient + 0 * place)).numpy()
        gradient = (gradient * self.unit[which]).reshape(len(x), -1)
        if len(self.firsts) < len(self.tied):
            gradient = gradient @ np.eye(len(self.firsts))[self.tied]
        return log_prior, gradient

    def _weak_prior(self, value: Array, which: Array) -> tuple[Array, Array]:
        assert self.centre is not None
        centre, width, by_log = (
            self.centre[which],
            self.width[which] * self.fellows**0.5,
            self.lower is not None,
        )
        score = (np.log(value / centre) if by_log else value - centre) / width
        score = np.where(self.side * score < 0, 0, score)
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


@lru_cache(maxsize=256)
def _limits(transform: Node | None) -> tuple[float | None, float | None]:
    """The least and the most that a transform gives, each None unless it is one finite number."""
    if transform is None or transform.cls is tfp.bijectors.Exp:
        return None if transform is None else 0.0, None
    bijector = bind(transform)
    if bijector.forward_min_event_ndims:
        return None, None
    ends = np.sort([bijector.forward(tf.constant(x, tf.float64)) for x in (-1e200, 1e200)], 0)
    low, high = (
        end.item(0) if np.ptp(end) == 0 and abs(end.item(0)) < 1e50 else None for end in ends
    )
    # Limits that differ from element to element are left to the transform itself.
    return (low, high) if high is not None or ends[1].min() >= 1e50 else (None, None)

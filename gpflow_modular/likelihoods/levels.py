"""Stock likelihoods whose noise level, shape or exposure is an array and not one number."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from gpflow import likelihoods as stock
from gpflow.base import TensorType
from gpflow.utilities.parameter_or_function import evaluate_parameter_or_function

from ..aliases import Array
from ..blueprints.describe import describe
from ..blueprints.tree import Value
from ..errors import UnsupportedModelError

# GPflow broadcasts each of these against the targets, `[rows, outputs]`.
_LEVELS = {
    stock.Gaussian: ("variance", "scale"),
    stock.StudentT: ("scale", "df"),
    stock.Gamma: ("shape",),
    stock.Beta: ("scale",),
    stock.Poisson: ("binsize",),
    stock.Ordinal: ("sigma",),
}
ROW_LEVELS = (
    "Values for each row cannot be matched to other rows, so they are honoured only where a stock "
    "model is frozen: a Gaussian's noise or a Poisson's binsize, in the shape [rows, 1]."
)


def level_shapes(likelihood: stock.Likelihood) -> dict[str, tuple[int, ...]]:
    """The shape of each level that has several values, in a likelihood or a sketch of one."""
    names = next((fields for cls, fields in _LEVELS.items() if isinstance(likelihood, cls)), ())
    levels = {name: getattr(likelihood, name) for name in names}
    shapes = {name: tuple(getattr(_bare(level), "shape", ())) for name, level in levels.items()}
    return {name: shape for name, shape in shapes.items() if np.prod(shape) > 1}


def has_row_levels(likelihood: stock.Likelihood) -> bool:
    return any(len(shape) > 1 and shape[0] > 1 for shape in level_shapes(likelihood).values())


def check_levels(likelihood: stock.Likelihood, outputs: int) -> None:
    """Refuse a level that is neither one number nor one for each output."""
    for name, shape in level_shapes(likelihood).items():
        if shape not in ((outputs,), (1, outputs)):
            raise UnsupportedModelError(
                f"The {type(likelihood).__name__} likelihood's {name} has shape {list(shape)}, but "
                f"serves {outputs} output(s). For a value for each output, give a list of "
                f"likelihoods. {ROW_LEVELS}"
            )


def for_output(likelihood: stock.Likelihood, output: int, outputs: int) -> stock.Likelihood:
    """A sketch of the likelihood of one of several outputs."""
    check_levels(likelihood, outputs)
    return _with_levels(likelihood, lambda level, _: level.ravel()[output])


def for_typical_row(likelihood: stock.Likelihood) -> stock.Likelihood:
    """A sketch in which the mean over rows stands for each row's own level."""

    def mean(level: Array, name: str) -> Array:
        power = 2 if name == "scale" else 1  # variances add, and sds do not
        return np.mean(level**power) ** (1 / power)

    typical = _with_levels(likelihood, mean)
    for name in level_shapes(likelihood):
        if isinstance(level := getattr(typical, name), Value):  # it is known, and not learned
            level.slot = replace(level.slot, trainable=False)
    return typical


def _with_levels(
    likelihood: stock.Likelihood, pick: Callable[[Array, str], Array]
) -> stock.Likelihood:
    blueprint = describe(likelihood)
    sketch = blueprint.sketch(blueprint.tree)
    for name in level_shapes(sketch):
        level = getattr(sketch, name)
        array = np.asarray(pick(_bare(level), name))
        setattr(sketch, name, Value(array, level.slot) if isinstance(level, Value) else array)
    return sketch


def _bare(level: object) -> Any:
    return level.array if isinstance(level, Value) else level


def level_at(likelihood: stock.Likelihood, name: str, X: TensorType) -> tf.Tensor:
    """A stock likelihood's `variance`, or the square of its `scale`, at each row of `X`."""
    floor = getattr(likelihood, f"{name}_lower_bound")
    level = evaluate_parameter_or_function(getattr(likelihood, name), X, lower_bound=floor)
    return (tf.square(level) if name == "scale" else level) + 0 * X[:, :1]

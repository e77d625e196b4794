"""The kernel of a time series: a trend, cycles of known periods and a local part."""

from datetime import timedelta
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow import kernels
from gpflow.base import TensorType

from ..blueprints.build import sketch
from ..blueprints.describe import describe
from ..blueprints.tree import free, positive
from ..data.columns import ColumnKey
from ..errors import ArgumentError

Period: TypeAlias = float | str | timedelta | np.timedelta64 | pd.offsets.Tick


class Seasonal(kernels.Kernel):
    """`terms` is the sum of the trend, a cycle for each period, and the local part.

    It is no `Sum` itself, as adding another kernel would flatten it and lose the column.
    """

    terms: kernels.Sum
    periods: tuple[float, ...]
    column: ColumnKey | None
    # The input that holds the time. None until the kernel has met the columns.
    time: int | None

    def K(self, X: TensorType, X2: TensorType | None = None) -> tf.Tensor:
        return self.terms(X, X2)

    def K_diag(self, X: TensorType) -> tf.Tensor:
        return self.terms(X, full_cov=False)


def seasonal(*periods: Period, column: ColumnKey | None = None) -> Seasonal:
    """A kernel of a trend, these held periods and a local part, sized from the data.

    A period is a number or anything that `pandas.Timedelta` takes. Times count in seconds.

    :param column: the name or position of the time column, if several hold numbers.
    """
    if not periods:
        raise ArgumentError('seasonal needs at least one period, as in seasonal("7D").')
    if isinstance(column, bool) or not isinstance(column, str | Integral | None):
        raise ArgumentError(f"column must be a name or a position, not {column!r}.")
    blueprint = describe(seasonal_sketch(tuple(map(_length, periods)), column))
    return blueprint.build(blueprint.tree)


def seasonal_sketch(periods: tuple[float, ...], column: ColumnKey | None) -> Seasonal:
    def term(cls: type, **fields: object) -> kernels.Kernel:
        return sketch(cls, **{"active_dims": slice(None)} | fields)

    def stationary(cls: type, scaled: bool = True, **fields: object) -> kernels.Kernel:
        return term(cls, variance=positive(1.0, scaled), lengthscales=positive(1.0), **fields)

    def cycle(period: float) -> kernels.Kernel:
        shape = stationary(kernels.Matern32, scaled=False, active_dims=np.array([0]))
        # A transform would round the period.
        repeated = term(kernels.Periodic, base_kernel=shape, period=free(period, trainable=False))
        return term(kernels.Product, kernels=[stationary(kernels.Matern32), repeated])

    periods = tuple(sorted(set(periods)))
    parts = [stationary(kernels.Matern52), *map(cycle, periods), stationary(kernels.Matern12)]
    terms = term(kernels.Sum, kernels=parts)
    return term(Seasonal, terms=terms, periods=periods, column=column, time=None)


def seasonal_form(kernel: kernels.Kernel) -> Seasonal | None:
    """A new seasonal kernel like this one, or like its first latent, if that is one."""
    first = kernel.latent_kernels[0] if isinstance(kernel, kernels.MultioutputKernel) else kernel
    return seasonal(*first.periods, column=first.column) if isinstance(first, Seasonal) else None


def _length(period: Period) -> float:
    try:
        if isinstance(period, Real) and not isinstance(period, bool | np.timedelta64):
            length = float(period)
        elif isinstance(period, str) and period.strip(" +.,0123456789") == "":
            length = np.nan  # pandas would take it for nanoseconds
        else:
            length = pd.Timedelta(period) / pd.Timedelta(1, "s")
    except (ValueError, TypeError, OverflowError):
        length = np.nan
    if isinstance(period, bool) or not 0 < length < np.inf:
        raise ArgumentError(
            'Each period must be a positive number, or a duration such as "7D" or "365.25D", '
            f"not {period!r}."
        )
    return length

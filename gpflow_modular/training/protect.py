"""Make a default module pass the disclosure guard, at the least cost in evidence."""

from collections.abc import Callable

import numpy as np

from ..data import Dataset
from ..inputs import Array
from ..modules.disclosure import LEAST_ROWS, MOST_LEVERAGE
from .placement import move_off_rows, nearest, standardise
from .recipe import fewest_observed

# Rounds of dropping inducing points, before the rows that still stand out are withheld.
_DROP_ROUNDS = 4


def protect(
    Z: Array,
    data: Dataset,
    leverage: Array,
    unit: Array,
    leverage_of: Callable[[Array, Dataset], Array],
) -> tuple[Array, Dataset]:
    """Inducing points and rows among which no row has a high leverage.

    :param unit: the scale of each input column, to measure nearness in.
    """
    rounds = 0
    while (exposed := leverage > MOST_LEVERAGE).any() and not exposed.all():
        rounds += 1
        if rounds % (_DROP_ROUNDS + 1) and len(Z) > 1:
            closest = nearest(*(standardise(p, Z[0], unit)[None] for p in (data.X[exposed], Z)))
            Z = np.delete(Z, np.unique(closest)[: len(Z) // 2], 0)
        else:
            data = data.take(~exposed)
            Z = Z[: max(fewest_observed(data) // LEAST_ROWS, 1)]
            Z = move_off_rows(Z, data.X, 0)[0]
        leverage = leverage_of(Z, data)
    return Z, data

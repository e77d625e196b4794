"""A given kernel or mean speaks of columns. Levels and empty cells make more inputs of those."""

import numpy as np
from gpflow import functions
from gpflow.functions import Function
from gpflow.kernels import Kernel

from ..aliases import Array
from ..blueprints.describe import describe
from ..blueprints.internals import attributes, set_attributes
from ..blueprints.tree import Value
from ..core.seasonal import Seasonal
from ..data.columns import Columns
from ..errors import UnsupportedModelError
from .starts.seasons import place_in_time, unplaced

# GPflow's parameters that may have a value for each input.
_BY_INPUT = "lengthscales", "variance", "weight_variances", "period"


def widen(kernel: Kernel | None, mean: Function | None, columns: Columns) -> None:
    """Change sketches, so that what they say of a column holds for all its inputs."""
    place_in_time(kernel, columns)
    firsts = list(dict.fromkeys(one.column for one in columns.inputs))
    sources = np.array([firsts.index(one.column) for one in columns.inputs])
    if len(sources) == len(firsts):
        return
    marks_empty = np.array([one.holds == "empty" for one in columns.inputs])
    if kernel is not None:
        _widen_kernel(kernel, sources, marks_empty, set())
    if mean is not None and type(mean) is functions.Linear and len(mean.A.array) == len(firsts):
        mean.A.array = mean.A.array[sources] * ~marks_empty[:, None]


def check_fits_columns(kernel: Kernel | None, mean: Function | None, columns: Columns) -> None:
    """For a model, which holds the user's very objects and so cannot widen them."""
    for seasonal in unplaced(kernel):  # it asks to be fitted to the columns
        place_in_time(placed := copy_of(seasonal), columns)
        blueprint = describe(placed)
        set_attributes(seasonal, attributes(blueprint.build(blueprint.tree)))
    if columns.is_plain:
        return
    before = describe((kernel, mean))
    kernel, mean = before.sketch(before.tree)
    widen(kernel, mean, columns)
    after = describe((kernel, mean))
    if after.tree != before.tree or [v.shape for v in after.values] != [
        v.shape for v in before.values
    ]:
        raise UnsupportedModelError(
            f"With their levels and empty cells the columns make {columns.width} inputs. Give the "
            "kernel and the mean one value for all inputs or one for each, and no active_dims "
            "that pick a category; or give them to fit_module, which widens them."
        )


def copy_of(kernel: Kernel) -> Kernel:
    """A sketch."""
    blueprint = describe(kernel)
    return blueprint.sketch(blueprint.tree)


def _widen_kernel(kernel: Kernel, sources: Array, marks_empty: Array, done: set[int]) -> None:
    """:param sources: for each input that it is given, the column among those that it was for."""
    if isinstance(kernel, Seasonal):
        return  # it speaks of inputs already
    count, dims = sources.max() + 1, attributes(kernel).get("active_dims", slice(None))
    if not (isinstance(dims, slice) and dims == slice(None)):
        if np.max(np.arange(len(sources))[dims], initial=0) >= count:
            return  # it speaks of inputs already
        chosen = np.arange(count)[dims].tolist()
        further = [
            i for i in range(count, len(sources)) if sources[i] in chosen and not marks_empty[i]
        ]
        if further:
            set_attributes(kernel, {"active_dims": np.array(chosen + further)})
        sources = np.array([*range(len(chosen)), *(chosen.index(sources[i]) for i in further)])
        count, marks_empty = len(chosen), np.zeros(len(sources), bool)
    for name, part in attributes(kernel).items():
        if isinstance(part, Value) and name in _BY_INPUT and id(part) not in done:
            done.add(id(part))
            part.array = part.array[sources] if part.array.shape == (count,) else part.array
        for inner in part if isinstance(part, list) else [part]:
            if isinstance(inner, Kernel):
                _widen_kernel(inner, sources, marks_empty, done)

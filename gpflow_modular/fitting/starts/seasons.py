"""Fit a `Seasonal` kernel to the columns, and size it for the span of the inputs."""

from collections.abc import Iterator

import numpy as np
from gpflow.kernels import Kernel

from ... import policy
from ...aliases import Array
from ...blueprints.internals import attributes, set_attributes
from ...core.seasonal import Seasonal
from ...core.structure import Structure
from ...core.traced import Values
from ...data.columns import ColumnKey, Columns, pooled_by_group
from ...data.inputs import spread
from ...errors import ArgumentError, listing
from .terms import kernel_terms, slot_of


def unplaced(kernel: Kernel | None) -> Iterator[Seasonal]:
    """The seasonal kernels within a kernel that have not yet met the columns."""
    if isinstance(kernel, Seasonal) and kernel.time is None:
        yield kernel
    elif isinstance(kernel, Kernel):
        for part in attributes(kernel).values():
            for inner in part if isinstance(part, list) else [part]:
                yield from unplaced(inner)


def place_in_time(kernel: Kernel | None, columns: Columns) -> None:
    """Change a sketch, so that its cycles run in time and the rest has a scale for each input."""
    for seasonal in unplaced(kernel):
        column = _time_column(seasonal.column, columns)
        seasonal.column, seasonal.time = columns.keys[column], columns.inputs_of(column)[0]
        trend, *cycles, local = seasonal.terms.kernels
        for term in trend, local, *(cycle.kernels[0] for cycle in cycles):
            term.lengthscales.array = np.resize(term.lengthscales.array, columns.width)
        for cycle in cycles:
            set_attributes(cycle.kernels[1].base_kernel, {"active_dims": np.array([seasonal.time])})


def _time_column(key: ColumnKey | None, columns: Columns) -> int:
    numbers = [c for c, column in enumerate(columns.each) if column.kind == "number"]
    meant = numbers if key is None else [c for c in numbers if c == columns.position(key)]
    if len(meant) != 1:
        raise ArgumentError(
            f"seasonal needs the column that holds the time, but column is {key!r}. Those with "
            f"times or numbers are: {listing([columns.keys[c] for c in numbers]) or 'none'}."
        )
    return meant[0]


def seasonal_sizes(
    structure: Structure, values: Values, variance: Array, lengths: Array, groups: tuple[int, ...]
) -> dict[int, Array]:
    """The values `[B, ·]` to expect of seasonal kernels, by slot. Arguments are those of `Sizes`.

    The span is read off the inducing points: a meta-GP's `lengths` are those of its modules.
    """
    found, Z = {}, values[structure.inducing[0]]
    for q, latent in enumerate(structure.latents):
        for node, _ in kernel_terms(latent, np.arange(Z.shape[2])):
            if node.cls is not Seasonal or (time := node["time"]) is None:
                continue
            whole, near = (size[:, q % structure.functions] for size in (variance, lengths))
            sd = np.sqrt(pooled_by_group(spread(Z) ** 2, groups, np.sum))
            sd = np.where(sd > 0, sd, near)
            trend, *cycles, local = node["terms"]["kernels"]["items"]
            short = sd.copy()
            short[:, time] = np.minimum(near[:, time], node["periods"][0])
            sizes = [(trend, 1.0, policy.TREND_SDS * sd), (local, policy.LOCAL_SHARE, short)]
            for cycle, period in zip(cycles, node["periods"]):
                drift, repeated = cycle["kernels"]["items"]
                slow = sd.copy()
                slow[:, time] = np.maximum(sd[:, time], period)
                sizes += [(drift, 1 / len(cycles), policy.DRIFT_SCALE * slow)]
                sizes += [(repeated["base_kernel"], 1.0, np.full(len(Z), policy.CYCLE_WIDTH))]
            for term, share, scales in sizes:
                for name, size in ("variance", share * whole), ("lengthscales", scales):
                    if slot := slot_of(term, name):
                        found[slot.index] = size.reshape(values[slot.index].shape)
    return found

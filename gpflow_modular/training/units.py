"""The size of a typical step in each parameter."""

import numpy as np
from gpflow import functions, likelihoods

from ..blueprint import Node, Slot, parts_of
from ..engine.coordinates import Hint, Hints
from ..engine.structure import Structure
from ..engine.traced import Values
from ..inputs import Array, spread


def natural_units(
    structure: Structure, values: Values, sd: Array, latent_sd: Array, rows: Array
) -> Hints:
    """Steps that change the bound by about as much for each parameter.

    :param sd: the size of each function, `[B, J]`, and `latent_sd` that of each latent.
    """
    hints: Hints = {}

    def shaped(index: int, unit: Array) -> Hint:
        """One unit for each of the last axis's entries, or their mean if those differ in number."""
        value = values[index]
        if value.ndim == 1 or unit.shape[-1] != value.shape[-1]:
            unit = unit.mean(-1, keepdims=True)
        return Hint(unit.reshape(len(value), *[1] * (value.ndim - 2), *[-1] * (value.ndim > 1)))

    for index in structure.inducing:
        Z = values[index]
        extent = spread(Z)
        hints[index] = shaped(index, extent * min(3 * Z.shape[1] ** (-1 / Z.shape[2]), 1))
    for node in parts_of(structure.mean_node):
        if isinstance(node, Node) and node.cls in (functions.Constant, functions.Linear):
            level = node["c" if node.cls is functions.Constant else "b"].index
            hints[level] = shaped(level, sd)
            if node.cls is functions.Linear:
                slope = node["A"].index
                run = np.where(extent > 0, extent, 1)[..., None]
                hints[slope] = Hint(shaped(slope, sd).unit / run)
    if structure.mixing is not None:
        hints[structure.mixing] = Hint(0.3 * sd[..., None] / latent_sd[:, None])
    for output in structure.outputs:
        if issubclass(output.node.cls, likelihoods.ScalarLikelihood):
            for _, slot in output.node.fields:
                if isinstance(slot, Slot) and slot.transform:  # every row informs a noise level
                    hints[slot.index] = shaped(
                        slot.index, np.minimum(3 / np.sqrt(rows), 1)[:, None]
                    )
    return hints

"""The size of a typical step in each parameter."""

import numpy as np
from gpflow import likelihoods

from ...aliases import Array
from ...blueprints.tree import Slot, slots_of
from ...core.coordinates import Hint, Hints
from ...core.structure import Structure
from ...core.traced import Values
from ...data.inputs import spread
from .means import MeanProbe
from .terms import index_columns, kernel_terms, period_of, slot_of


def natural_units(
    structure: Structure, values: Values, sd: Array, latent_sd: Array, lengths: Array, rows: Array
) -> Hints:
    """Steps that change the bound by about as much for each parameter.

    :param sd: the size of each function, `[B, J]`, and `latent_sd` that of each latent.
    :param lengths: a size for each input, `[B, D]`, for where the inducing points do not differ.
    """
    hints: Hints = {}

    def shaped(index: int, unit: Array) -> Hint:
        """One unit for each of the last axis's entries, or their mean if those differ in number."""
        value = values[index]
        if value.ndim == 1 or unit.shape[-1] != value.shape[-1]:
            unit = unit.mean(-1, keepdims=True)
        return Hint(unit.reshape(len(value), *[1] * (value.ndim - 2), *[-1] * (value.ndim > 1)))

    Z = values[structure.inducing[0]]
    whole = index_columns(structure.kernel, structure.mean_node, Z.shape[2])
    extent = np.where(spread(Z) > 0, spread(Z), lengths)
    for index in structure.inducing:
        step = spread(values[index]) * min(3 * Z.shape[1] ** (-1 / Z.shape[2]), 1)
        step[:, whole] = 0
        hints[index] = shaped(index, step)
    if structure.mean.slot is not None:
        hints[structure.mean.slot] = shaped(structure.mean.slot, sd)
    elif any(slot.trainable for slot in slots_of(structure.mean_node)):
        hints |= MeanProbe(structure, values, lengths).hints(values, sd)
    for latent in structure.latents:
        for node, columns in kernel_terms(latent, np.arange(Z.shape[2])):
            if slot := period_of(node):
                # A change that moves the last cycle by a fraction of a period is a large one.
                period = np.abs(values[slot.index]).reshape(len(Z), -1)
                hints[slot.index] = shaped(
                    slot.index, np.minimum(0.05 * period / extent[:, columns], 1)
                )
            if slot := slot_of(node, "locations"):
                hints[slot.index] = shaped(slot.index, 0.3 * extent[:, columns[:1]])
            if (slot := slot_of(node, "W")) and (kappa := slot_of(node, "kappa")):
                hints[slot.index] = shaped(
                    slot.index, 0.5 * np.sqrt(values[kappa.index].mean(1, keepdims=True))
                )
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

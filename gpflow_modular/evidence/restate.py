"""Put modules on one scale where a likelihood's parameter says what its function means.

The function of GPflow's `Gamma` is the log of the mean *over the shape*, so sites with different
shapes speak of different quantities. So do those of an `Ordinal` with one edge and a learned
`sigma`, whose function is known only in units of that `sigma`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf
from gpflow import likelihoods

from .. import policy
from ..aliases import Array
from ..blueprints.tree import Node, Value, slots_of
from ..deviations.witness import Witness
from ..errors import IncompatibleModulesError
from .module import FrozenModule
from .rescale import Scaler, rescaled

# By output: the values of the parameters that its function's meaning depends on.
Scales = Mapping[str, Array]


def scale_of(likelihood: Node, values: Sequence[Array]) -> Array | None:
    """None for a likelihood whose function means the same at any values."""
    if issubclass(likelihood.cls, likelihoods.Gamma):
        parameter = likelihood["shape"]
    elif issubclass(likelihood.cls, likelihoods.Ordinal) and likelihood["num_bins"] == 2:
        parameter = likelihood["sigma"]
    else:
        return None
    arrays = [values[slot.index].ravel() for slot in slots_of(parameter)]
    return np.concatenate(arrays) if arrays else None


def pooled_scales(modules: Sequence[FrozenModule]) -> dict[str, Array]:
    """The mean over rows, or the first module's values where they are not single numbers."""
    by_output = defaultdict(list)
    for module in modules:
        for name, output, rows in zip(module.outputs, module.source.structure.outputs, module.rows):
            if (scale := scale_of(output.node, module.source.gp.values)) is not None:
                by_output[name].append((scale, max(rows, 1)))
    pooled = {}
    for name, pairs in by_output.items():
        first, (scales, rows) = pairs[0][0], zip(*pairs)
        single = all(scale.size == 1 for scale in scales)
        pooled[name] = first + single * np.average([s[0] - first[0] for s in scales], weights=rows)
    return pooled


def restated(module: FrozenModule, scales: Scales) -> FrozenModule:
    """The same evidence on the mean of `y`, as that of a module with these scales."""
    if not scales:
        return module
    source = module.source
    gp, outputs = source.gp, source.structure.outputs
    f, changed = Scaler.identity(len(module.sites)), {}
    for d, (name, output) in enumerate(zip(module.outputs, outputs)):
        current, wanted = scale_of(output.node, gp.values), scales.get(name)
        if current is None or wanted is None or np.array_equal(current, wanted):
            continue
        part = gp.sketch(output.node)
        if isinstance(part, likelihoods.Ordinal):
            # A sigma that the site held is a known noise level. That of a frozen meta-GP is not.
            if part.sigma.slot.trainable or module.lineage:
                f.scale[output.functions] = wanted / current
                f.offset[output.functions] = np.ravel(part.bin_edges) * (1 - wanted / current)
                part.sigma.array, changed[d] = wanted.reshape(()), part
        elif _has_log_link(part) and wanted.size == 1:
            f.offset[output.functions] = np.log(current / wanted)
            part.shape.array, changed[d] = wanted.reshape(()), part
        elif current.shape != wanted.shape or not np.allclose(
            current, wanted, policy.ALIKE_SHAPES, 0
        ):
            raise IncompatibleModulesError(
                f"The function of output {name!r} depends on its Gamma likelihood's shape, which "
                f"is {current.round(3).tolist()} in module {module.name!r} and "
                f"{wanted.round(3).tolist()} in the merge. Hold it at one value at every site, or "
                "use gpflow_modular.likelihoods.Gamma."
            )
    if not changed:
        return module

    parts = [changed.get(d) or gp.sketch(output.node) for d, output in enumerate(outputs)]
    sites = tuple(
        site.moved(shift, gain) for site, shift, gain in zip(module.sites, f.offset, f.scale)
    )
    level, variance = module.moments.T
    moments = np.stack([f(level), f.scale**2 * variance], 1)
    deviations = tuple(
        replace(
            function, witnesses=tuple(_restated_witness(w, shift, gain) for w in function.witnesses)
        )
        for function, shift, gain in zip(source.deviations, f.offset, f.scale)
    )
    source = rescaled(source, Scaler.identity(source.columns.width), f, parts)
    return replace(
        module, source=replace(source, deviations=deviations), sites=sites, moments=moments
    )


def _restated_witness(witness: Witness, shift: float, gain: float) -> Witness:
    return replace(
        witness,
        site=witness.site.moved(shift, gain),
        moments=witness.moments * [gain, gain**2] + [shift, 0],
        kernel=witness.kernel._replace(variance=gain**2 * witness.kernel.variance),
    )


def _has_log_link(gamma: likelihoods.Gamma) -> bool:
    """Whether another shape is made up for by a shift of the function."""
    stock = type(gamma) is likelihoods.Gamma
    return stock and gamma.invlink is tf.exp and isinstance(gamma.shape, Value)

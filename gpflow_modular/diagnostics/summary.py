"""A fitted meta-GP in plain words and raw units."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from gpflow import Parameter
from gpflow.likelihoods import Gaussian
from gpflow.utilities import parameter_dict

from ..aliases import Array
from ..core.kernels import latent_kernels
from ..core.mixed import MixedKernel
from ..data.columns import Columns
from ..deviations.model import Deviations
from ..prediction.snapshot import Snapshot

# A component, the input or site that it is of, and its value.
Row = tuple[str, str, float]

# The words for the parameters of the shared kernel and of a deviation's. Those that are held, such
# as the broad prior of the shared slopes, were not estimated and are left out.
_SHARED = {
    "variance": "shared function: sd of its smooth part",
    "rough_variance": "shared function: sd of its rough part",
    "lengthscales": "shared function: lengthscale",
}
_DEVIATION = {
    "intercept_variance": "between sites: sd of the intercept",
    "slope_variances": "between sites: sd of the slope",
    "variance": "between sites: sd of the smooth deviation",
    "lengthscales": "between sites: lengthscale of the smooth deviation",
}


def summary(snapshot: Snapshot) -> pd.DataFrame:
    """The columns `output`, `component`, `of` and `value`, with a row for each number."""
    kernel, _, _, inducing, *deviations = snapshot.gp.build(snapshot.gp.tree)
    names, columns, rows = snapshot.function_names, snapshot.columns, []
    for q, latent in enumerate(latent_kernels(kernel, len(inducing))):
        name = names[q] if len(inducing) == len(names) else f"latent {q}"
        if isinstance(latent, MixedKernel):
            rows += [(name, *row) for row in _of_mixed(latent, _SHARED, columns)]
        else:
            rows += [(name, *row) for row in _as_named("shared function", latent, columns)]
    if snapshot.structure.mixing is not None:
        rows += [
            (names[j], "shared function: weight on the latent", str(q), weight)
            for (j, q), weight in np.ndenumerate(snapshot.prior.W[0])
        ]
    for name, kernel, sites in zip(names, deviations, snapshot.deviations):
        if sites.known[1:]:
            rows += [(name, *row) for row in _between_sites(kernel, sites, columns)]
    for name, output in zip(snapshot.outputs, snapshot.structure.outputs):
        likelihood, j = snapshot.gp.build(output.node), output.functions.start
        if j in snapshot.site_noise:
            sites = [witness.name or "a new site" for witness in snapshot.deviations[j].witnesses]
            rows += [(name, "noise sd", *row) for row in zip(sites, snapshot.site_noise[j] ** 0.5)]
        elif type(likelihood) is Gaussian:
            noise = output.noise_at(snapshot.gp.batched, snapshot.gp.Z[None])[0]
            rows.append((name, "noise sd", "all sites", np.sqrt(noise.mean())))
        else:
            rows += [(name, *row) for row in _as_named("likelihood", likelihood, columns)]
    return pd.DataFrame(rows, columns=["output", "component", "of", "value"])


def _between_sites(kernel: MixedKernel, sites: Deviations, columns: Columns) -> Iterator[Row]:
    yield from _of_mixed(kernel, _DEVIATION, columns)
    new = sites.witnesses[-1]
    if own := float(kernel.regional_weight.numpy()) * new.weighing.solitude * new.kernel.variance:
        yield "between sites: sd of the detail in a module's own region", "", own**0.5
    dispersed = [w for w in sites.known if w.scatter.dispersion and w.weighing.weight < 1]
    for witness in dispersed[:1]:
        yield "counts: variance over mean", "", 1 / witness.weighing.weight


def _of_mixed(kernel: MixedKernel, words: dict[str, str], columns: Columns) -> Iterator[Row]:
    """Variances are given as sds. A category has one row, and an input that is ignored has none."""
    is_used = np.asarray(kernel.scaling)[2] > 0
    for name, component in words.items():
        value: Array = getattr(kernel, name).numpy() ** (1 if name == "lengthscales" else 0.5)
        if not value.ndim:
            yield component, "", float(value)
            continue
        for i in sorted({columns.groups[i] for i in np.flatnonzero(is_used)}):
            column, holds, _ = columns.inputs[i]
            if holds != "level":
                yield component, columns.input_names[i], value[i]
            else:  # two levels differ in two inputs
                factor = 0.5**0.5 if name == "lengthscales" else 2**0.5
                yield (
                    component,
                    f"{columns.keys[column]}, from one level to another",
                    factor * value[i],
                )


def _as_named(whose: str, module: object, columns: Columns) -> Iterator[Row]:
    """The parameters of a kernel or a likelihood, by GPflow's names for them."""
    for name, parameter in parameter_dict(module).items():
        values = np.ravel(parameter) if isinstance(parameter, Parameter) else ()
        labels = columns.input_names if len(values) == columns.width > 1 else range(len(values))
        for label, value in zip(labels, values):
            yield f"{whose}: {name[1:]}", str(label) * (len(values) > 1), value

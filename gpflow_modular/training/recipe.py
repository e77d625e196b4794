"""The options of `fit_module`, checked once and in a form that can travel to workers."""

from dataclasses import dataclass
from typing import Any

import gpflow
import numpy as np
from gpflow import kernels

from ..blueprint import Blueprint, bind, describe, free, holding, positive, sketch
from ..data import Dataset, output_names, read_data
from ..engine.linalg import padded_size
from ..engine.structure import describe_gp
from ..errors import ArgumentError, check_count
from ..inputs import Array, Columns
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import declared_outputs, function_count
from ..modules.disclosure import LEAST_ROWS
from .options import check_parts, read_inducing
from .sizing import Created, default_kernel, default_mean, gaussian

MOST_DEFAULT_INDUCING = 256


@dataclass(frozen=True, eq=False)
class Recipe:
    # The kernel, mean and likelihood, with None for each that was not given.
    given: Blueprint
    created: Created
    Z: Array | None
    columns: Columns | None
    outputs: tuple[str, ...] | None
    num_inducing: int | None
    shared: bool
    seed: int
    jitter: float

    @classmethod
    def of(
        cls,
        *,
        likelihood: Any = None,
        kernel: Any = None,
        mean_function: Any = None,
        num_inducing: int | None = None,
        inducing_variable: Any = None,
        hyperparameters: str = "own",
        output: Any = None,
        seed: int = 0,
    ) -> "Recipe":
        likelihood = check_parts(kernel, mean_function, likelihood)
        check_count("seed", seed, 0)
        if hyperparameters not in ("own", "shared", "fixed"):
            raise ArgumentError(
                f'hyperparameters must be "own", "shared" or "fixed", not {hyperparameters!r}.'
            )
        names = declared_outputs(likelihood) or output_names(output)
        if output is not None and output_names(output) != names:
            raise ArgumentError(f"output is {output!r}, but the likelihood names {names}.")
        objects = kernel, mean_function, likelihood
        if hyperparameters == "fixed" and all(part is None for part in objects):
            raise ArgumentError(
                'hyperparameters="fixed" needs a kernel, mean or likelihood to keep.'
            )
        given = describe(objects)
        if hyperparameters == "fixed":
            given = Blueprint(holding(given.tree, range(len(given.values))), given.values)
        Z, columns = read_inducing(inducing_variable, num_inducing, None)
        return cls(
            given,
            Created(*(part is None for part in objects)),
            Z,
            columns,
            names,
            num_inducing if Z is None else len(Z),
            hyperparameters == "shared",
            seed,
            gpflow.default_jitter(),
        )

    @property
    def positional(self) -> bool:
        """Whether something refers to columns by position, so parts must agree on the order."""
        return self.shared or self.Z is not None or not (self.created.kernel and self.created.mean)

    def reader(self) -> Any:
        """A function from a part to its checked rows."""
        likelihood = bind(self.given.tree[2]) or gaussian(None)
        mixed = isinstance(likelihood, HeterogeneousLikelihood)
        parts = list(likelihood.likelihoods) if mixed else likelihood
        return lambda data: read_data(data, parts, self.columns, self.outputs).observed()

    def template(self, inputs: int, outputs: int, inducing: int) -> Blueprint:
        """The GP of one part, before its values are sized."""
        kernel, mean, likelihood = self.given.sketch(self.given.tree)
        if not isinstance(likelihood, HeterogeneousLikelihood):
            parts = [
                self.given.sketch(self.given.tree[2]) or gaussian(positive(1.0))
                for _ in range(outputs)
            ]
            likelihood = parts[0] if outputs == 1 else HeterogeneousLikelihood(parts)
        latents = functions = function_count(likelihood)
        if kernel is None:
            # A Matérn kernel pays only where there are enough points to represent it.
            rich = inducing > 8 * max(inputs, 2)
            family = kernels.Matern52 if rich else kernels.SquaredExponential
            each = [default_kernel(inputs, family) for _ in range(functions)]
            several = sketch(kernels.SeparateIndependent, _active_dims=slice(None), kernels=each)
            kernel = several if functions > 1 else each[0]
        elif isinstance(kernel, kernels.Combination) and isinstance(
            kernel, kernels.MultioutputKernel
        ):
            latents = len(kernel.kernels)
        Z = free(np.zeros((inducing, inputs)), trainable=self.Z is None)
        return describe_gp(kernel, mean or default_mean(functions), likelihood, [Z] * latents)

    def inducing_count(self, data: Dataset) -> int:
        if self.num_inducing is not None:
            return self.num_inducing
        rows = fewest_observed(data)
        most = max(min(rows // LEAST_ROWS, int(4 * rows**0.5), MOST_DEFAULT_INDUCING), 1)
        # A short ladder of sizes lets parts of similar length share a batch.
        count = next(size for size in range(most, 0, -1) if padded_size(size) == size)
        if len(np.unique(data.X[: 4 * count, 0])) < count:
            count = min(count, len(np.unique(data.X, axis=0)))
        return count


def fewest_observed(data: Dataset) -> int:
    """The rows of the output that has the fewest, leaving out any that has none."""
    observed = len(data.Y) - np.isnan(data.Y).sum(0)
    return int(observed[observed > 0].min())

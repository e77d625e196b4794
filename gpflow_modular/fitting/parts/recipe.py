"""The options of `fit_module`, checked once and in a form that can travel to workers."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Literal, TypedDict

import gpflow
import numpy as np
from gpflow import functions, kernels
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ... import policy
from ...aliases import Array, Data, Inducing, Likelihoods, OutputNames
from ...blueprints.blueprint import Blueprint
from ...blueprints.build import sketch
from ...blueprints.describe import describe
from ...blueprints.tree import free, positive
from ...core.spec import Spec
from ...data.columns import Columns
from ...data.dataset import Dataset, fewest_observed, for_training, output_names, read_data
from ...errors import (
    ArgumentError,
    DataError,
    UnsupportedModelError,
    check_count,
    check_type,
    listing,
)
from ...likelihoods import Bernoulli, HeterogeneousLikelihood
from ...likelihoods.family import function_count
from ...likelihoods.heterogeneous import declared_outputs
from ...likelihoods.stock import targets_of
from ...numerics.linalg import padded_size
from ...privacy.differential.budget import Privacy
from ...privacy.standouts import Repeats
from ..options import check_parts, read_inducing
from ..starts.sizing import Created, default_kernel, default_mean, gaussian
from ..starts.terms import index_columns
from ..widen import widen
from .outputs import boolean_outputs, check_no_row_values, is_default_gaussian, likelihood_of

Hyperparameters = Literal["own", "shared", "fixed"]


class FitOptions(TypedDict, total=False):
    """The keywords of `Recipe.of`, which `fit_modules` passes on."""

    likelihood: Likelihoods | None
    kernel: Kernel | None
    mean_function: Function | None
    num_inducing: int | None
    inducing_variable: Inducing | None
    hyperparameters: Hyperparameters
    output: OutputNames | None
    seed: int
    allow_disclosure: bool
    privacy: Privacy | None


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
    # Whether the rows are not secret, so that nothing is done to pass the disclosure guard.
    may_disclose: bool
    # Whether no likelihood was given, not even the default one spelt out.
    infers_likelihood: bool
    privacy: Privacy | None
    # In place of the usual ones: a default kernel's class, and a default mean with slopes.
    kernel_class: type | None = None
    sloped: bool = False

    @classmethod
    def of(
        cls,
        *,
        likelihood: Likelihoods | None = None,
        kernel: Kernel | None = None,
        mean_function: Function | None = None,
        num_inducing: int | None = None,
        inducing_variable: Inducing | None = None,
        hyperparameters: Hyperparameters = "own",
        output: OutputNames | None = None,
        seed: int = 0,
        allow_disclosure: bool = False,
        privacy: Privacy | None = None,
    ) -> "Recipe":
        likelihood = check_parts(kernel, mean_function, likelihood)
        check_count("seed", seed, 0)
        if not isinstance(allow_disclosure, bool | np.bool_):
            raise ArgumentError(
                f"allow_disclosure must be True or False, not {allow_disclosure!r}."
            )
        if hyperparameters not in ("own", "shared", "fixed"):
            raise ArgumentError(
                f'hyperparameters must be "own", "shared" or "fixed", not {hyperparameters!r}.'
            )
        names = declared_outputs(likelihood) or output_names(output)
        if output is not None and output_names(output) != names:
            raise ArgumentError(f"output is {output!r}, but the likelihood names {names}.")
        spelt_out = hyperparameters != "fixed" and is_default_gaussian(likelihood)
        check_type("privacy", privacy, Privacy)
        if privacy:
            _check_private(
                None if spelt_out else likelihood,
                names,
                kernel=kernel is not None,
                mean_function=mean_function is not None,
                num_inducing=num_inducing is not None,
                inducing_variable=inducing_variable is not None,
                hyperparameters=hyperparameters != "own",
                allow_disclosure=allow_disclosure,
            )
        objects = kernel, mean_function, None if spelt_out and not privacy else likelihood
        if hyperparameters == "fixed" and all(part is None for part in objects):
            raise ArgumentError(
                'hyperparameters="fixed" needs a kernel, mean or likelihood to keep.'
            )
        given = describe(objects)
        if hyperparameters == "fixed":
            given = given.holding(range(len(given.values)))
        Z, columns = read_inducing(inducing_variable, num_inducing, None, likelihood)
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
            bool(allow_disclosure),
            likelihood is None,
            privacy,
        )

    @property
    def positional(self) -> bool:
        """Whether something refers to columns by position, so parts must agree on the order."""
        return self.shared or self.Z is not None or not (self.created.kernel and self.created.mean)

    @property
    def hides(self) -> bool:
        """Whether the package places the points, and keeps them off the rows."""
        return self.Z is None and not self.may_disclose

    @property
    def guarded(self) -> bool:
        """Whether points may be dropped, and rows withheld, to pass the disclosure guard."""
        return self.num_inducing is None and not self.may_disclose

    def whole_columns(self, inputs: int) -> list[int]:
        return index_columns(self.given.tree[0], self.given.tree[1], inputs)

    def reader(self) -> Callable[[Data], tuple[Dataset, tuple[bool, ...]]]:
        """A function from a part to its checked rows, and to which outputs default to classes."""
        likelihood = self.given.sketch(self.given.tree[2]) or gaussian(None)
        mixed = isinstance(likelihood, HeterogeneousLikelihood)
        parts = list(likelihood.likelihoods) if mixed else [likelihood]
        targets = targets_of(parts)

        def read(data: Data) -> tuple[Dataset, tuple[bool, ...]]:
            rows = read_data(
                data,
                targets if mixed else targets[0],
                self.columns,
                self.outputs,
                learn=self.Z is None,
            )
            for part in [] if self.created.likelihood else parts:
                check_no_row_values(part, len(rows.X))
            if self.guarded:
                _check_any_input_stays(rows)
            plain = (False,) * len(rows.outputs)
            return for_training(rows), boolean_outputs(
                data, rows
            ) if self.infers_likelihood else plain

        return read

    def template(self, columns: Columns, booleans: tuple[bool, ...], inducing: int) -> Spec:
        """The GP of one part, before its values are sized."""
        kernel, mean, likelihood = self.given.sketch(self.given.tree)
        widen(kernel, mean, columns)
        inputs = columns.width
        if not isinstance(likelihood, HeterogeneousLikelihood):
            parts = [
                likelihood_of(given, d, len(booleans))
                if (given := self.given.sketch(self.given.tree[2]))
                else Bernoulli()
                if boolean
                else gaussian(positive(1.0))
                for d, boolean in enumerate(booleans)
            ]
            likelihood = parts[0] if len(parts) == 1 else HeterogeneousLikelihood(parts)
        latents = count = function_count(likelihood)
        if kernel is None:
            rich = self.may_disclose or inducing > policy.MATERN_POINTS * max(inputs, 2)
            family = self.kernel_class or (kernels.Matern52 if rich else kernels.SquaredExponential)
            by_latent = [default_kernel(inputs, family) for _ in range(count)]
            several = sketch(
                kernels.SeparateIndependent, active_dims=slice(None), kernels=by_latent
            )
            kernel = several if count > 1 else by_latent[0]
        elif isinstance(kernel, kernels.Combination) and isinstance(
            kernel, kernels.MultioutputKernel
        ):
            latents = len(kernel.kernels)
        if self.sloped:
            mean = sketch(
                functions.Linear, A=free(np.zeros((inputs, count))), b=free(np.zeros(count))
            )
        Z = free(np.zeros((inducing, inputs)), trainable=self.Z is None)
        return Spec.of(kernel, mean or default_mean(count), likelihood, [Z] * latents)

    def inducing_count(self, data: Dataset, repeats: Repeats) -> int:
        if self.num_inducing is not None:
            return self.num_inducing
        if self.may_disclose and len(repeats.distinct) <= policy.MOST_EXACT_ROWS:
            return len(repeats.distinct)
        rows = fewest_observed(data)
        most = min(
            rows // policy.LEAST_ROWS,
            int(policy.POINTS_A_ROOT * rows**0.5),
            policy.MOST_PART_INDUCING,
        )
        distinct = repeats.distinct
        if self.guarded and len(distinct) < len(data.X) and not repeats.on_grid:
            # A point blends five distinct rows, or stands for one that five share.
            common = np.count_nonzero(repeats.count[distinct] >= policy.LEAST_ROWS)
            if common < len(distinct):
                most = min(most, common + (len(distinct) - common) // policy.LEAST_ROWS)
        return min(_on_ladder(most), len(distinct))


def _check_any_input_stays(rows: Dataset) -> None:
    gappy = (c.fill is not None or None in c.levels for c in rows.columns.each if c.kind != "aside")
    if len(rows.X) < policy.LEAST_ROWS and all(gappy):
        raise DataError(
            f"X has {len(rows.X)} row(s) and an empty cell in every column, so the guard would "
            "hide all its inputs. Add these rows to another part."
        )


def _check_private(likelihood: Likelihood | None, names: Sized | None, **given: bool) -> None:
    if options := [name for name, is_given in given.items() if is_given]:
        raise ArgumentError(
            f"A private module takes no {listing(options)}, as its bounds fix its form. A kernel, "
            "a mean and inducing points can be given to the MetaGP."
        )
    covered = likelihood is None or type(likelihood) in (Bernoulli, gpflow.likelihoods.Bernoulli)
    if not covered or len(names or ()) > 1:
        raise UnsupportedModelError(
            "A private module has one output, Gaussian or Bernoulli. Give no likelihood, "
            f"a plain Gaussian() or a Bernoulli(classes), not this {type(likelihood).__name__}. "
            "Counts and amounts can go in as numbers, best as their log."
        )


def _on_ladder(most: int) -> int:
    """A short ladder of sizes lets parts of similar length share a batch."""
    return next((size for size in range(most, 0, -1) if padded_size(size) == size), 1)

"""A GP without variables."""

from collections.abc import Sequence
from functools import lru_cache

import gpflow
import numpy as np
from gpflow.base import TensorType
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ..aliases import Array
from ..blueprints.blueprint import Blueprint
from ..blueprints.describe import describe
from ..blueprints.tree import Value
from .structure import Structure, mixing_slot
from .traced import Values

_structure = lru_cache(maxsize=256)(Structure)


class Spec(Blueprint):
    """The blueprint of `(kernel, mean, likelihood, Z of each latent)`."""

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        mean: Function,
        likelihood: Likelihood,
        inducing: Sequence[Value | TensorType],
        sources: list[gpflow.Parameter] | None = None,
    ) -> "Spec":
        """From GPflow objects or sketches. `sources` receives what fills each slot."""
        described = describe((kernel, mean, likelihood, tuple(inducing)), sources)
        return cls(described.tree, described.values)

    @property
    def structure(self) -> Structure:
        mixing = mixing_slot(self.tree)
        return _structure(self.tree, None if mixing is None else len(self.values[mixing]))

    @property
    def Z(self) -> Array:
        """The first latent's points, which are every latent's unless they were given their own."""
        return self.values[self.structure.inducing[0]]

    @property
    def batched(self) -> list[Array]:
        """The values as a batch of one problem."""
        return [value[None] for value in self.values]

    def at(self, values: Values, problem: int = 0) -> "Spec":
        """With the values of one problem of a batch."""
        return Spec(self.tree, tuple(np.array(value[problem]) for value in values))

    def with_Z(self, Z: Array) -> "Spec":
        return self.with_values({self.structure.inducing[0]: Z})

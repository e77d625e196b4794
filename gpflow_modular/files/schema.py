"""Version 2 of the file format, field by field. `msgspec` holds every file to it, both ways.

A change here is a change of the format: see docs/file-format.md.
"""

import sys
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from .. import policy
from ..aliases import Array
from ..blueprints.blueprint import Blueprint
from ..privacy.risks import RiskKind

FORMAT = "gpflow_modular"
VERSION = 2

MOST_HEADER_BYTES = 64 << 20
MOST_FILE_BYTES = 4 << 30
MOST_NESTING = 100
MOST_TREE_PARTS = 100_000
MOST_QUADRATURE_POINTS, MOST_QUADRATURE_AXES, MOST_AXIS_POINTS = 1_000_000, 20, 300
# Attributes of stock classes from which arrays are made.
MOST_COUNTS = {
    "num_bins": 10_000,
    "num_classes": 10_000,
    "width": 10_000,
    "num_gauss_hermite_points": MOST_AXIS_POINTS,
}

Kind: TypeAlias = Literal["module", "model", "meta"]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Finite: TypeAlias = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Names: TypeAlias = tuple[str, ...]
# `Z`, `R` and `y`.
SiteArrays: TypeAlias = tuple[Array, Array, Array]


class Record(Struct, forbid_unknown_fields=True):
    """An `Array` in one is stored as a `Slice`, and a `Blueprint` as a `Filled` tree."""


class Slice(Record):
    # The start in the file's vector of numbers, then the shape.
    array: Annotated[tuple[Count, ...], Meta(min_length=1)]


class Filled(Record):
    tree: Count
    values: tuple[Array, ...]


# ---- Trees: GPflow objects without their values


class Part(Record, tag_field="is", tag=str.lower):
    pass


class Object(Part):
    name: str
    fields: dict[str, "Branch"]


class Parameter(Part):
    index: Count
    transform: Object | None
    # None for a plain tensor or number.
    trainable: bool | None
    prior: Object | None
    prior_on: Literal["constrained", "unconstrained"]


class Constant(Part):
    dtype: Annotated[str, Meta(pattern=r"^[<>|][fiub]\d$")]
    shape: tuple[Count, ...]
    cells: list[bool | int | float]


class Items(Part):
    items: list["Branch"]


class Name(Part):
    """A function or a class, such as a link."""

    name: str


Branch: TypeAlias = Object | Parameter | Constant | Items | Name | str | bool | int | float | None


# ---- Modules


class InputColumn(Record, omit_defaults=True):
    kind: Literal["number", "category", "blank", "aside"] = "number"
    levels: Annotated[tuple[str | None, ...], Meta(max_length=policy.MOST_LEVELS + 1)] = ()
    numbered: bool = False
    fill: Finite | None = None
    optional: bool = False
    two_valued: bool = False


class InputColumns(Record):
    each: tuple[InputColumn, ...]
    names: Names | None
    takes_empty: bool


class Disclosure(Record, array_like=True):
    kind: RiskKind
    text: str


class ModuleKernel(Record):
    shape: Array
    variance: Finite
    rates: Array


class SiteRecord(Record):
    """One site of a frozen meta-GP with deviations."""

    name: str
    site: SiteArrays
    rows: Count
    flat: bool
    moments: Array
    kernel: ModuleKernel
    # Missed variance, noise, residual variance, degrees of freedom and echo.
    scatter: tuple[Finite, Finite, Finite, Finite, Finite]
    own_noise: Array | None
    learned_noise: bool
    counts: bool
    # Weight, noise, blur, shift and scale.
    level: tuple[Finite, Finite, Finite, Finite, Finite] | None


class DeviationsRecord(Record):
    vector: Array
    witnesses: tuple[SiteRecord, ...]
    usual: ModuleKernel
    blur: Finite


class Source(Record):
    """The GP that a module predicts with."""

    gp: Blueprint
    jitter: Finite
    # What a stock model had on the diagonal, in place of that share of the kernel's variance.
    added_jitter: Array | None
    # The whitened mean and root.
    q: tuple[Array, Array]
    columns: InputColumns
    outputs: Names
    deviations: tuple[DeviationsRecord, ...]


class PublicBound(Record, array_like=True):
    key: str | int
    is_range: bool
    items: tuple[str | bool | int | float, ...]


class ReleaseRecord(Record):
    epsilon: Finite
    delta: Finite
    bounds: tuple[PublicBound, ...]
    inputs: tuple[str | int, ...]
    target: tuple[Finite, Finite]
    sums: Array
    noise: Annotated[float, Meta(gt=0, le=sys.float_info.max)]


class ModuleRecord(Record):
    name: str
    identity: str
    source: Source
    sites: tuple[SiteArrays, ...]
    constant: Finite
    elbo: Finite
    num_data: Count | None
    rows: tuple[Count, ...]
    moments: Array
    scatter: Array
    flat: tuple[bool, ...]
    learned_noise: tuple[bool, ...]
    lineage: tuple[tuple[str, str], ...]
    risks: tuple[Disclosure, ...]
    withheld: Count
    learned_kernel: bool
    input_sd: Array | None
    given_columns: Names | None
    release: ReleaseRecord | None


# ---- Models


class ModelRecord(Record):
    # The kernel, mean, likelihood, inducing points, `q_mu` and `q_sqrt`.
    parts: Blueprint
    whiten: bool
    num_data: Count | None
    columns: InputColumns
    outputs: Names | None
    jitter: Finite
    risks: tuple[Disclosure, ...]
    # A digest of the posterior that the risks are for.
    checked: str


class PlanRecord(Record):
    modules: Annotated[tuple[ModuleRecord, ...], Meta(min_length=1)]
    # By output, a row for each site.
    levels: tuple[tuple[str, Array], ...]
    default_kernel: bool
    default_mean: bool
    default_inducing: bool
    num_inducing: Count | None
    default_noise: Names
    may_deviate: bool
    spreads: Array | None
    by_rows: Names | None
    new_count: Count
    fitted: bool
    tainted: bool


class MetaRecord(Record):
    model: ModelRecord
    plan: PlanRecord
    trained_outside: bool


RECORDS: dict[Kind, type[Record]] = {
    "module": ModuleRecord,
    "model": ModelRecord,
    "meta": MetaRecord,
}

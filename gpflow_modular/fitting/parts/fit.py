"""`fit_module` and `fit_modules`: from parts of a data set to their modules."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from gpflow.functions import Function
from gpflow.kernels import Kernel

from ... import policy
from ...aliases import Data, Inducing, Likelihoods, OutputNames
from ...data.align import Holder, joint_columns
from ...data.columns import Columns
from ...data.partition import Regions
from ...display import progress
from ...errors import (
    ArgumentError,
    ConvergenceWarning,
    ModularError,
    PartsError,
    WithheldRowsWarning,
    check_options,
    listing,
)
from ...evidence.module import FrozenModule, checked_name
from ...numerics.threads import computing, each
from ...privacy.differential.budget import Privacy
from ..private import private_module
from ..workers import Workers, remote_pieces
from .batch import Batch, Part, batches, screened
from .freeze import Outcome
from .recipe import FitOptions, Hyperparameters, Recipe
from .rivals import fit_own
from .shared import Share, fit_shared

if TYPE_CHECKING:
    from distributed import Client, Future


# A job is a list: first the key and name of each part, then each part's data, local or a future.
Job = list[Any]

_TO_KEEP = "To keep every row, give num_inducing, or allow_disclosure=True if they are not secret."


def fit_module(
    data: Data,
    *,
    likelihood: Likelihoods | None = None,
    kernel: Kernel | None = None,
    mean_function: Function | None = None,
    num_inducing: int | None = None,
    inducing_variable: Inducing | None = None,
    hyperparameters: Hyperparameters = "own",
    name: str | None = None,
    output: OutputNames | None = None,
    seed: int = 0,
    allow_disclosure: bool = False,
    privacy: Privacy | None = None,
) -> FrozenModule:
    """Train a sparse GP on `data`, `(X, y)` or `{output: (X, y)}` in raw units, and freeze it.

    The defaults are a Gaussian likelihood (`Bernoulli` for booleans), an ARD kernel and a constant
    mean, sized from the data, on inducing points chosen so that the module passes the disclosure
    guard. Objects that you give are copied, and a given `inducing_variable` stays put.

    :param hyperparameters: `"own"` learns them; `"fixed"` keeps those of the objects you gave.
    :param allow_disclosure: for rows that are not secret. Nothing is withheld, a small part gets a
        point on every row, and a larger one more points where they help. Saving needs its own flag.
    :param privacy: a budget and public bounds, to make the module differentially private.
    """
    recipe = Recipe.of(
        likelihood=likelihood,
        kernel=kernel,
        mean_function=mean_function,
        num_inducing=num_inducing,
        inducing_variable=inducing_variable,
        hyperparameters="own" if hyperparameters == "shared" else hyperparameters,
        output=output,
        seed=seed,
        allow_disclosure=allow_disclosure,
        privacy=privacy,
    )
    (outcome,) = _fit_job([[(0, checked_name(name))], data], recipe)
    if isinstance(outcome.result, Exception):
        raise outcome.result
    _warn([outcome])
    return outcome.result


def fit_modules(
    parts: "Iterable[Data | Future] | Mapping[Any, Data | Future]",
    *,
    executor: "Executor | Client | None" = None,
    **options: Unpack[FitOptions],
) -> list[FrozenModule]:
    """`fit_module` for a list of parts, or a dict of them by name, in one vectorised computation.

    `hyperparameters="shared"` learns one set for all. If some parts fail, the `PartsError` names
    them and carries the modules of the others.

    :param executor: a `concurrent.futures.Executor` (spawned, not forked) or a Dask `Client`. With
        a client, parts may be futures or delayed objects, whose rows then stay on their worker.
    """
    if "name" in options:
        raise ArgumentError("To name the modules, pass parts as a dict {name: (X, y)}.")
    check_options("fit_modules", options, Recipe.of)
    recipe, workers = Recipe.of(**options), Workers(executor)
    if recipe.privacy and isinstance(parts, Regions):
        raise ArgumentError(
            "The borders of partition depend on the rows, so its parts cannot be private. Make one "
            "private module of the table, or split it at borders that are public."
        )
    named = isinstance(parts, Mapping)
    keyed: dict[Hashable, object]
    if isinstance(parts, Mapping):
        keyed = dict(parts)
    else:
        keyed = dict(enumerate(parts if isinstance(parts, Iterable) else ()))
    if not keyed or (isinstance(parts, tuple) and any(hasattr(part, "shape") for part in parts)):
        raise ArgumentError("parts must be a list or a dict with at least one pair (X, y).")
    remote = {key: part for key, part in keyed.items() if workers.is_remote(part)}
    groups, failures = workers.by_worker(remote) if remote else ([], {})
    local = {key: part for key, part in keyed.items() if key not in remote}
    jobs: list[Job] = [
        [[(key, str(key) if named else None) for key in keys], *(group[key] for key in keys)]
        for group in (local, *groups)
        for keys in _split(group, len(keyed), executor is not None)
    ]
    if recipe.positional and not (recipe.columns and recipe.columns.names):
        ordered = sorted(jobs, key=lambda job: list(keyed).index(job[0][0][0]))
        asked = (
            next(workers.map(_columns, [job], recipe))
            if job[0][0][0] in remote
            else _columns(job, recipe)
            for job in ordered
        )
        recipe = replace(
            recipe, columns=next((c for c in asked if isinstance(c, Columns)), recipe.columns)
        )

    outcomes = _fit_jobs(workers, jobs, recipe, len(keyed))
    results = failures | {outcome.key: outcome.result for outcome in outcomes}
    modules = [module for key in keyed if isinstance(module := results[key], FrozenModule)]
    if failures := {key: error for key in keyed if isinstance(error := results[key], Exception)}:
        raise PartsError(modules, failures)
    _warn(outcomes)
    return modules


def _split(parts: Mapping[Hashable, object], total: int, travelling: bool) -> list[list[Hashable]]:
    """The keys of each job: enough jobs to keep workers busy, each small enough to send."""
    jobs: list[list[Hashable]] = []
    rows = 0
    for key, part in parts.items():
        if not jobs or (
            travelling and (len(jobs[-1]) * policy.JOBS >= total or rows >= policy.ROWS_A_JOB)
        ):
            jobs.append([])
            rows = 0
        jobs[-1].append(key)
        if travelling and isinstance(part, tuple) and part and not remote_pieces(part):
            rows += np.shape(part[0])[0] if getattr(part[0], "ndim", 0) else 0
    return jobs


def _fit_jobs(workers: Workers, jobs: list[Job], recipe: Recipe, total: int) -> list[Outcome]:
    if recipe.shared:
        # A process pool would be sent every row at every step, so only Dask takes this search.
        workers = workers if workers.is_dask else Workers(None)

        def start(
            function: Callable[..., object], items: Sequence[object], *arguments: object
        ) -> list[Any]:
            if workers.is_dask:
                return workers.start(function, items, *arguments)
            return [function(item, *arguments) for item in items]

        def ask(
            items: Sequence[object], function: Callable[..., object], *arguments: object
        ) -> list[Any]:
            answers = list(workers.map(function, items, *arguments))
            for error in (answer for answer in answers if isinstance(answer, Exception)):
                raise error
            return answers

        # One set of lengthscales needs one set of inputs.
        read = start(_screen, jobs, recipe)
        holders = [holder for answer in ask(read, _holders) for holder in answer]
        shares = start(_prepare, read, recipe, joint_columns(holders) if holders else None)
        with progress("Shared hyperparameters", " steps") as bar, computing():
            return fit_shared(partial(ask, shares), recipe, bar.update)
    with progress("Fitting modules", " modules", total) as bar:
        if workers.executor is None:
            return _fit_job(jobs[0], recipe, bar.update)
        outcomes: list[Outcome] = []
        for job, answer in zip(jobs, workers.map(_fit_job, jobs, recipe)):
            if isinstance(answer, Exception):
                outcomes += [Outcome(key, answer) for key, _ in job[0]]
            else:
                outcomes += answer
            bar.update(len(job[0]))
        return outcomes


def _read(job: Job, recipe: Recipe) -> tuple[list[Part], list[Outcome]]:
    read, parts, failures = recipe.reader(), [], []
    for (key, name), data in zip(job[0], job[1:]):
        try:
            parts.append(Part(key, name, *read(data)))
        except ModularError as error:
            failures.append(Outcome(key, error))
    return parts, failures


def _columns(job: Job, recipe: Recipe) -> Columns | None:
    """The columns of a job's first readable part."""
    readable = (
        part for label, data in zip(job[0], job[1:]) for part in _read([[label], data], recipe)[0]
    )
    return next((part.data.columns for part in readable), None)


@computing()
def _screen(job: Job, recipe: Recipe) -> tuple[list[Part], list[Outcome]]:
    parts, failures = _read(job, recipe)
    return screened(recipe, parts), failures


def _holders(read: tuple[list[Part], list[Outcome]]) -> list[Holder]:
    distinct = {part.data.columns: part for part in read[0]}.items()
    return [Holder(f"part {p.key!r}", columns, p.data.X.mean(0)[None]) for columns, p in distinct]


@computing()
def _prepare(
    read: tuple[list[Part], list[Outcome]], recipe: Recipe, columns: Columns | None
) -> Share:
    parts = [
        part
        if columns is None or columns == part.data.columns
        else replace(part, data=part.data.on(columns), known_repeats=None)
        for part in read[0]
    ]
    return list(each(lambda group: Batch(recipe, group), batches(recipe, parts))), read[1]


@computing()
def _fit_job(job: Job, recipe: Recipe, on_done: Callable[[int], object] = int) -> list[Outcome]:
    def fit(parts: list[Part]) -> list[Outcome]:
        try:
            return fit_own(recipe, parts)
        except Exception as error:
            if len(parts) == 1 or isinstance(error, ModularError):
                return [Outcome(part.key, error) for part in parts]
            return fit(parts[::2]) + fit(parts[1::2])  # find the part that is to blame

    if recipe.privacy:
        released = []
        for (key, name), data in zip(job[0], job[1:]):
            released.append(_private(key, name, data, recipe))
            on_done(1)
        return released
    parts, outcomes = _screen(job, recipe)
    for finished in each(fit, batches(recipe, parts)):
        outcomes += finished
        on_done(len(finished))
    return outcomes


def _private(key: Hashable, name: str | None, data: Data, recipe: Recipe) -> Outcome:
    assert recipe.privacy
    likelihood, (output,) = recipe.given.sketch(recipe.given.tree[2]), recipe.outputs or (None,)
    try:
        return Outcome(key, private_module(data, recipe.privacy, likelihood, name, output))
    except Exception as error:  # the others have spent their budgets, and must not be lost
        return Outcome(key, error)


def _warn(outcomes: Sequence[Outcome]) -> None:
    done = [(o.result, o.converged) for o in outcomes if isinstance(o.result, FrozenModule)]
    if names := [module.name for module, converged in done if not converged]:
        message = f"The hyperparameters of module(s) {listing(names)} had not converged."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if short := [module for module, _ in done if module.withheld]:
        message = (
            f"{sum(module.withheld for module in short)} isolated row(s) were withheld from "
            f"module(s) {listing(module.name for module in short)}, because they could have been "
            f"read back. {_TO_KEEP}"
        )
        warnings.warn(message, WithheldRowsWarning, stacklevel=3)
    if blunted := {
        o.result.name: o.blunted
        for o in outcomes
        if isinstance(o.result, FrozenModule) and o.blunted
    }:
        message = (
            f"{sum(blunted.values())} row(s) of module(s) {listing(blunted)} have a level, an "
            "empty cell or an input value that fewer than five rows have or come near. It was "
            f"withheld, and a usual value stands in for it. {_TO_KEEP}"
        )
        warnings.warn(message, WithheldRowsWarning, stacklevel=3)

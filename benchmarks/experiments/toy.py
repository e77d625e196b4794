"""Appendix F.1, experiments i to iii."""

import problems
import stock
from harness import timed

import gpflow_modular as gm

from .table import ensembles, experiment, meta_and_ensembles, score, trained

# An L-BFGS step on millions of rows takes seconds; speed.py times that.
MOST_POOLED_ROWS = 100_000


def _pooled(parts, test):
    data = problems.pooled(parts)
    note = f", hyperparameters from {MOST_POOLED_ROWS:,} rows" * (len(data[0]) > MOST_POOLED_ROWS)
    return f"Pooled SGPR{note}", trained(test, stock.sgpr, data, 35, learn_on=MOST_POOLED_ROWS)


@experiment(
    "Toy concatenation",
    seeds=3,
    target=lambda means: ("the meta-GP's RMSE is under 0.25", means["Meta-GP"].rmse < 0.25),
)
def concatenation(options, seed):
    """Generated: the appendix's function with its bias, and noise of variance 2. Five adjacent
    parts of 500 rows, with 15 inducing points each and 35 in the meta-GP. Here and in the next
    tables, RMSE and MAE are measured from the true function."""
    parts = problems.toy_parts(5, options.size(500, 100), seed, bias=True)
    test = problems.toy_test(seed, bias=True)
    yield from meta_and_ensembles(
        lambda: gm.fit_modules(parts, num_inducing=15), test, num_inducing=35
    )
    yield _pooled(parts, test)


def distributed(modules, seeds):
    @experiment(f"Distributed GPs, {200 * modules:,} rows", seeds)
    def rows(options, seed):
        """Generated: the appendix's function on 50 segments. Each module has 200 rows of one
        segment and 3 inducing points; the meta-GP and the pooled model have 35."""
        parts = problems.toy_parts(options.size(modules, 50), seed=seed)
        test = problems.toy_test(seed)
        yield from meta_and_ensembles(
            lambda: gm.fit_modules(parts, num_inducing=3), test, num_inducing=35
        )
        yield _pooled(parts, test)

    return rows


@experiment("The pyramid", seeds=2)
def pyramid(options, seed):
    """Generated: as for the distributed GPs, with 5,000 modules of 800 rows. The pyramid has two
    layers: meta-GPs of up to 100 modules, and one meta-GP of those."""
    count, rows, fan_in = options.size((5000, 800, 100), (50, 50, 25))
    parts, test = problems.toy_parts(count, rows, seed), problems.toy_test(seed)
    modules, seconds = timed(gm.fit_modules, parts, num_inducing=3)
    for method, width in ("Pyramid of meta-GPs", fan_in), ("Flat meta-GP", count):
        meta, merging = timed(gm.merge, modules, fan_in=width, num_inducing=35)
        yield method, score(meta, test, seconds + merging)
    yield from ensembles(modules, test, seconds)
    yield _pooled(parts, test)

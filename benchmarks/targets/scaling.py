"""Time and memory as jobs grow. Memory is gauged in a new process, where none is left over."""

import gc
import logging.handlers

import gpflow
import numpy as np
import problems
import tensorflow as tf
from harness import in_fresh_process, measured, resident_mb, timed, typical

import gpflow_modular as gm

from .table import growth, limit


def _fit_large_then_small(shapes, inducing):
    large, small = (problems.toy_parts(*shape) for shape in shapes)
    gm.fit_modules(problems.toy_parts(2), num_inducing=inducing)
    _, seconds, megabytes = measured(lambda: gm.fit_modules(large, num_inducing=inducing))
    return seconds, timed(gm.fit_modules, small, num_inducing=inducing)[1], megabytes


def tenfold(options):
    rows, count = options.size((2_000_000, 10_000), (2000, 100))
    for what, shapes, inducing in (
        (f"one part of {rows:,} rows", [(1, rows), (1, rows // 10)], 35),
        (f"50 parts of {rows // 50:,} rows", [(50, rows // 50), (50, rows // 500)], 3),
        (f"{count:,} parts of 200 rows", [(count, 200), (count // 10, 200)], 3),
    ):
        large, small, megabytes = in_fresh_process(_fit_large_then_small, shapes, inducing)
        tenth = "parts" if shapes[0][0] != shapes[1][0] else "rows"
        growth(f"`fit_modules` on {what}, against a tenth of the {tenth}", large, small, 11)
        limit(
            "Its peak memory beyond the input",
            f"{megabytes:.0f} MB",
            "",
            "< 1 GB",
            megabytes < 1024,
        )


def _regions(count, rows):
    """Modules of a rough map that grows with their number, and rows to predict."""
    rng, side = np.random.default_rng(0), count**0.5
    X = rng.uniform(0, side, (count * rows + 20_000, 2))
    y = rng.normal(0, 0.1, len(X))
    for scale in np.geomspace(0.3, 8, 24):
        y += np.cos(X @ rng.normal(0, scale, 2) + scale) / (1 + scale)
    parts = gm.partition((X[20_000:], y[20_000:]), rows=rows)
    # Sites that share their hyperparameters are quick to make, and merge like any others.
    kernel, noise = gpflow.kernels.Matern52(1.0, [0.7, 0.7]), gpflow.likelihoods.Gaussian(0.02)
    return gm.fit_modules(
        parts, kernel=kernel, likelihood=noise, hyperparameters="fixed", num_inducing=rows // 5
    ), X[:20_000]


def _merge_regions(count, rows):
    """The seconds of `fit`, those of predicting 20,000 rows, and the MB that both add."""
    modules, X = _regions(count, rows)
    start = resident_mb()
    meta, fitting, first = measured(lambda: gm.MetaGP(modules).fit())
    held = resident_mb() - start
    second = measured(lambda: meta.predict_y(X))[2]
    return fitting, typical(lambda: meta.predict_y(X), 1), first, max(first, held + second)


def many_regions(options):
    count = options.size(5000, 60)
    large, small = (_merge_regions(own, 200) for own in (count, count // 10))
    growth(f"`MetaGP.fit` on {count:,} regional modules, against a tenth", large[0], small[0], 11)
    growth("Predicting 20,000 rows from them", large[1], small[1], 2)
    *_, fitting, both = in_fresh_process(_merge_regions, count // 2, 400)
    what = (
        f"Peak memory of merging {count * 200:,} rows in {count // 2:,} modules; and of predicting"
    )
    limit(what, f"{fitting:,.0f} MB; {both:,.0f} MB", "", "< 2 GB", both < 2048)


def _fit_in_a_loop(count):
    """Resident MB halfway and at the end, and the number of retracing warnings."""
    log, rng, resident = logging.handlers.BufferingHandler(10**6), np.random.default_rng(0), []
    tf.get_logger().addHandler(log)
    for k in range(count):
        ((X, y),) = problems.toy_parts(1, rng.integers(200, 600), seed=k)
        likelihood, y = (gm.likelihoods.Bernoulli(), y > 0) if k % 2 else (None, y)
        module = gm.fit_module((X, y), likelihood=likelihood, num_inducing=20)
        gm.MetaGP([module], num_inducing=20).fit().predict_y(X)
        if k + 1 in (count // 2, count):
            gc.collect()
            resident.append(resident_mb())
    return resident, sum("retracing" in record.getMessage() for record in log.buffer)


def many_fits(options):
    count = options.size(200, 4)
    (halfway, end), warnings = in_fresh_process(_fit_in_a_loop, count)
    limit(
        f"Memory after {count} fits of a module and a meta-GP, of varying size, against halfway",
        f"{end:,.0f} MB, {warnings} retracing warnings",
        f"{halfway:,.0f} MB",
        "< 20 MB more, no warning",
        end - halfway < 20 and not warnings,
    )

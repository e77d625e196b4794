"""Merging many outputs."""

import numpy as np
from experiments.multi_output import london_parts, modules_of
from harness import in_version, timed

import gpflow_modular as gm

from .table import growth, race, skipped


def _sensors(count, rows, seed=0):
    """Outputs that mix two functions: two modules of each, and rows in the gap that each has."""
    rng, modules, gaps = np.random.default_rng(seed), [], {}
    for k, (a, b) in enumerate(rng.normal(size=(count, 2))):
        x, start = rng.uniform(0, 10, 2 * rows), rng.uniform(0, 8)
        y = a * np.sin(1.3 * x) + b * np.cos(2.1 * x) + rng.normal(0, 0.2, len(x))
        in_gap = (start < x) & (x < start + 2)
        parts = [(x[~in_gap][half::2], y[~in_gap][half::2]) for half in (0, 1)]
        modules += gm.fit_modules(parts, output=f"sensor {k}")
        gaps[f"sensor {k}"] = x[in_gap], y[in_gap]
    return modules, gaps


def _merged(modules, test):
    meta, seconds = timed(lambda: gm.MetaGP(modules).fit())
    return seconds, np.mean([gm.metrics.nlpd(meta, {name: rows}) for name, rows in test.items()])


def more_outputs(options):
    few, rows = options.size((4, 200), (1, 50))
    _merged(*_sensors(2, 50))
    small, large = (_merged(*_sensors(count, rows)) for count in (few, 6 * few))
    accuracy = f"NLPD in the gaps {large[1]:.2f} / {small[1]:.2f}"
    growth(f"Merging {6 * few} outputs, against {few}", large[0], small[0], 12, accuracy)


def london(options):
    case = "London's three outputs, merged from twelve modules, against version 0.1.0"
    if not (options.data and options.released):
        return skipped(case, "needs --data and --released")
    parts, test = london_parts(options, 0)
    ours, theirs = (in_version(folder, _london, parts, test) for folder in (None, options.released))
    race(case, ours[0], theirs[0], f"NLPD {ours[1]:.3f} / {theirs[1]:.3f}", least=5)


def _london(parts, test):
    return _merged([module for name in parts for module in modules_of(name, parts[name])], test)

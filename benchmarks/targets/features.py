"""Studies and private modules, at a usual size and at ten times that."""

import contextlib
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import in_fresh_process, measured

import gpflow_modular as gm

from .table import growth

WARDS = [f"ward {k}" for k in range(6)]
BOUNDS = {"age": (20, 90), "dose": (0, 1), "ward": WARDS, "y": (-3, 6)}


def _site(rng, rows):
    X = pd.DataFrame({"age": rng.normal(55, 12, rows), "dose": rng.random(rows)})
    X = X.assign(ward=rng.choice(WARDS, rows), years=rng.uniform(1, 4, rows))
    f = X.dose**2 + 0.3 * (X.ward == WARDS[0]) + X.age / 100 + rng.normal(0, 0.2)
    return X.assign(age=X.age.mask(rng.random(rows) < 0.1)), f.to_numpy()


def _calls(sites, rows, folder):
    """Yields each call's name and function. A later one may use an earlier one's result."""
    rng = np.random.default_rng(0)
    drawn = [_site(rng, rows) for _ in range(sites)]
    table = pd.concat([X for X, _ in drawn])
    numbers = [(X.drop(columns="years"), rng.normal(f, 0.5)) for X, f in drawn]
    counts = [(X, rng.poisson(X.years * rng.gamma(4, np.exp(f) / 4))) for X, f in drawn]
    likelihood, privacy = gm.likelihoods.NegativeBinomial("years"), gm.Privacy(1, 1e-5, BOUNDS)
    yield "`fit_modules`, `NegativeBinomial`", lambda: gm.fit_modules(counts, likelihood=likelihood)
    modules = yield "`fit_modules`, with categories and gaps", lambda: gm.fit_modules(numbers)
    meta = yield "their merge", lambda: gm.MetaGP(modules).fit()
    yield "`effect` over all rows", lambda: meta.effect(table, "ward", WARDS[:2])
    yield "`predict` on all rows", lambda: meta.predict(table)
    yield "`for_site`, predicting them", lambda: meta.for_site(modules[0].name).predict(table)
    yield "`save` and `load`", lambda: (meta.save(folder / "meta"), gm.load(folder / "meta"))
    yield "`export_saved_model`", lambda: gm.export_saved_model(meta, folder / "served")
    larger = [
        (X.drop(columns="years"), rng.normal(f, 0.5))
        for X, f in (_site(rng, 20 * rows) for _ in drawn)
    ]
    private = yield (
        "private modules of 20 times the rows",
        lambda: gm.fit_modules(larger, privacy=privacy),
    )
    meta = yield "their private merge", lambda: gm.MetaGP(private).fit()
    yield "its `save` and `load`", lambda: (meta.save(folder / "meta"), gm.load(folder / "meta"))


def _costs(sites, rows):
    """By call: its seconds, and the MB that it adds."""
    found, result = {}, None
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        calls = _calls(sites, rows, Path(folder))
        with contextlib.suppress(StopIteration):
            while True:
                name, call = calls.send(result)
                result, *found[name] = measured(call)
    return found


def _after_warming_up(sites, rows):
    _costs(2, 50)
    return _costs(sites, rows), _costs(10 * sites, rows)


def tenfold(options):
    sites, rows = options.size((10, 200), (2, 50))
    small, large = in_fresh_process(_after_warming_up, sites, rows)
    for name in small:
        case = f"{10 * sites} sites of {rows} rows, against {sites}: {name}"
        memory = f"{large[name][1]:.0f} MB / {small[name][1]:.0f} MB"
        growth(case, large[name][0], small[name][0], 12, memory)

"""Training modules, against loops of GPflow models and against GPyTorch."""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import problems
import real_data
import stock
from harness import duration, each_in_a_loop, import_seconds, in_fresh_process, in_version, timed
from scipy.special import expit

import gpflow_modular as gm

from .table import limit, race, skipped


def _bound(modules):
    return sum(module.elbo for module in modules) / sum(module.num_data for module in modules)


def _against_loop(options, case, parts, modules, seconds, fit_and_bound, least):
    sample = np.linspace(0, len(parts) - 1, options.size(13, 2)).astype(int)
    bounds, each = each_in_a_loop(lambda k: fit_and_bound(parts[k], modules[k].Z), sample)
    ours, theirs = _bound([modules[k] for k in sample]), np.mean(bounds) / len(parts[0][0])
    race(
        f"{len(parts):,} {case} (scaled up from a sample of {len(sample) - 1})",
        seconds,
        each * len(parts),
        f"bound a row {ours:.4f} / {theirs:.4f}",
        least=least,
    )


def gaussian(options):
    def sgpr_bound(part, Z):
        own = stock.sgpr(part, Z)
        return float(own.model.elbo()) - len(part[0]) * np.log(own.y_scale)

    parts = problems.toy_parts(options.size(5000, 50))
    modules, seconds = timed(gm.fit_modules, parts, num_inducing=3)
    case = "modules, against a loop of SGPR and Scipy"
    _against_loop(options, case, parts, modules, seconds, sgpr_bound, 1000)

    case = f"{len(parts):,} modules, against GPyTorch's batched SVGP in float64"
    if not options.torch:
        return skipped(case, "needs --torch")
    ours = _bound(modules)
    best = _gpytorch(
        options.torch, parts, [m.Z for m in modules], goal=ours, limit=options.size(45, 3)
    )
    outcome = "until it reaches our bound" if best["bound"] >= ours else "until its best bound"
    accuracy = f"bound a row {ours:.4f} / {best['bound']:.4f}"
    race(f"{case}, {outcome}", seconds, best["seconds"], accuracy, least=3)


def _default_modules(tables):
    """By table: the seconds, the modules' mean test NLPD, and the modules' bound and points."""
    gm.fit_modules(problems.toy_parts(2))
    found = {}
    for name, (parts, test) in tables.items():
        with warnings.catch_warnings(action="ignore"):
            modules, seconds = timed(gm.fit_modules, parts)
        nlpd = np.mean([gm.metrics.nlpd(module, test) for module in modules])
        found[name] = seconds, nlpd, _bound(modules), max(len(module.Z) for module in modules)
    return found


def real_tables(options):
    case = "Default modules of 500 rows"
    if not options.released:
        return skipped(case, "needs --released")
    tables = {}
    for name in options.size(real_data.BY_WIDTH, real_data.BY_WIDTH[:1]):
        (X, y), test = real_data.hold_out(*real_data.load(name, options.size(10_000, 1300)))
        starts = range(0, len(X) - 499, 500)
        tables[name] = [(X.values[k : k + 500], y.values[k : k + 500, None]) for k in starts], test
    ours, before = (in_version(v, _default_modules, tables) for v in (None, options.released))
    for name, (parts, _) in tables.items():
        (seconds, nlpd, bound, points), (baseline, theirs, *_) = ours[name], before[name]
        what = f"{case}: {len(parts)} of {name}, with {parts[0][0].shape[1]} inputs, against"
        also = "NLPD within 0.01", nlpd <= theirs + 0.01
        race(
            f"{what} version 0.1.0",
            seconds,
            baseline,
            f"NLPD {nlpd:.3f} / {theirs:.3f}",
            least=3,
            also=also,
        )
        if options.torch:
            Z = [
                X.mean(0) + X.std(0) * stock.spread((X - X.mean(0)) / X.std(0), points)
                for X, _ in parts
            ]
            best = _gpytorch(options.torch, parts, Z, goal=bound, limit=options.size(20, 2))
            accuracy = f"bound a row {bound:.3f} / {best['bound']:.3f}"
            race(f"{what} GPyTorch's batched SVGP", seconds, best["seconds"], accuracy, least=2)


def _gpytorch(python, parts, Z, **stop):
    X, y = map(np.stack, zip(*parts))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "parts.npz"
        np.savez(path, X=X, y=y[..., 0], Z=np.stack(Z), **stop)
        script = Path(__file__).parents[1] / "torch_svgp.py"
        return json.loads(subprocess.check_output([python, script, path]))


def bernoulli(options):
    def svgp_bound(part, Z):
        own = stock.svgp(part, Z, stock.logit())
        return float(own.model.elbo(own.data))

    rng = np.random.default_rng(0)
    parts = [
        (X, 1.0 * (rng.random(X.shape) < expit(problems.toy(X))))
        for X, _ in problems.toy_parts(options.size(500, 50))
    ]
    modules, seconds = timed(
        gm.fit_modules, parts, likelihood=gm.likelihoods.Bernoulli(), num_inducing=3
    )
    case = "Bernoulli modules, against a loop of SVGP and Scipy"
    _against_loop(options, case, parts, modules, seconds, svgp_bound, 100)


def _small_job(ours):
    """Seconds, and the RMSE over the five regions."""
    parts = problems.toy_parts(5, 500, bias=True)
    if ours:
        meta, seconds = timed(lambda: gm.MetaGP(gm.fit_modules(parts)).fit())
        models = [meta] * len(parts)
    else:
        models, seconds = timed(lambda: [stock.sgpr(part, 15) for part in parts])
    means = np.concatenate([model.predict_y(X)[0] for model, (X, _) in zip(models, parts)])
    return seconds, gm.metrics.rmse(problems.toy(problems.pooled(parts)[0], bias=True), means)


def small_job(options):
    (ours, error), (theirs, baseline) = (in_fresh_process(_small_job, own) for own in (True, False))
    case = "Five 500-row modules fitted and merged, against five SGPR fits, each in a new process"
    race(case, ours, theirs, f"RMSE {error:.3f} / {baseline:.3f}", least=2)


def importing(options):
    theirs, ours = np.median([import_seconds() for _ in range(options.size(3, 1))], 0)
    added = f"{duration(ours)} ({ours / theirs:.1%})"
    case = "What the import adds to `import gpflow`"
    limit(case, added, duration(theirs), "< 5%", ours < 0.05 * theirs)

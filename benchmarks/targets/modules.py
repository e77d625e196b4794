"""Training modules, against loops of GPflow models and against GPyTorch."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import problems
import stock
from harness import duration, each_in_a_loop, import_seconds, in_fresh_process, timed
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
    best = _gpytorch(options.torch, parts, modules, goal=ours, limit=options.size(45, 3))
    outcome = "until it reaches our bound" if best["bound"] >= ours else "until its best bound"
    accuracy = f"bound a row {ours:.4f} / {best['bound']:.4f}"
    race(f"{case}, {outcome}", seconds, best["seconds"], accuracy, least=3)


def _gpytorch(python, parts, modules, **stop):
    X, y = map(np.stack, zip(*parts))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "parts.npz"
        np.savez(path, X=X, y=y[..., 0], Z=np.stack([module.Z for module in modules]), **stop)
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

"""Prediction in Python and from a SavedModel. Here both sides are timed after tracing."""

import tempfile
from functools import partial

import gpflow
import numpy as np
import stock
import tensorflow as tf
from harness import in_fresh_process, in_version, measured, typical

import gpflow_modular as gm

from .table import limit, race, skipped

INPUTS = 4
BATCHES = 512, 1024, 2048, 4096, 8192


def _twins(inducing, likelihood=None):
    """Our model and a stock SVGP, with the same parameters."""
    rng, likelihood = np.random.default_rng(0), likelihood or gpflow.likelihoods.Gaussian()
    Z, count = rng.normal(size=(inducing, INPUTS)), likelihood.latent_dim or 1
    root = np.tril(rng.normal(0, 0.01, (count, inducing, inducing))) + 0.3 * np.eye(inducing)
    q = {"q_mu": rng.normal(size=(inducing, count)), "q_sqrt": root, "num_latent_gps": count}
    return [
        cls(stock.kernel_for(Z), likelihood, Z, **q) for cls in (gm.ModularSVGP, gpflow.models.SVGP)
    ]


def _queries(rows):
    return tf.constant(np.random.default_rng(1).normal(size=(rows, INPUTS)))


def _ours(model):
    with tempfile.TemporaryDirectory() as folder:
        gm.export_saved_model(model, folder, allow_disclosure=True)
        loaded = tf.saved_model.load(folder)

    def served(X):
        result = loaded.signatures["serving_default"](X)
        return result["f_mean"], result["f_variance"]

    return {"`predict_f`": model.predict_f, "The SavedModel": served}


def speed(options):
    rows, inducing = options.size((300_000, 256), (3000, 16))
    model, twin = _twins(inducing)
    ours, X = _ours(model), _queries(rows)
    plain, cached = (stock.compiled(own.predict_f, INPUTS) for own in (twin, twin.posterior()))

    def in_batches(X, size):
        batches = [cached(X[start : start + size]) for start in range(0, len(X), size)]
        return [tf.concat(own, 0) for own in zip(*batches)]

    size = min(BATCHES, key=lambda size: _clock(partial(in_batches, size=size), X[: rows // 8])[1])
    baselines = {
        "compiled `SVGP.predict_f`": (plain, 2.5),
        "the compiled cached posterior": (cached, 1.1),
        f"that posterior in its best batches, of {size:,}": (partial(in_batches, size=size), 2),
    }
    theirs = {name: _clock(predict, X) for name, (predict, _) in baselines.items()}
    for route, predict in ours.items():
        result, seconds = _clock(predict, X)
        for name, (expected, baseline) in theirs.items():
            case = f"{route} on {rows:,} × {INPUTS} inputs, against {name}"
            accuracy = f"they differ by {np.abs(result - expected).max():.0e}"
            race(case, seconds, baseline, accuracy, least=baselines[name][1])


def few_rows(options):
    """On 50 inducing points. The compiled cached posterior is even given a ready tensor."""
    built_in = gm.likelihoods
    likelihoods = [
        *(gpflow.likelihoods.Gaussian(), built_in.Bernoulli(), built_in.Categorical(4)),
        *(built_in.Poisson(), built_in.NegativeBinomial(), built_in.Binomial(-1)),
        *(built_in.KnownNoise(-1), built_in.HetGaussian(), built_in.Gamma(), built_in.Beta()),
    ]
    for likelihood in likelihoods[: options.size(None, 2)]:
        model, twin = _twins(50, likelihood)
        posterior, reads = twin.posterior(), getattr(likelihood, "column", None) is not None

        def predict_y(X, likelihood=likelihood, posterior=posterior):
            return likelihood.predict_mean_and_var(X, *posterior.predict_f(X[:, :INPUTS]))

        cached = stock.compiled(predict_y, INPUTS + reads)
        for rows in 1, 1000:
            X = np.column_stack([_queries(rows), np.full((rows, int(reads)), 5.0)])
            result, seconds = _clock(model.predict_y, X, 0.3)
            expected, baseline = _clock(cached, tf.constant(X), 0.3)
            case = f"`predict_y` of {type(likelihood).__name__} on {rows:,} row(s), against GPflow"
            race(
                case,
                seconds,
                baseline,
                f"they differ by {np.abs(result - expected).max():.0e}",
                least=2,
            )


def _count_intervals():
    model, X = _twins(50, gpflow.likelihoods.Poisson())[0], _queries(1000).numpy()
    return _clock(model.predict, X)


def count_intervals(options):
    case = "`predict` for counts on 1,000 rows, against version 0.1.0"
    if not options.released:
        return skipped(case, "needs --released")
    ours, theirs = (in_version(folder, _count_intervals) for folder in (None, options.released))
    race(case, ours[1], theirs[1], f"{np.mean(np.isclose(ours[0], theirs[0])):.1%} agree", least=15)


def _clock(predict, X, budget=1):
    return np.array(predict(X)), typical(lambda: predict(X), budget)


def _working_memory(rows, inducing):
    """For each route, the MB beyond its results that a tenth of the rows, then all, have needed."""
    X, found = _queries(rows), {}
    for route, predict in _ours(_twins(inducing)[0]).items():
        predict(X[:10])
        found[route] = []
        for queries in X[: rows // 10], X:
            result, _, megabytes = measured(lambda own=queries, call=predict: call(own))
            found[route].append(max(megabytes - np.array(result).nbytes / 2**20, 0))
    return found


def memory(options):
    rows, inducing = options.size((2_000_000, 256), (3000, 16))
    for route, (small, large) in in_fresh_process(_working_memory, rows, inducing).items():
        case = f"{route}: memory beyond the result on {rows:,} rows, against a tenth of them"
        limit(case, f"{large:.0f} MB", f"{small:.0f} MB", "< 100 MB more", large - small < 100)

"""Prediction in Python and from a SavedModel. Here both sides are timed after tracing."""

import tempfile

import gpflow
import numpy as np
import stock
import tensorflow as tf
from harness import in_fresh_process, measured, typical

import gpflow_modular as gm

from .table import limit, race

INPUTS = 4
BATCH = 2048


def _twins(inducing):
    """Our model and a stock SVGP, with the same parameters."""
    rng = np.random.default_rng(0)
    Z, mean = rng.normal(size=(inducing, INPUTS)), rng.normal(size=(inducing, 1))
    root = np.tril(rng.normal(0, 0.01, (1, inducing, inducing))) + 0.3 * np.eye(inducing)
    return [
        cls(stock.kernel_for(Z), gpflow.likelihoods.Gaussian(), Z, q_mu=mean, q_sqrt=root)
        for cls in (gm.ModularSVGP, gpflow.models.SVGP)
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

    def in_batches(X):
        batches = [cached(X[start : start + BATCH]) for start in range(0, len(X), BATCH)]
        return [tf.concat(own, 0) for own in zip(*batches)]

    many = {
        "compiled `SVGP.predict_f`": (plain, 2.5),
        "the compiled cached posterior": (cached, 1.1),
        f"that posterior in batches of {BATCH:,}": (in_batches, None),
    }
    for queries, baselines in (X, many), (X[:1], {"the compiled cached posterior": (cached, 1)}):
        theirs = {name: _clock(predict, queries) for name, (predict, _) in baselines.items()}
        for route, predict in ours.items():
            result, seconds = _clock(predict, queries)
            for name, (expected, baseline) in theirs.items():
                race(
                    f"{route} on {len(queries):,} × {INPUTS} inputs, against {name}",
                    seconds,
                    baseline,
                    f"they differ by {np.abs(result - expected).max():.0e}",
                    least=baselines[name][1],
                )


def _clock(predict, X):
    return np.array(predict(X)), typical(lambda: predict(X), budget=1)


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

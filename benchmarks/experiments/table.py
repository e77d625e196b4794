"""An experiment yields a `(method, Score)` for each row; this prints them over several seeds."""

import inspect
from collections import namedtuple
from functools import partial

import numpy as np
from harness import header, row, timed, verdict

import gpflow_modular as gm

Score = namedtuple("Score", "nlpd rmse mae seconds")
ENSEMBLES = {"poe": "PoE", "gpoe": "gPoE", "bcm": "BCM", "rbcm": "rBCM"}


def experiment(title, seeds, target=None):
    """The docstring becomes the caption. `target` turns mean scores into a claim and its truth."""
    return lambda rows: partial(_print_table, rows, title, seeds, target)


def _print_table(rows, title, seeds, target, options):
    seeds = options.size(options.seeds or seeds, 1)
    print(f"## {title}\n\n{inspect.getdoc(rows)} Seeds: {seeds}.\n")
    header("Method", "NLPD", "RMSE", "MAE", "Seconds")
    means = {}
    # The seeds advance together, so that a row is printed as soon as it is kn
    for results in zip(*(rows(options, seed) for seed in range(seeds))):
        method, scores = results[0][0], np.array([score for _, score in results])
        means[method] = Score(*scores.mean(0))
        row(method, *(_cell(column, places) for column, places in zip(scores.T, (3, 3, 3, 1))))
    if target:
        claim, met = target(means)
        print(f"\nTarget: {claim}: {verdict(met)}.")
    print()


def _cell(values, places):
    spread = f" ± {values.std(ddof=1):.{places}f}" if len(values) > 1 else ""
    return f"{values.mean():.{places}f}{spread}"


def score(model, test, seconds, output=None):
    """`test` is `(X, y)`, or `(X, y, f)` to measure RMSE and MAE from the true function."""
    X, y = test[:2]
    if output is None:
        nlpd, mean = -np.mean(model.predict_log_density((X, y))), model.predict_y(X)[0]
    else:
        nlpd = gm.metrics.nlpd(model, {output: (X, y)})
        mean = model.predict_y(X)[0][:, model.outputs.index(output)]
    return _score(nlpd, test[-1], mean, seconds)


def _score(nlpd, truth, mean, seconds):
    return Score(nlpd, gm.metrics.rmse(truth, mean), gm.metrics.mae(truth, mean), seconds)


def trained(test, train, *arguments, **options):
    model, seconds = timed(train, *arguments, **options)
    return score(model, test, seconds)


def ensembles(modules, test, seconds, label="{}"):
    X, y = test[:2]
    binary = isinstance(modules[0].likelihood, gm.likelihoods.Bernoulli)
    for method, name in ENSEMBLES.items():
        mean, var = gm.ensemble_predict(modules, X, method)
        if binary:
            nlpd = -np.mean(np.log(np.where(y == 1, mean, 1 - mean)))
        else:
            nlpd = gm.metrics.nlpd(y, mean, var)
        yield label.format(name), _score(nlpd, test[-1], mean, seconds)


def meta_and_ensembles(fit_modules, test, label="{}", **meta_options):
    modules, seconds = timed(fit_modules)
    meta, merging = timed(lambda: gm.MetaGP(modules, **meta_options).fit())
    yield label.format("Meta-GP"), score(meta, test, seconds + merging)
    yield from ensembles(modules, test, seconds, label)

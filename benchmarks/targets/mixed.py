"""HetMOGP against GPflow's own recipe for outputs of mixed types."""

import warnings

import gpflow
import numpy as np
import stock
import tensorflow as tf
from experiments.multi_output import hetmogp, mixed_outputs
from harness import timed

import gpflow_modular as gm

from .table import race

# How near the recipe's best test NLPD counts as reaching it, for both sides.
TOLERANCE = 0.005


def _indexed(array, output):
    return np.column_stack([array, np.full(len(array), output)])


def _stacked(data):
    """All outputs' rows, with the output's index as a last column of `X` and of `Y`."""
    return tuple(
        np.concatenate([_indexed(array, d) for d, array in enumerate(arrays)])
        for arrays in zip(*data.values())
    )


def _recipe(train, test, Z, rate, steps):
    """Yields the training seconds so far and the test NLPD, which is taken off the clock."""

    def set_up():
        coregion = gpflow.kernels.Coregion(2, 1, active_dims=[1])
        coregion.W.assign([[0.5], [0.5]])
        kernel = stock.kernel_for(Z)
        kernel.active_dims = [0]
        model = gpflow.models.SVGP(
            kernel * coregion,
            gpflow.likelihoods.SwitchedLikelihood([gpflow.likelihoods.Gaussian(), stock.logit()]),
            np.concatenate([_indexed(Z, d) for d in range(2)]),
            num_data=len(train[0]),
        )
        gpflow.set_trainable(model.inducing_variable, False)
        return model, stock.adam(model, train, 512, rate)

    (model, step), seconds = timed(set_up)
    nlpd = tf.function(lambda: -tf.reduce_mean(model.predict_log_density(test)))
    for _ in range(steps // 25):
        seconds += timed(lambda: [step() for _ in range(25)])[1]
        yield seconds, float(nlpd())


def against_switched_likelihood(options):
    rng, (rows, steps) = np.random.default_rng(0), options.size((2000, 2000), (100, 50))
    draw, Z = mixed_outputs(rng), np.linspace([0], [1], options.size(30, 8))
    train, test = (
        {name: draw(rng.random((rows, 1)))[name] for name in ("real", "binary")} for _ in range(2)
    )

    def fit(**limit):
        parts = {"real": gpflow.likelihoods.Gaussian(), "binary": gm.likelihoods.Bernoulli()}
        with warnings.catch_warnings(action="ignore", category=gm.ConvergenceWarning):
            model, seconds = timed(hetmogp, train, parts, Z, [0, 0], **limit)
        return seconds, np.mean([gm.metrics.nlpd(model, {name: own}) for name, own in test.items()])

    (first, converged), (again, _) = fit(), fit()
    history = [
        point
        for rate in (0.01, 0.05)
        for point in _recipe(_stacked(train), _stacked(test), Z, rate, steps)
    ]
    best = np.nanmin([nlpd for _, nlpd in history])
    baseline = min(time for time, nlpd in history if nlpd <= best + TOLERANCE)
    # Like the recipe, ours is timed to the first look that finds it there, tracing included.
    looks = (fit(maxiter=steps) for steps in range(5, 60, 5))
    seconds, ours = next((own for own in looks if own[1] <= best + TOLERANCE), (again, converged))
    race(
        f"`ModularSVGP.fit` on two generated outputs of {rows:,} rows, against `Coregion`, "
        "`SwitchedLikelihood` and Adam at the better of two rates, each until near Adam's best",
        seconds + max(first - again, 0),
        baseline,
        f"NLPD {ours:.4f} / {best:.4f}",
        least=3,
        also=(f"NLPD as good, to {TOLERANCE}", ours <= best + TOLERANCE),
    )
    accuracy = f"NLPD {converged:.4f} / {best:.4f}"
    race("The same, with ours alone run on until it stops by itself", first, baseline, accuracy)

"""A default meta-GP on real data in eight parts, beside the best ensemble and pooled SGPR."""

import argparse
import warnings
from functools import partial

import gpflow
import numpy as np
import real_data
import stock
from harness import duration, header, row, run_cases, timed, verdict

import gpflow_modular as gm

ENSEMBLES = ("poe", "gpoe", "bcm", "rbcm")


def heading():
    header(
        "Set",
        "Split",
        "NLPD",
        "Best ensemble",
        "Within 0.01",
        "95% covers",
        "In 93-97%",
        "RMSE",
        "Pooled RMSE",
        "Within 2%",
        "Time",
        "Pooled time",
    )


def pooled(train, test, options):
    """The RMSE of SGPR on all rows, with its 100 inducing points trained too, and its seconds."""

    def fit():
        own = stock.sgpr((train[0].to_numpy(), train[1].to_numpy()[:, None]), 100)
        gpflow.set_trainable(own.model.inducing_variable, True)
        stock.lbfgs(own.model, own.model.training_loss, options.size(100, 2))
        return own

    model, seconds = timed(fit)
    return gm.metrics.rmse(test[1], model.predict_y(test[0].to_numpy())[0]), seconds


def compare(name, options):
    train, test = real_data.hold_out(*real_data.load(name, options.size(10_000, 800)))
    (X, y), (to_beat, baseline) = test, pooled(train, test, options)
    for how in "regional", "random":
        modules, fitting = timed(gm.fit_modules, real_data.split(*train, how))
        meta, merging = timed(lambda modules=modules: gm.MetaGP(modules).fit())
        each = {m: gm.metrics.nlpd(y, *gm.ensemble_predict(modules, X, m)) for m in ENSEMBLES}
        best, nlpd = min(each, key=each.get), gm.metrics.nlpd(meta, test)
        mean, _, lower, upper = meta.predict(X).to_numpy().T
        covered, rmse = np.mean((lower <= y) & (y <= upper)), gm.metrics.rmse(y, mean)
        row(
            f"{name} ({len(train[0]):,} × {X.shape[1]})",
            how,
            f"{nlpd:.3f}",
            f"{each[best]:.3f} ({best})",
            verdict(nlpd <= each[best] + 0.01),
            f"{covered:.1%}",
            verdict(0.93 <= covered <= 0.97),
            f"{rmse:.4g}",
            f"{to_beat:.4g}",
            verdict(rmse <= 1.02 * to_beat),
            duration(fitting + merging),
            duration(baseline),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.WithheldRowsWarning)
    cases = {name: partial(compare, name) for name in real_data.SETS}
    run_cases(argparse.ArgumentParser(description=__doc__), cases, heading)

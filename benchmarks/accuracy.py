"""A default meta-GP on real data in eight parts, beside the best ensemble and pooled SGPR."""

import argparse
import warnings
from functools import partial

import gpflow
import real_data
import stock
from harness import duration, header, row, run_cases, timed, verdict
from scoring import HEADINGS, against_ensembles

import gpflow_modular as gm


def heading():
    header(
        "Set",
        "Split",
        *HEADINGS,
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
    to_beat, baseline = pooled(train, test, options)
    for how in "regional", "random", "both":
        modules, fitting = timed(gm.fit_modules, real_data.split(*train, how))
        meta, merging = timed(lambda modules=modules: gm.MetaGP(modules).fit())
        cells, _, rmse = against_ensembles(meta, test)
        row(
            f"{name} ({len(train[0]):,} × {train[0].shape[1]})",
            how,
            *cells,
            f"{rmse:.4g}",
            f"{to_beat:.4g}",
            verdict(rmse <= 1.02 * to_beat),
            duration(fitting + merging),
            duration(baseline),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.WithheldRowsWarning)
    cases = {name: partial(compare, name) for name in real_data.UNSEEN | real_data.TUNING}
    run_cases(argparse.ArgumentParser(description=__doc__), cases, heading)

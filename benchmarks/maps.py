"""Large maps with all defaults, beside the best ensemble and GPBoost's Vecchia model."""

import argparse
import warnings
from functools import partial

import numpy as np
import problems
from harness import duration, header, ratio, row, run_cases, timed, verdict
from scoring import HEADINGS, against_ensembles, gaussian_scores

import gpflow_modular as gm

# For each map: its file, its inputs, its target, and whether to log that.
MAPS = {
    "heaton": ("heaton_satellite", "lon lat", "temp", False),
    "jason": ("jason3", "lon lat time", "windspeed", False),
    "argo": ("argo2016", "lon lat", "temp200", False),
    "london": ("london_houses", "longitude latitude", "price", True),
}


def load(name, options):
    """The set's own split if it has one, and else 4,000 rows held out at random."""
    file, inputs, target, log = MAPS[name]
    table = problems.read(options.data, file).sample(frac=options.size(1, 0.05), random_state=0)
    test = (
        table.split != "train"
        if "split" in table
        else np.arange(len(table)) < options.size(4000, 200)
    )
    X, y = table[inputs.split()], np.log(table[target]) if log else table[target]
    return (X[~test], y[~test]), (X[test], y[test])


def dealt(part, count):
    return [(part[0].iloc[k::count], part[1].iloc[k::count]) for k in range(count)]


SPLITS = {
    "regional": gm.partition,
    "open": gm.partition,
    "random": lambda data: dealt(data, 32),
    "both": lambda data: [
        own for part in gm.partition(data, rows=1600).values() for own in dealt(part, 4)
    ],
}


def vecchia(train, X):
    """An exponential kernel on 20 neighbours, with a range for each input if one is time."""
    import gpboost

    family = {"cov_function": "matern" if X.shape[1] == 2 else "matern_ard", "cov_fct_shape": 0.5}
    model = gpboost.GPModel(
        gp_coords=train[0].to_numpy(), gp_approx="vecchia", num_neighbors=20, **family
    )
    model.fit(y=train[1].to_numpy(), X=np.ones((len(train[1]), 1)))
    inputs = {"gp_coords_pred": X.to_numpy(), "X_pred": np.ones((len(X), 1))}
    found, seconds = timed(model.predict, predict_var=True, **inputs)
    return found["mu"], found["var"], seconds


def compare(name, options):
    train, test = load(name, options)
    label, to_beat = f"{name} ({len(train[0]):,} × {train[0].shape[1]})", None
    if options.gpboost:
        (*predicted, predicting), baseline = timed(vecchia, train, test[0])
        to_beat, rmse, covered = gaussian_scores(test[1], *predicted)
        cells = f"{to_beat:.3f}", "", "", f"{covered:.1%}", "", f"{rmse:.4g}", ""
        row(
            label,
            "GPBoost, pooled",
            *cells,
            duration(baseline),
            "",
            duration(predicting / len(test[1])),
        )

    def ours(how):
        modules = gm.fit_modules(SPLITS[how](train), allow_disclosure=how == "open")
        meta = gm.MetaGP(modules).fit()
        return meta, timed(meta.predict_y, test[0])[1]

    for how in options.splits:
        (meta, predicting), seconds = timed(ours, how)
        cells, nlpd, rmse = against_ensembles(meta, test)
        close = "" if to_beat is None else verdict(nlpd <= to_beat + 0.1)
        faster = "" if to_beat is None else ratio(baseline / seconds)
        times = duration(seconds), faster, duration(predicting / len(test[1]))
        row(label, how, *cells, f"{rmse:.4g}", close, *times)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.WithheldRowsWarning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", required=True, help="the folder with the maps")
    parser.add_argument("--splits", type=lambda text: text.split(","), default=list(SPLITS))
    parser.add_argument("--gpboost", action=argparse.BooleanOptionalAction, default=True)
    headings = "Set", "Split", *HEADINGS, "RMSE", "Within 0.1 of GPBoost"
    headings += "Time", "Faster by", "Predicting a row"
    run_cases(parser, {name: partial(compare, name) for name in MAPS}, partial(header, *headings))

"""A meta-GP's accuracy on held-out rows, beside the committees of its own modules."""

import numpy as np
from harness import verdict

import gpflow_modular as gm

ENSEMBLES = ("poe", "gpoe", "bcm", "rbcm")
HEADINGS = "NLPD", "Best ensemble", "Within 0.01", "95% covers", "In 93-97%"


def gaussian_scores(y, mean, variance):
    """The NLPD, the RMSE and the share of the rows that the 95% intervals cover."""
    y, mean, variance = map(np.ravel, (y, mean, variance))
    covered = np.mean((y - mean) ** 2 <= 1.959964**2 * variance)
    return gm.metrics.nlpd(y, mean, variance), gm.metrics.rmse(y, mean), covered


def against_ensembles(meta, test):
    """The cells under `HEADINGS`, the NLPD and the RMSE."""
    X, y = test
    each = {m: gm.metrics.nlpd(y, *gm.ensemble_predict(meta.modules, X, m)) for m in ENSEMBLES}
    best, (nlpd, rmse, covered) = min(each, key=each.get), gaussian_scores(y, *meta.predict_y(X))
    cells = f"{nlpd:.3f}", f"{each[best]:.3f} ({best})", verdict(nlpd <= each[best] + 0.01)
    return (*cells, f"{covered:.1%}", verdict(0.93 <= covered <= 0.97)), nlpd, rmse

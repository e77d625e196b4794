"""The distribution of `y` under a likelihood without a `cdf`, from its own log density."""

import numpy as np
from gpflow.likelihoods import Likelihood

from ..aliases import Array
from ..data.targets import Support
from .quantiles import FROM_SCORE, Outcomes, on_positive

# Values of the functions at which a likelihood shows its support.
_PROBES = np.array([-8.0, -2.0, 0.0, 2.0, 8.0])
_MOST_COUNT = 100_000
# The edges of the cells of one table, as standard scores: fine in the middle, and far-reaching.
_SCORES = np.sinh(np.linspace(-4.5, 4.5, 129))
# A table that misses more of the probability than this is not used.
_MOST_MISSED = 0.02
_ROWS_AT_ONCE = 64


def _between_counts(score: Array, middle: Array, width: Array) -> Array:
    """Edges at half numbers. The first cell holds 0 alone, which often has a share of its own."""
    edges = np.maximum(np.floor(on_positive(score, middle + 1, width + 1) - 1), 0) + 0.5
    edges[..., :2] = -0.5, 0.5
    return edges


@np.errstate(all="ignore")
def probed_support(likelihood: Likelihood, X: Array) -> Support:
    """Where the targets lie: among counts if their probabilities sum to 1, else where means do."""
    F = np.repeat(_PROBES[:, None], likelihood.latent_dim or 1, 1)
    X = np.repeat(X[:1], len(F), 0)
    try:
        mean = np.ravel(likelihood.conditional_mean(X, F))
        var = np.ravel(likelihood.conditional_variance(X, F))
    except NotImplementedError:
        return "real"
    if not (valid := np.isfinite(mean) & (var > 0)).any() or (mean[valid] < 0).any():
        return "real"
    # A wide density sums to 1 over the counts too, so the narrowest one decides.
    probe = np.where(valid, var, np.inf).argmin()
    counts = np.arange(min(mean[probe] + 30 * np.sqrt(var[probe]) + 30, _MOST_COUNT))
    total = _density(likelihood, X[[probe]], F[probe][None, None], counts[None, None]).sum()
    if abs(total - 1) < 1e-3:
        return "counts"
    return "fractions" if (mean[valid] <= 1).all() else "positive"


@np.errstate(all="ignore")
def by_density(
    likelihood: Likelihood,
    support: Support,
    X: Array,
    outcomes: Outcomes,
    probabilities: Array,
) -> Array:
    """`[N, probabilities]`, with NaN in the rows whose density could not be tabulated.

    Each node of the grid has a table of its own.
    """
    to_edges = FROM_SCORE.get(support, _between_counts)
    _, F, mean, var = outcomes
    weights = outcomes.row_weights
    quantiles = np.full((len(X), len(probabilities)), np.nan)
    for start in range(0, len(X), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        edges = to_edges(_SCORES, mean[rows, :, None], np.sqrt(var[rows, :, None]))
        y = (edges[..., 1:] + edges[..., :-1]) / 2
        y = np.floor(y) if support == "counts" else y
        widths = np.diff(edges)
        masses = np.where(widths > 0, _density(likelihood, X[rows], F[rows], y) * widths, 0)
        totals = masses.sum(2)
        shares = masses * (weights[rows] / np.where(totals > 0, totals, 1))[..., None]
        for row in np.flatnonzero((np.abs(totals - 1) * weights[rows]).sum(1) < _MOST_MISSED):
            order = np.argsort(y[row], None)
            cells, cell_shares = y[row].ravel()[order], shares[row].ravel()[order]
            quantiles[start + row] = cells[np.searchsorted(np.cumsum(cell_shares), probabilities)]
    return quantiles


def _density(likelihood: Likelihood, X: Array, F: Array, y: Array) -> Array:
    """At targets `[N, S, G]`, for functions `[N, S, J]`. NaN means "outside the support"."""
    inputs, functions = np.repeat(X, y[0].size, 0), np.repeat(F, y.shape[2], 1)
    log = likelihood.log_prob(inputs, functions.reshape(y.size, -1), y.reshape(-1, 1))
    return np.nan_to_num(np.exp(log), posinf=np.inf).reshape(y.shape)

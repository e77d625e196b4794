"""Simulated studies with known truth: the bias, coverage and width of effects and predictions.

Every study has three effects. `arm` is a category and `age` a number, which both vary within a
site. `policy` is a trait of the site. The reference is statsmodels on the pooled rows.
"""

import argparse
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import header, row, run_cases, verdict
from scipy import special, stats

import gpflow_modular as gm

# For each outcome: its level on the link's scale. That of a rare one gives about 5% events.
LEVELS = {
    "real": 0.0,
    "binary": -0.3,
    "rare-binary": -3.2,
    "count": 1.0,
    "rare-count": -3.2,
    "time": -0.5,
    "rare-time": -3.5,
}
# For each effect: its two values, and its truth unless the design's effects are zero.
EFFECTS = {"arm": (["control", "drug"], 0.5), "age": ([55, 65], 0.3), "policy": ([0, 1], 0.4)}
# The sds between sites of the intercept and, where effects vary, of those of `arm` and `age`.
SITE_SDS = np.array([0.4, 0.3, 0.15])
PREDICTIONS = "named site", "no site named", "new site"
LEAST_COVERAGE, LEAST_OVERALL, MOST_BIAS, MOST_WIDTH = 0.88, 0.92, 0.25, 1.3


class Design(NamedTuple):
    outcome: str
    sites: int
    # The fewest and the most rows of a site. Sizes are spread evenly in their log.
    rows: tuple[int, int]
    effects: str
    inputs: str

    @property
    def name(self):
        rows = "to".join(map(str, sorted(set(self.rows))))
        return f"{self.outcome}/{self.sites}x{rows}/{self.effects}/{self.inputs}"


def designs():
    """Each outcome meets each number of sites twice, while the other factors take turns."""
    found = []
    for o, outcome in enumerate(LEVELS):
        for s, sites in enumerate([3, 3, 10, 10, 100, 100]):
            sizes = [(20, 20), (20, 500), (100, 100), (500, 500)]
            if "rare" in outcome and sites < 100:  # a study needs some events
                sizes = [(500, 500), (100, 500)]
            elif sites == 100:
                sizes = [(20, 20), (20, 500)]
            effects = ("varying", "constant", "varying", "zero")[(o + s) % 4]
            inputs = ("alike", "shifted", "skewed", "empty")[(o + s + o // 4 + s // 2) % 4]
            found.append(Design(outcome, sites, sizes[(s + o // 2) % len(sizes)], effects, inputs))
    return found


class Study:
    """One draw of a design's sites. The ten after the last have no module, and are new sites."""

    def __init__(self, design, seed):
        self.design, self.random = design, np.random.default_rng([seed, *design.name.encode()])
        count, random = design.sites + 10, self.random
        self.truth = {c: (design.effects != "zero") * size for c, (_, size) in EFFECTS.items()}
        self.own = random.normal(size=(count, 3)) * SITE_SDS
        self.own[:, 1:] *= design.effects == "varying"
        self.shift = random.normal(size=count) * (design.inputs == "shifted")
        sizes = np.exp(random.uniform(*np.log(design.rows), design.sites)).round().astype(int)
        self.table = self.rows(np.repeat(np.arange(design.sites), sizes))

    def rows(self, site):
        """Rows of these sites, with their true `mean` and their target `y`."""
        random, count, outcome = self.random, len(site), self.design.outcome
        drug = random.random(count) < special.expit(0.5 * self.shift[site])
        age = random.normal(size=count)
        if self.design.inputs == "skewed":
            age = (np.exp(0.6 * age) - 1.2) / 0.8
        age, (intercept, by_arm, by_age) = age + self.shift[site], self.own[site].T
        f = LEVELS[outcome] + intercept + self.truth["policy"] * (site % 2 - 0.5)
        f += (self.truth["arm"] + by_arm) * (drug - 0.5) + (self.truth["age"] + by_age) * age
        table = pd.DataFrame({"arm": np.where(drug, "drug", "control"), "age": 60 + 10 * age})
        table = table.assign(policy=site % 2, site=site, years=1.0)
        if self.design.inputs == "empty":
            table.loc[random.random(count) < 0.15, "age"] = np.nan
        if outcome == "real":
            return table.assign(mean=f, y=random.normal(f))
        if "binary" in outcome:
            return table.assign(mean=special.expit(f), y=random.random(count) < special.expit(f))
        if "count" in outcome:
            return table.assign(mean=np.exp(f), y=random.poisson(np.exp(f)))
        event, end = random.exponential(np.exp(-f)), random.uniform(0.5, 3, count)
        return table.assign(mean=np.exp(f), y=1 * (event < end), years=np.minimum(event, end))

    def merged(self):
        inputs, likelihood = list(EFFECTS), None
        if "count" in self.design.outcome:
            likelihood = gm.likelihoods.Poisson()
        elif "time" in self.design.outcome:
            inputs, likelihood = [*inputs, "years"], gm.likelihoods.Poisson(exposure="years")
        parts = {str(k): (part[inputs], part.y) for k, part in self.table.groupby("site")}
        return gm.MetaGP(gm.fit_modules(parts, likelihood=likelihood)).fit()

    def covered(self, model, site):
        """The share of further rows whose true mean is within the interval of the mean."""
        test = self.rows(site).dropna().assign(years=1.0)
        lower, upper = model.predict(test, of="mean").to_numpy()[:, -2:].T
        return np.mean((lower < test["mean"]) & (test["mean"] < upper))

    def reference(self):
        """The intervals `[effects, 2]` of statsmodels on the pooled rows.

        A real outcome has a mixed model with random slopes. statsmodels has no such likelihood for
        the others, which get a GLM whose errors are clustered by site. Both use Student's t.
        """
        import statsmodels.api as sm

        table = self.table
        X = pd.DataFrame({"arm": (table.arm == "drug") - 0.5, "age": (table.age - 60) / 10})
        X = X.fillna(0).assign(policy=table.policy, one=1.0)
        X = X.assign(empty=1.0 * table.age.isna()) if table.age.isna().any() else X
        if self.design.outcome == "real":
            model = sm.MixedLM(table.y, X, table.site, X[["one", "arm", "age"]])
            diagonal = sm.regression.mixed_linear_model.MixedLMParams.from_components(
                np.ones(X.shape[1]), np.eye(3)
            )
            fit = model.fit(free=diagonal, method="lbfgs")
        else:
            family = sm.families.Binomial if table.y.dtype == bool else sm.families.Poisson
            model = sm.GLM(1.0 * table.y, X, family(), offset=np.log(table.years))
            fit = model.fit(cov_type="cluster", cov_kwds={"groups": table.site})
        half = stats.t.ppf(0.975, self.design.sites - np.array([1, 1, 2])) * fit.bse[list(EFFECTS)]
        return np.column_stack([fit.params[list(EFFECTS)] + sign * half for sign in (-1, 1)])


def run(design, seed):
    """A row for each effect and each kind of prediction of one simulated study."""
    study = Study(design, seed)
    meta = study.merged()
    with warnings.catch_warnings(record=True):  # statsmodels warns of every variance near 0
        theirs = study.reference()
    found = []
    for (column, (values, _)), (low, high) in zip(EFFECTS.items(), theirs):
        estimate, _, lower, upper = meta.effect(study.table[:500], column, values).iloc[0]
        truth = study.truth[column]
        found.append(
            {"of": column, "error": estimate - truth, "covered": lower < truth < upper}
            | {"width": upper - lower, "their width": high - low, "theirs": low < truth < high}
        )
    site, known = study.table.site.to_numpy(), range(3)
    shares = (
        np.mean([study.covered(meta.for_site(str(k)), np.full(30, k)) for k in known]),
        study.covered(meta, study.random.choice(site, 100)),
        study.covered(meta.for_new_site(), design.sites + np.arange(100) % 10),
    )
    found += [{"of": kind, "covered": share} for kind, share in zip(PREDICTIONS, shares)]
    return pd.DataFrame(found).astype({"covered": float, "theirs": float})


def scores(runs, sites):
    """By effect or prediction: its figures over the runs, and whether they pass.

    A figure fails if it misses its target by more than the simulation's error allows. With a few
    hundred figures, that is three standard errors.
    """
    by, count = runs.groupby("of", sort=False), len(runs) // runs.of.nunique()
    table = pd.DataFrame({"bias": by.error.mean() / by.error.std()})
    table = table.assign(covered=by.covered.mean(), theirs=by.theirs.mean())
    table["width"] = by.width.median() / by["their width"].median()
    # A share of a study's rows varies less than whether its one interval covers.
    sd = by.covered.std().where(table.bias.isna(), (LEAST_COVERAGE * (1 - LEAST_COVERAGE)) ** 0.5)
    ratios = np.log(runs.width / runs["their width"]).groupby(runs.of).std()
    table["passes"] = ~(
        (table.bias.abs() > MOST_BIAS + 3 / count**0.5)
        | (table.covered < LEAST_COVERAGE - 3 * sd / count**0.5)
        | (
            (np.log(table.width / MOST_WIDTH) > 3 * ratios[table.index] / count**0.5)
            & (sites >= 10)
        )
    )
    return table


def simulate(design, results, options):
    count = options.size(options.runs // (2 if design.sites == 100 else 1), 2)
    runs = pd.concat([run(design, options.seed + k) for k in range(count)], ignore_index=True)
    table = scores(runs, design.sites)
    results.append(table.assign(sites=design.sites))
    effects = [
        f"{e.bias:+.2f}; {e.covered:.0%} ({e.theirs:.0%}); {e.width:.2f}×"
        for e in table.loc[list(EFFECTS)].itertuples()
    ]
    predictions = (f"{share:.0%}" for share in table.covered[list(PREDICTIONS)])
    row(design.name, count, *effects, *predictions, verdict(table.passes.all()))


def overall(results, options):
    """Over the designs so far: the mean bias and coverage, and the median width from ten sites."""
    table = pd.concat(results)
    mean = table.groupby(level=0).mean()
    width = table[table.sites >= 10].groupby(level=0).width.median().reindex(mean.index)
    effects = [
        f"{mean.bias[c]:+.2f}; {mean.covered[c]:.1%} ({mean.theirs[c]:.1%}); {width[c]:.2f}×"
        for c in EFFECTS
    ]
    predictions = (f"{mean.covered[kind]:.1%}" for kind in PREDICTIONS)
    met = (mean.covered >= LEAST_OVERALL).all() and table.passes.all()
    met = met and not ((mean.bias.abs() > MOST_BIAS) | (width > MOST_WIDTH)).any()
    row(f"**All {len(results)}**", "", *effects, *predictions, verdict(met))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40, help="for each design; half at 100 sites")
    parser.add_argument("--seed", type=int, default=0, help="the first run's")
    results = []
    cases = {design.name: partial(simulate, design, results) for design in designs()}
    effects = [f"`{c}`: bias in sds; covered (reference); width" for c in EFFECTS]
    heading = partial(header, "Design", "Runs", *effects, *PREDICTIONS, "Verdict")
    run_cases(parser, cases | {"overall": partial(overall, results)}, heading)

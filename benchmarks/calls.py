"""Every public call, first and repeated, beside the stock GPflow way or its bare arithmetic."""

import argparse
import functools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import gpflow
import numpy as np
import pandas as pd
import problems
import stock
import tensorflow as tf
from gpflow import kernels
from harness import (
    duration,
    each_in_a_loop,
    header,
    import_seconds,
    ratio,
    row,
    run_cases,
    timed,
    typical,
    verdict,
)
from scipy.special import expit

import gpflow_modular as gm

# Our likelihood, GPflow's, and targets from a function. None is the default, a Gaussian.
LIKELIHOODS = {
    "Gaussian": (lambda: None, lambda: None, lambda rng, f: rng.normal(f, 0.3)),
    "Poisson": (*[gpflow.likelihoods.Poisson] * 2, lambda rng, f: rng.poisson(np.exp(f))),
    "Bernoulli": (gm.likelihoods.Bernoulli, stock.logit, lambda rng, f: rng.binomial(1, expit(f))),
}


@dataclass(frozen=True)
class Setting:
    inputs: int
    family: type
    likelihood: str
    parts: int
    # A part has from half to one and a half times this many.
    rows: int
    inducing: int
    meta_inducing: int
    queries: int
    frames: bool

    def __str__(self):
        return (
            f"{self.likelihood}, {self.family.__name__}, {self.inputs} inputs as "
            f"{'DataFrames' if self.frames else 'arrays'}. {self.parts} parts of about "
            f"{self.rows:,} rows, with {self.inducing} inducing points each and "
            f"{self.meta_inducing} in the meta-GP. {self.queries:,} rows to predict."
        )


SETTINGS = {
    "small": Setting(2, kernels.Matern32, "Gaussian", 6, 200, 12, 30, 10, False),
    "large": Setting(5, kernels.Matern52, "Gaussian", 60, 700, 40, 100, 100_000, True),
    "counts": Setting(1, kernels.RationalQuadratic, "Poisson", 8, 150, 8, 20, 1000, True),
    "classes": Setting(3, kernels.SquaredExponential, "Bernoulli", 20, 600, 25, 50, 30_000, False),
}


@functools.cache
def matmul_rate():
    A = np.random.default_rng(0).random((1000, 1000))
    return 2 * len(A) ** 3 / typical(lambda: A @ A)


def arithmetic(rows, points):
    """Whitening rows against points, their Gram matrix, and two factorisations."""
    return "arithmetic", None, (3 * rows * points**2 + points**3) / matmul_rate(), None


def clock(function):
    """A call's result, its first seconds, and its typical seconds after that."""
    return *timed(function), typical(function, budget=0.2)


def stock_way(description, function, least=2):
    return description, *clock(function)[1:], least


def line(call, function, against):
    """Print a row, and return the call's result."""
    result, first, repeat = clock(function)
    description, their_first, theirs, least = against
    times = duration(first), duration(repeat)
    others = duration(their_first) if their_first else "", duration(theirs)
    target = f"≥ {least}×: {verdict(theirs >= least * repeat)}" if least else ""
    row(call, *times, description, *others, ratio(theirs / repeat), target)
    return result


class Job:
    """One setting's data, and the models that its calls hand on to each other."""

    def __init__(self, setting):
        self.setting, rng = setting, np.random.default_rng(0)
        self.ours, self.theirs, observe = LIKELIHOODS[setting.likelihood]
        self.kernel = functools.partial(stock.kernel_for, family=setting.family)
        weights = rng.normal(size=(setting.inputs, 3)) / setting.inputs**0.5

        def draw(rows):
            X = rng.normal(size=(rows, setting.inputs))
            return X, 1.0 * observe(rng, np.sin(1.5 * X @ weights).sum(1, keepdims=True))

        sizes = rng.integers(setting.rows // 2, setting.rows * 3 // 2, setting.parts)
        self.arrays, self.queries = [draw(size) for size in sizes], draw(setting.queries)[0]
        self.parts = [self.given(part) for part in self.arrays]
        self.new_rows = self.given(draw(setting.rows))
        self.Z = stock.spread(self.arrays[0][0], setting.inducing)

    def inputs(self, X):
        return pd.DataFrame(X).add_prefix("x") if self.setting.frames else X

    def given(self, data):
        X, y = data
        return self.inputs(X), pd.Series(y[:, 0], name="y") if self.setting.frames else y

    def stock_fit(self, data, inducing):
        if self.theirs() is None:
            return stock.sgpr(data, inducing, kernel=self.kernel)
        return stock.svgp(data, inducing, self.theirs(), maxiter=300, kernel=self.kernel)

    def stock_svgp(self, data, inducing):
        return stock.untrained_svgp(data, inducing, self.theirs(), self.kernel)

    def train(self):
        M, count = self.setting.inducing, self.setting.parts
        options = {"kernel": self.kernel(self.Z), "likelihood": self.ours(), "num_inducing": M}
        fit = functools.partial(self.stock_fit, inducing=M)
        _, each = each_in_a_loop(fit, self.arrays[:4])
        source, once = timed(fit, self.arrays[0])
        line(
            "`fit_module`",
            lambda: gm.fit_module(self.parts[0], **options),
            ("SGPR or SVGP, and Scipy", None, once, 2),
        )
        self.modules = line(
            "`fit_modules`",
            lambda: gm.fit_modules(self.parts, **options),
            ("a loop of those, scaled up from 3 parts", None, each * count, 2),
        )
        self.spare = gm.fit_module(self.new_rows, **options)
        cost = arithmetic(len(source.data[0]), M)
        line("`freeze`", lambda: gm.freeze(source.model, source.data), cost)

    def merge(self):
        M, top, modules = self.setting.inducing, self.setting.meta_inducing, self.modules
        data = problems.pooled(self.arrays)
        pooled = "one model of all parts' rows", None, timed(self.stock_fit, data, top)[1], 2
        all_sites, one_site = arithmetic(M * len(modules), top), arithmetic(M, top)

        def settings():
            return {"kernel": self.kernel(self.Z), "num_inducing": top}

        def build():
            return gm.MetaGP(modules, **settings())

        line("`MetaGP()`", build, all_sites)
        meta = self.meta = line("`MetaGP().fit()`", lambda: build().fit(), pooled)
        line("`MetaGP().fit(new_rows)`", lambda: build().fit(self.new_rows), pooled)
        line("`merge`, four at a time", lambda: gm.merge(modules, fan_in=4, **settings()), pooled)
        self.twin = self.stock_svgp(data, top)
        line(
            "`training_loss` and its gradient, compiled",
            gradient_step(meta),
            stock_way("SVGP's, on all rows", gradient_step(self.twin.model, self.twin.data)),
        )
        line("`add`", lambda: meta.add([self.spare]), one_site)
        line("`remove`", lambda: meta.remove(modules[0].name), one_site)
        line("`report`", meta.report, all_sites)
        cost = arithmetic(len(self.arrays[0][0]), top)
        line("`refreeze`", lambda: gm.refreeze(modules[0], meta, self.parts[0]), cost)

    def store(self, folder):
        def build():
            return gpflow.models.SVGP(self.kernel(self.Z), gpflow.likelihoods.Gaussian(), self.Z)

        model, prefix, path = build(), str(folder / "checkpoint"), folder / "saved.gpm"
        write = clock(lambda: tf.train.Checkpoint(model).write(prefix))[2]
        read = clock(lambda: tf.train.Checkpoint(build()).read(prefix))[2]
        for what, own, count in (
            ("a module", self.modules[0], 1),
            ("the meta-GP", self.meta, len(self.modules)),
        ):
            scaled = f", scaled up to {count}" * (count > 1)
            save = functools.partial(own.save, path, allow_disclosure=True)
            line(f"`save`, {what}", save, (f"an SVGP's checkpoint{scaled}", None, write * count, 2))
            against = f"building and restoring it{scaled}", None, read * count, 2
            line(f"`load`, {what}", lambda: gm.load(path), against)

    def predict(self, folder):
        meta, twin, X = self.meta, self.twin.model, tf.constant(self.queries)
        posterior, queries = twin.posterior(), self.inputs(self.queries)

        def predict_y(X):
            return twin.likelihood.predict_mean_and_var(X, *posterior.predict_f(X))

        latent, observed = (stock.compiled(f, X.shape[1]) for f in (posterior.predict_f, predict_y))
        cached = stock_way("the compiled cached posterior", lambda: latent(X), 1.1)
        line("`predict_f`", lambda: meta.predict_f(queries), cached)
        cached = stock_way("that, and the likelihood's moments", lambda: observed(X), 1.1)
        line("`predict_y`", lambda: meta.predict_y(queries), cached)
        line("`predict`, which adds intervals", lambda: meta.predict(queries), (*cached[:3], None))

        def export_stock():
            holder = tf.Module()
            holder.model, holder.predict = twin, stock.compiled(predict_y, X.shape[1])
            tf.saved_model.save(holder, str(folder / "stock"), holder.predict)

        line(
            "`export_saved_model`",
            lambda: gm.export_saved_model(meta, folder / "ours", allow_disclosure=True),
            stock_way("`tf.saved_model.save` of that", export_stock),
        )
        loaded = [tf.saved_model.load(str(folder / name)) for name in ("ours", "stock")]
        ours, theirs = (functools.partial(own.signatures["serving_default"], X) for own in loaded)
        line("Calling the SavedModel", ours, stock_way("calling that one", theirs, 1.1))


def gradient_step(model, *data):
    variables = model.trainable_variables
    data = tf.nest.map_structure(tf.constant, data)
    step = tf.function(lambda data: tf.gradients(model.training_loss(*data), variables))
    return lambda: step(data)


def time_calls(setting, options):
    if options.quick:
        setting = replace(setting, parts=5, rows=60, inducing=5, meta_inducing=8, queries=10)
    print(f"\n{setting}\n")
    header("Call", "First", "Repeat", "Against", "Its first", "Its repeat", "Ratio", "Target")
    job = Job(setting)
    job.train()
    job.merge()
    with tempfile.TemporaryDirectory() as folder:
        job.store(Path(folder))
        job.predict(Path(folder))


def time_import(options):
    theirs, ours = import_seconds()
    print(
        f"\n`import gpflow_modular` adds {duration(ours)} to the {duration(theirs)} of "
        f"`import gpflow`. Target, under 5%: {verdict(ours < 0.05 * theirs)}."
    )


def heading():
    print(
        "The ratio is the baseline's repeat time over ours, so more is better.\n"
        "A stock fit traces anew for each model, so it is timed once; an SVGP gets 300 steps.\n"
        "Arithmetic is one pass of the call's matrix products, without its kernel, at the\n"
        f"measured {matmul_rate() / 1e9:.0f} GFLOP/s: a floor, not a target."
    )


if __name__ == "__main__":
    cases = {name: functools.partial(time_calls, own) for name, own in SETTINGS.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    run_cases(parser, cases | {"import": time_import}, heading)

"""The meta-GP, and whole jobs from rows to one model."""

import gpflow
import numpy as np
import problems
import stock
from harness import timed
from printed_bound import printed_bound

import gpflow_modular as gm

from .table import growth, race, skipped


def _paper_module(part, module):
    """A converged, unwhitened SVGP with the module's hyperparameters."""
    kernel, noise = module.kernel, float(module.likelihood.variance.numpy())
    mean, covariance = gpflow.models.SGPR(part, kernel, module.Z, noise_variance=noise).compute_qu()
    q = {"q_mu": mean, "q_sqrt": np.linalg.cholesky(covariance)[None], "whiten": False}
    return gpflow.models.SVGP(kernel, gpflow.likelihoods.Gaussian(noise), module.Z, **q)


def against_printed_bound(options):
    """Both start from one kernel and `Z*`, train both, and are scored by the printed bound."""
    parts, zero = problems.toy_parts(options.size(50, 10)), gpflow.functions.Zero
    fitted = gm.fit_modules(parts, num_inducing=3, mean_function=zero())
    sources = [_paper_module(part, module) for part, module in zip(parts, fitted)]
    modules, bound = [gm.freeze(source) for source in sources], printed_bound(sources)
    X, y = problems.pooled(parts)
    Z = stock.spread(X, options.size(35, 15))

    def ours():
        kernel = stock.kernel_for(Z, y.var())
        return gm.MetaGP(modules, kernel=kernel, mean_function=zero(), inducing_variable=Z).fit()

    def theirs():
        model = gpflow.models.SVGP(stock.kernel_for(Z, y.var()), gpflow.likelihoods.Gaussian(), Z)
        # With everything free from the first step, L-BFGS stalls thousands of nats short.
        gpflow.set_trainable(model, False)
        steps = 0
        for freed, maxiter in (
            ([model.q_mu, model.q_sqrt], 300),
            ([model.kernel, model.inducing_variable], 5000),
        ):
            gpflow.set_trainable(freed, True)
            steps += stock.lbfgs(model, lambda: -bound(model), options.size(maxiter, 10)).nit
        return model, steps

    (meta, seconds), ((model, steps), baseline) = timed(ours), timed(theirs)
    reached, to_beat = float(bound(meta)), float(bound(model))
    race(
        f"`MetaGP.fit` on {len(modules)} modules, "
        f"against {steps:,} L-BFGS steps on the printed bound",
        seconds,
        baseline,
        f"printed bound {reached:.2f} / {to_beat:.2f}",
        least=20,
        also=("a bound as good, to 0.01", reached >= to_beat - 0.01),
    )


def more_modules(options):
    count = options.size(5000, 100)
    modules = gm.fit_modules(problems.toy_parts(count), num_inducing=3)
    large, small = (
        timed(lambda own=own: gm.MetaGP(own, num_inducing=35).fit())[1]
        for own in (modules, modules[: count // 10])
    )
    growth(f"`MetaGP.fit` on {count:,} modules, against {count // 10:,}", large, small, 10)


def daily_add(options):
    days, early = options.size((730, 100), (60, 20))
    modules = gm.fit_modules(problems.toy_parts(days), num_inducing=3)

    def seconds_around(day):
        meta, times = gm.MetaGP(modules[: day - 15], num_inducing=35), []
        for module in modules[day - 15 : day]:
            meta, seconds = timed(meta.add, [module])
            times.append(seconds)
        return np.median(times)

    case = f"`add` on day {days}, against day {early} (median of 15 days)"
    growth(case, seconds_around(days), seconds_around(early), 1.5)


def _end_to_end(parts, in_a_module, in_the_meta):
    modules = gm.fit_modules(parts, num_inducing=in_a_module)
    return gm.MetaGP(modules, num_inducing=in_the_meta).fit()


def _against_pooled(count):
    """A row's cells, and both RMSEs."""
    parts, (X, _, f) = problems.toy_parts(count), problems.toy_test()
    meta, seconds = timed(_end_to_end, parts, 3, 35)
    model, baseline = timed(stock.sgpr, problems.pooled(parts), 35)
    ours, theirs = (gm.metrics.rmse(f, each.predict_y(X)[0]) for each in (meta, model))
    case = f"{len(parts) * len(parts[0][0]):,} rows in {count:,} modules, against pooled `SGPR`"
    return (case, seconds, baseline, f"RMSE {ours:.4f} / {theirs:.4f}"), ours, theirs


def fewer_rows(options):
    for count in options.size((50, 500), (50,)):
        cells, ours, theirs = _against_pooled(count)
        race(*cells, also=("RMSE within 10%", ours <= 1.1 * theirs))


def million_rows(options):
    count = options.size(5000, 50)
    cells, ours, _ = _against_pooled(count)
    race(*cells, least=5, also=("RMSE < 0.03", ours < 0.03))


def million_pooled(options):
    """From the table to predictions, on 35 points. `SGPR` meets most rows only when it predicts."""
    count, sample = options.size((5000, 20_000), (50, 1000))
    data, (X, _, f) = problems.pooled(problems.toy_parts(count)), problems.toy_test()
    stock.sgpr(problems.toy_parts(1)[0], 3)  # TensorFlow's first trace is off the clock
    model, training = timed(stock.sgpr, data, 35, learn_on=sample)
    predicted, compiled = timed(model.compiled_predict_y, X)
    baseline = training + min(compiled, timed(model.predict_y, X)[1])
    found, seconds = timed(lambda: gm.fit_module(data, num_inducing=35).predict_y(X))
    ours, theirs = (gm.metrics.rmse(f, mean) for mean, _ in (found, predicted))
    case = f"`fit_module` on {len(data[0]):,} pooled rows, against `SGPR` tuned on {sample:,}"
    also = "RMSE within 5%", ours <= 1.05 * theirs
    race(case, seconds, baseline, f"RMSE {ours:.4f} / {theirs:.4f}", least=2, also=also)


def airline(options):
    case = "Airline delays end to end"
    if not options.data:
        return skipped(case, "needs --data")
    train, test = problems.flights(options)
    day, top, inducing, steps = options.size((50, 300, 100, 8000), (10, 20, 10, 5))
    meta, seconds = timed(lambda: _end_to_end(problems.by_day(train), day, top))
    model, baseline = timed(stock.minibatch_svgp, train, inducing, steps)
    nlpd = [-np.mean(own.predict_log_density(test)) for own in (meta, model)]
    rmse = [gm.metrics.rmse(test[1], own.predict_y(test[0])[0]) for own in (meta, model)]
    race(
        f"{case} on {len(train[0]):,} rows, against {steps:,} Adam steps of a minibatch SVGP",
        seconds,
        baseline,
        "NLPD {:.4f} / {:.4f}, RMSE {:.2f} / {:.2f}".format(*nlpd, *rmse),
        least=3,
        also=("lower NLPD, RMSE within 0.5%", nlpd[0] < nlpd[1] and rmse[0] <= 1.005 * rmse[1]),
    )

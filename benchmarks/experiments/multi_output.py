"""Appendix F.1, experiment vi, and the two experiments of the HetMOGP paper."""

import gpflow
import numpy as np
import problems
import stock
from harness import timed
from scipy.special import expit

import gpflow_modular as gm

from .table import ensembles, experiment, score, trained

COLUMNS = {"tenure": "is_leasehold", "flat": "is_flat", "price": "log_price"}


def hetmogp(data, likelihoods, Z, levels, **options):
    """A HetMOGP with a latent for each function, held `Z`, and `W` near the identity."""
    count = len(levels)
    kernels = [stock.kernel_for(Z, 0.3) for _ in range(count)]
    model = gm.ModularSVGP(
        gm.ModularCoregionalization(kernels, np.eye(count) + 0.1),
        gm.HeterogeneousLikelihood(likelihoods),
        Z,
        mean_function=gpflow.functions.Constant(np.array(levels, float)),
    )
    gpflow.set_trainable(model.inducing_variable, False)
    return model.fit({name: data[name] for name in likelihoods}, **options)


def _houses(options, seed):
    table = problems.read(options.data, "london_houses")
    table = table.assign(log_price=np.log(table.price))
    return problems.shuffled_split(table.iloc[:: options.size(1, 25)], 0.2, seed)


def _rows(table, output):
    return problems.arrays(table, "longitude latitude", COLUMNS[output])


def _thirds(table):
    """Each output's rows, from houses that no other output has."""
    return {output: _rows(table.iloc[k::3], output) for k, output in enumerate(COLUMNS)}


def london_parts(options, seed):
    """By output: its rows in four quadrants, and its held-out rows."""
    train, test = _houses(options, seed)
    data = _thirds(train)
    centre = np.median(data["price"][0], 0)
    parts = {name: problems.quadrants(rows, centre) for name, rows in data.items()}
    return parts, {name: _rows(test, name) for name in data}


def modules_of(output, parts):
    likelihood = None if output == "price" else gm.likelihoods.Bernoulli()
    return gm.fit_modules(parts, likelihood=likelihood, output=output)


def _pooled(options, output, data, test):
    inducing, maxiter = options.size((100, 300), (10, 5))
    if output == "price":
        return trained(test, stock.sgpr, data, inducing)
    return trained(test, stock.svgp, data, inducing, stock.logit(), maxiter=maxiter)


@experiment("London from modules", seeds=2)
def london(options, seed):
    """19,483 London house sales, from the repository Fully_Natural_Gradient_HetMOGP of
    github.com/juanjogg1987, which names no source; they appear to be price-paid data. Contains HM
    Land Registry data © Crown copyright and database right. A fifth is held out. Leasehold or not,
    flat or not, and log price each get their own third of the other houses, as four default
    modules, one a quadrant. One meta-GP merges all twelve. The ensembles, and the pooled models
    with 100 inducing points, take one output at a time."""
    parts, test = london_parts(options, seed)
    fits = {name: timed(modules_of, name, parts[name]) for name in parts}
    meta, total = timed(lambda: gm.MetaGP([m for own, _ in fits.values() for m in own]).fit())
    total += sum(seconds for _, seconds in fits.values())
    for name, (modules, seconds) in fits.items():
        held_out, rows = test[name], problems.pooled(parts[name])
        yield f"{name}: meta-GP of all outputs", score(meta, held_out, total, name)
        yield from ensembles(modules, held_out, seconds, f"{name}: {{}}")
        yield f"{name}: pooled GPflow", _pooled(options, name, rows, held_out)


@experiment(
    "London: tenure in the west, from modules of other outputs",
    seeds=2,
    target=lambda means: ("the meta-GP's NLPD is under 0.60", means["Meta-GP"].nlpd < 0.6),
)
def transfer(options, seed):
    """The London sales. One default module for each output, each on its own third of the houses.
    The tenure module sees the eastern half only, and the scores are for tenure in the western."""
    train, test = _houses(options, seed)
    middle, data = train.longitude.median(), _thirds(train)
    east = data["tenure"][0][:, 0] > middle
    data["tenure"] = tuple(array[east] for array in data["tenure"])
    west = _rows(test[test.longitude <= middle], "tenure")
    (tenure,), alone = timed(modules_of, "tenure", [data["tenure"]])
    others, seconds = timed(
        lambda: [modules_of(name, [data[name]])[0] for name in ("flat", "price")]
    )
    meta, merging = timed(lambda: gm.MetaGP([tenure, *others]).fit())
    yield "Meta-GP", score(meta, west, alone + seconds + merging, "tenure")
    yield "The tenure module alone", score(tenure, west, alone)
    yield "GPflow SVGP on its rows", _pooled(options, "tenure", data["tenure"], west)


def _beats_chained(means):
    joint, *chained = (
        means[f"flat: {method}"].nlpd + means[f"price: {method}"].nlpd
        for method in ("HetMOGP", "chained GP", "chained GP, stock GPflow")
    )
    claim = f"HetMOGP's total NLPD ({joint:.4f}) is below the chained GPs' ({min(chained):.4f})"
    return claim, joint < min(chained)


@experiment("HetMOGP: London", seeds=3, target=_beats_chained)
def hetmogp_london(options, seed):
    """The London sales: flat or not, and heteroscedastic log price. HetMOGP has three latents; the
    independent chained GPs have one and two, on the same 100 fixed inducing points. Stock GPflow
    takes 600 steps of natural gradients and Adam, on 512 rows each."""
    train, test = _houses(options, seed)
    inducing, steps = options.size((100, 600), (10, 5))
    data = {name: _rows(train, name) for name in ("flat", "price")}
    Z, price = stock.spread(data["flat"][0], inducing), data["price"][1]
    levels = {"flat": [0], "price": [price.mean(), np.log(price.var())]}
    ours = {"flat": gm.likelihoods.Bernoulli, "price": gm.likelihoods.HetGaussian}
    theirs = {"flat": stock.logit(), "price": gpflow.likelihoods.HeteroskedasticTFPConditional()}

    def fit(*names):
        likelihoods = {name: ours[name]() for name in names}
        return timed(hetmogp, data, likelihoods, Z, sum((levels[name] for name in names), []))

    joint, together = fit(*data)
    for name in data:
        held_out = _rows(test, name)
        yield f"{name}: HetMOGP", score(joint, held_out, together, name)
        alone, seconds = fit(name)
        yield f"{name}: chained GP", score(alone, held_out, seconds, name)
        settings = {"move_inducing": False, "natural_rate": 0.03, "batch_size": 512}
        result = trained(
            held_out, stock.minibatch_svgp, data[name], Z, steps, theirs[name], **settings
        )
        yield f"{name}: chained GP, stock GPflow", result


def mixed_outputs(rng):
    """A function from inputs in [0, 1] to real and binary targets that share two random latents."""
    frequencies = rng.normal(size=(2, 1, 200)) / np.reshape([0.05, 0.3], (2, 1, 1))
    phases = rng.uniform(0, 2 * np.pi, (2, 1, 200))

    def draw(X):
        latents = np.cos(X * frequencies + phases).sum(2) / 10
        real, odds = np.array([[1.0, 0.3], [3.0, -0.5]]) @ latents
        label = rng.random(len(X)) < expit(odds)
        return {"real": (X, rng.normal(real, 0.3)[:, None]), "binary": (X, 1.0 * label[:, None])}

    return draw


def _fills_the_gap(means):
    alone = min(means["The binary output alone"].nlpd, means["GPflow SVGP alone"].nlpd)
    gain = 1 - means["HetMOGP"].nlpd / alone
    return f"HetMOGP's NLPD is at least 20% below the output's alone ({gain:.0%})", gain >= 0.2


@experiment("HetMOGP: the missing gap", seeds=3, target=_fills_the_gap)
def gap(options, seed):
    """Generated: a real and a binary output on [0, 1] mix two random functions, of lengthscales
    0.05 and 0.3. Of 600 real and 500 binary rows, the binary ones in [0.7, 0.9] are removed, and
    the scores are for that gap. Every model has 30 inducing points."""
    rng = np.random.default_rng(seed)
    draw, X = mixed_outputs(rng), rng.random((500, 1))
    data = {
        "real": draw(rng.random((600, 1)))["real"],
        "binary": draw(X[np.abs(X[:, 0] - 0.8) > 0.1])["binary"],
    }
    test = draw(rng.uniform(0.7, 0.9, (1000, 1)))["binary"]
    Z = np.linspace([0], [1], options.size(30, 8))
    for method, others in (
        ("HetMOGP", {"real": gpflow.likelihoods.Gaussian()}),
        ("The binary output alone", {}),
    ):
        likelihoods = others | {"binary": gm.likelihoods.Bernoulli()}
        model, seconds = timed(hetmogp, data, likelihoods, Z, [0] * len(likelihoods))
        yield method, score(model, test, seconds, "binary")
    yield "GPflow SVGP alone", trained(test, stock.svgp, data["binary"], Z, stock.logit())

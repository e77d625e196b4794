"""The papers' toy function, and the files of the data folder."""

from pathlib import Path

import numpy as np
import pandas as pd

TOY_END = 5.5
TOY_NOISE = 2.0
# The usual eight inputs of the airline benchmark.
FLIGHT_INPUTS = "month day weekday dep_time arr_time air_time distance plane_age"


def toy(X, bias=False):
    """The function of the Modular GP paper's appendix F.1."""
    f = 4.5 * np.cos(np.pi * (2 * X + 1.5)) - 3 * np.sin(np.pi * (4.3 * X + 0.3))
    return f + 3 * X - 7.5 if bias else f


def toy_parts(count, rows=200, seed=0, segments=50, bias=False):
    """Parts that take the segments in turn, so that they overlap once those run out."""
    rng, segments = np.random.default_rng(seed), min(segments, count)
    X = np.arange(count)[:, None, None] % segments + rng.random((count, rows, 1))
    X *= TOY_END / segments
    return list(zip(X, rng.normal(toy(X, bias), TOY_NOISE**0.5)))


def toy_test(seed=0, bias=False, rows=1000):
    """Evenly spaced inputs, new noisy targets, and the true function."""
    X = np.linspace(0, TOY_END, rows)[:, None]
    return X, np.random.default_rng([seed, 1]).normal(toy(X, bias), TOY_NOISE**0.5), toy(X, bias)


def pooled(parts):
    return tuple(np.concatenate(arrays) for arrays in zip(*parts))


def grouped(data, labels):
    """One part for each label."""
    order = np.argsort(labels, kind="stable")
    cuts = np.flatnonzero(np.diff(labels[order])) + 1
    return list(zip(*(np.split(array[order], cuts) for array in data)))


def quadrants(data, centre=0.0):
    return grouped(data, (data[0] > centre) @ [1, 2])


def grid(X, side):
    """`side` × `side` points over the box of two inputs."""
    axes = np.linspace(X.min(0), X.max(0), side).T
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)


def read(folder, name):
    return pd.read_csv(Path(folder) / f"{name}.csv.gz")


def shuffled_split(table, test_share, seed):
    table = table.sample(frac=1, random_state=seed)
    cut = round(len(table) * test_share)
    return table.iloc[cut:], table.iloc[:cut]


def arrays(table, inputs, target):
    return table[inputs.split()].to_numpy(float), table[[target]].to_numpy(float)


def flights(options, seed=0):
    """Training and test rows of the complete flights, in minutes of arrival delay."""
    table = read(options.data, "airline_2008").dropna(subset="plane_age")
    if options.quick:
        table = table[table.day <= 2]
    train, test = options.size((2_000_000, 30_000), (3000, 300))
    X, y = arrays(table.sample(train + test, random_state=seed), FLIGHT_INPUTS, "arr_delay")
    return (X[:train], y[:train]), (X[train:], y[train:])


def by_day(data):
    return grouped(data, data[0][:, :2] @ [31, 1])

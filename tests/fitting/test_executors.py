"""Pools and a real Dask cluster give the local result."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask
import gpflow
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from support import assert_same, labels, matern, regions, rows

import gpflow_modular as gm

PARTS = regions(12, 60)


@pytest.fixture(scope="module")
def local():
    return gm.fit_modules(PARTS)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    addresses = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, **addresses) as cluster, Client(cluster) as client:
        yield client


def assert_all_same(found, expected, atol=1e-6):
    for own, other in zip(found, expected, strict=True):
        assert_same(own, other, atol=atol, method="predict_y")


def scatter(client, parts, **options):
    """Under fresh keys: Dask may still be releasing those of equal parts from another test."""
    return client.scatter(parts, hash=False, **options)


def fitted_meta(modules):
    return gm.MetaGP(modules).fit()


def test_threads(local):
    with ThreadPoolExecutor(2) as pool:
        assert_all_same(gm.fit_modules(PARTS, executor=pool), local)


def test_a_spawned_pool(local):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_all_same(gm.fit_modules(PARTS, executor=pool), local)
        assert_same(pool.submit(fitted_meta, local).result(), fitted_meta(local))
        assert_same(gm.merge(local, fan_in=4, executor=pool), gm.merge(local, fan_in=4))
        with gpflow.config.as_context(gpflow.config.Config(jitter=1e-2)):
            expected = gm.fit_modules(PARTS[:2], kernel=matern())
            assert_all_same(gm.fit_modules(PARTS[:2], kernel=matern(), executor=pool), expected)
        with pytest.raises(gm.PartsError, match="part 1") as caught:
            gm.fit_modules([PARTS[0], (PARTS[1][0], [])], executor=pool)
        assert_all_same(caught.value.modules, local[:1])


def test_dask_with_local_parts(client, local):
    assert_all_same(gm.fit_modules(PARTS, executor=client), local)
    assert_same(gm.merge(local, fan_in=4, executor=client), gm.merge(local, fan_in=4))


def test_dask_with_futures(client, local):
    futures = scatter(client, PARTS)
    assert_all_same(gm.fit_modules(futures, executor=client), local)
    pairs = {str(k): tuple(scatter(client, list(part))) for k, part in enumerate(PARTS[:3])}
    modules = gm.fit_modules(pairs | {"here": PARTS[3]}, executor=client)
    assert [module.name for module in modules] == ["0", "1", "2", "here"]
    assert_all_same(modules, local[:4])
    with pytest.raises(gm.ArgumentError, match="executor"):
        gm.fit_modules(futures)


def test_dask_with_futures_whose_keys_are_the_names(client, local):
    modules = gm.fit_modules(
        client.scatter({"north": PARTS[0], "south": PARTS[1]}), executor=client
    )
    assert [module.name for module in modules] == ["north", "south"]
    assert_all_same(modules, local[:2])


@pytest.mark.parametrize(
    "split", [lambda frame: frame.to_delayed(), lambda frame: frame.partitions]
)
def test_dask_with_parquet_partitions(split, client, local, tmp_path):
    for k, (X, y) in enumerate(PARTS[:4]):
        pd.DataFrame({"x": X[:, 0], "level": y[:, 0]}).to_parquet(tmp_path / f"{k}.parquet")
    import dask.dataframe as dd

    tables = split(dd.read_parquet(tmp_path))
    parts = [(table[["x"]], table["level"]) for table in tables]
    modules = gm.fit_modules([*parts[:3], {"level": parts[3]}], executor=client)
    assert (modules[0].columns, modules[0].outputs) == (("x",), ("level",))
    assert_all_same(modules, local[:4])


@pytest.mark.parametrize("hyperparameters", ["own", "shared"])
def test_a_partition_that_cannot_be_read_loses_no_other(client, hyperparameters):
    parts = {"good": dask.delayed(rows)(60), "lost": dask.delayed(rows)(-1)}
    (parts["cancelled"],) = scatter(client, [rows(50)])
    parts["cancelled"].cancel()
    with pytest.raises(gm.PartsError, match="'lost'") as caught:
        gm.fit_modules(parts, executor=client, hyperparameters=hyperparameters)
    assert [module.name for module in caught.value.modules] == ["good"]
    assert list(caught.value.failures) == ["lost", "cancelled"]


@pytest.mark.parametrize("classes", [False, True])
def test_dask_with_shared_hyperparameters(client, classes):
    parts = regions(4, 100, labels if classes else rows)
    options = {
        "likelihood": gm.likelihoods.Bernoulli() if classes else None,
        "hyperparameters": "shared",
    }
    found = gm.fit_modules(scatter(client, parts), executor=client, **options)
    assert_all_same(found, gm.fit_modules(parts, **options))


@pytest.mark.parametrize("hyperparameters", ["own", "shared"])
def test_rows_stay_on_their_worker_while_another_is_idle(client, hyperparameters):
    def transfers():
        return client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total)

    parts = scatter(client, regions(32, 300), workers=[min(client.nthreads())])
    before = transfers()
    gm.fit_modules(parts, executor=client, hyperparameters=hyperparameters)
    assert transfers() == before


class Fatal:
    """Targets that end the process of the first worker that reads them."""

    def __init__(self, values, marker):
        self.values, self.marker = values, marker

    def __array__(self, *_, **__):
        if not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return self.values


def fatal_part(k, marker):
    X, y = PARTS[k]
    return X, Fatal(y, marker) if k == 5 else y


@pytest.mark.parametrize("hyperparameters", ["own", "shared"])
def test_a_worker_that_dies_mid_run_changes_nothing(client, hyperparameters, tmp_path):
    parts = [dask.delayed(fatal_part)(k, tmp_path / "died") for k in range(len(PARTS))]
    found = gm.fit_modules(parts, executor=client, hyperparameters=hyperparameters)
    assert (tmp_path / "died").exists()
    assert_all_same(found, gm.fit_modules(PARTS, hyperparameters=hyperparameters))

"""Every library's tables, and every kind of time, read as pandas' plain ones do."""

import datetime as dt
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deploy_cases import assert_same, table

import gpflow_modular as gm
from gpflow_modular.data.columns import Columns
from gpflow_modular.data.dataset import read_data
from gpflow_modular.data.inputs import learn_columns, read_cells
from gpflow_modular.likelihoods.stock import targets_of


def in_dask(own):
    return dd.from_pandas(own, npartitions=3)


def in_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


FRAMES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": in_arrow,
    "arrow batch": lambda frame: in_arrow(frame).to_batches()[0],
    "pandas on arrow": lambda frame: in_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "dask": in_dask,
    "records": lambda frame: frame.to_records(index=False),
}
each_frame = pytest.mark.parametrize("convert", FRAMES.values(), ids=FRAMES)


@each_frame
def test_inputs_targets_and_inducing_points_are_matched_by_name(convert):
    (X, y), Z = table(), table(1, 8)[0]
    y = y.to_frame("level")
    expected = gm.fit_module((X, y), inducing_variable=Z)
    turned = convert(X[["dose", "age"]].assign(note="ignored"))
    module = gm.fit_module((turned, convert(y)), inducing_variable=convert(Z))
    assert (module.columns, module.outputs) == (("age", "dose"), ("level",))
    assert_same(module.predict_y(turned), expected.predict_y(X))
    assert_same(module.predict_f(turned, full_cov=True), expected.predict_f(X, full_cov=True))
    assert_same([module.predict(turned)], [expected.predict(X)])
    assert gm.metrics.nlpd(module, (turned, convert(y))) == gm.metrics.nlpd(module, (X, y))
    with pytest.raises(gm.DataError, match="lacks.*'dose'; it has 'age', 'note'"):
        module.predict_y(convert(X[["age"]].assign(note=1.0)))


@each_frame
def test_several_targets_are_matched_by_name(convert):
    Y = pd.DataFrame({"owns": ["yes", None, "no"], "price": [1.5, 2.5, None]})
    likelihoods = [gm.likelihoods.HetGaussian(), gm.likelihoods.Bernoulli(["no", "yes"])]
    for own in Y, Y.astype({"owns": "category"}):
        rows = read_data(
            ([1, 2, 3], convert(own)), targets_of(likelihoods), outputs=("price", "owns")
        )
        np.testing.assert_array_equal(rows.Y, [[1.5, 1], [2.5, np.nan], [np.nan, 0]])


@pytest.mark.parametrize("convert", [pl.from_pandas, in_dask])
def test_a_series_keeps_its_name(convert):
    X, y = table()
    module = gm.fit_module((convert(X.age), convert(y.rename("level"))))
    assert (module.columns, module.outputs) == (("age",), ("level",))
    with pytest.raises(gm.DataError, match="lacks.*'age'"):
        module.predict_y(convert(X.dose))


def test_a_dask_frame_keeps_its_index_and_its_partitions_need_no_client():
    X, y = table()
    frame = in_dask(X.assign(level=y).set_axis(X.index + 7))
    parts = [(rows[["age", "dose"]], rows["level"]) for rows in frame.partitions]
    modules = gm.fit_modules([*parts, (X, y)])
    assert [module.num_data for module in modules] == [67, 67, 66, 200]
    assert modules[0].predict(frame).index.equals(X.index + 7)


@pytest.mark.parametrize("make", [pl.Series, pa.array, lambda cells: pa.chunked_array([cells])])
def test_a_series_without_a_name_has_none(make):
    rows = read_data((make([1, 2]), make([0.5, None])), gm.likelihoods.HetGaussian().targets)
    assert (rows.columns, rows.outputs) == (Columns.numbers(1), ("y",))
    np.testing.assert_array_equal(np.c_[rows.X, rows.Y], [[1, 0.5], [2, np.nan]])


UTC, DAY = dt.UTC, 86_400
FAR = [dt.datetime(1500, 3, 1), dt.datetime(2500, 1, 1)]
FAR_SECONDS = [(time - dt.datetime(1970, 1, 1)).total_seconds() for time in FAR]
CELLS = {
    "times": (FAR, FAR_SECONDS),
    "dates": ([time.date() for time in FAR], FAR_SECONDS),
    "zoned": ([time.replace(tzinfo=UTC) for time in FAR], FAR_SECONDS),
    "durations": ([dt.timedelta(seconds=1.5), dt.timedelta(200_000)], [1.5, 200_000 * DAY]),
    "booleans": ([True, False], [1, 0]),
    "decimals": ([Decimal("1.5"), Decimal("2.5")], [1.5, 2.5]),
}


@pytest.mark.parametrize("cells, expected", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize(
    "make",
    [
        lambda cells: cells,
        lambda cells: pd.Series(cells, dtype=object),
        lambda cells: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(cells))),
        lambda cells: pl.DataFrame({"at": cells}),
        lambda cells: pa.table({"at": cells}),
    ],
)
def test_every_kind_of_cell_is_a_number_and_an_empty_one_is_named(make, cells, expected):
    np.testing.assert_array_equal(learn_columns(make(cells))[0][:, 0], expected)
    with pytest.raises(gm.DataError, match="nan in column .*, row 2"):
        read_cells(make([*cells, None]), Columns.numbers(1))


@pytest.mark.parametrize(
    "column",
    [
        np.array(["1500-03", "2500-01"], "datetime64[M]"),
        pd.PeriodIndex(["1500-03", "2500-01"], freq="M"),
        pd.Series(pd.PeriodIndex(["1500-03-01", "2500-01-01"], freq="D")).astype("category"),
        pd.Series([pd.Period("1500-03", "M"), pd.Period("2500-01", "M")], dtype=object),
        [FAR[0].replace(tzinfo=UTC), dt.datetime.fromisoformat("2500-01-01T09:00+09:00")],
        pd.Series(np.array(FAR, "datetime64[s]")).dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-9"),
    ],
)
def test_a_time_is_its_instant_and_a_period_its_start(column):
    np.testing.assert_array_equal(learn_columns(column)[0][:, 0], FAR_SECONDS)


@pytest.mark.parametrize(
    "X",
    [
        pl.DataFrame({"a": ["1.5", "2.5"]}),
        pl.DataFrame({"a": [[1.0], [2.0]]}),
        pl.DataFrame({"a": [{"b": 1, "c": 2}, {"b": 3, "c": 4}]}),
        pl.DataFrame({"a": [[1, 2], [3, 4]]}, schema={"a": pl.Array(pl.Int64, 2)}),
        pa.table({"a": [dt.time(1), dt.time(2)]}),
        pa.table([[1], [2]], names=["a", "a"]),
    ],
)
def test_a_column_that_is_no_number_is_named(X):
    with pytest.raises(gm.DataError, match="'a'"):
        learn_columns(X)


@pytest.mark.parametrize(
    "index",
    [
        np.arange(60) // 3,
        np.tile(np.arange(30), 2),
        pd.MultiIndex.from_arrays([np.arange(60) % 2, np.arange(60) // 10]),
    ],
)
def test_a_repeated_index_in_another_order_is_refused(index):
    X, y = (own.set_axis(index) for own in table(rows=60))
    for call in (
        lambda: gm.fit_module((X, y.sort_values())),
        lambda: gm.fit_module({"level": (X.sort_values("age"), y)}),
        lambda: gm.metrics.rmse(y, y.sort_values()),
    ):
        with pytest.raises(gm.DataError, match="different orders"):
            call()
    for own in y, y.reset_index(drop=True):
        assert_same(gm.fit_module((X, own)).predict_y(X), gm.fit_module(table(0, 60)).predict_y(X))


def test_metrics_match_two_tables_by_name():
    Y = table()[0]
    assert gm.metrics.mae(Y, pl.from_pandas(Y[["dose", "age"]] + 1)) == pytest.approx(1)

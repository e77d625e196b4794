"""Each tutorial runs, draws its figure, and shows what its text says that it shows."""

import runpy
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import pytest

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
TUTORIALS = sorted(NOTEBOOKS.glob("[0-9]*.py"))

pytestmark = pytest.mark.filterwarnings(
    "error::gpflow_modular.ConvergenceWarning",
    "ignore::gpflow_modular.WithheldRowsWarning",
    "ignore:FigureCanvasAgg is non-interactive",
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name):
        namespace = runpy.run_path(str(NOTEBOOKS / f"{name}.py"))
        assert len(plt.get_fignums()) == 1
        plt.gcf().canvas.draw()
        assert not list(tmp_path.iterdir()), "it left files behind"
        return namespace

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    plt.close("all")
    yield run
    plt.close("all")


def test_merge(run):
    errors = run("1_merge")["errors"]
    assert errors["meta-GP"] < 1.1 * errors["pooled"] < 0.2 * errors["site 1"]


def test_freeze(run):
    found = run("2_freeze")
    table = found["meta"].predict(found["years"])
    activity = found["activity"][:, 0]
    assert 0.92 < ((table["y_lower"] < activity) & (activity < table["y_upper"])).mean() < 0.99
    assert table["y_sd"].mean() < 0.5 * activity.std()
    assert found["first"].disclosure_risks()


def test_classification(run):
    found = run("3_classification")
    nlpd = found["nlpd"]
    assert nlpd["one pass"] < 0.5 * min(nlpd[island] for island in found["islands"])
    assert nlpd["refined"] < min(nlpd["one pass"], nlpd["pooled"] + 0.02)


def test_streaming(run):
    found = run("4_streaming")
    report = found["report"]
    assert list(report.index) == [f"day {day}" for day in range(6, 13)]
    assert list(report.index[report["flagged"]]) == ["day 9"]
    assert found["after"]["power (MW)_mean"].item() == pytest.approx(2, abs=0.1)
    assert found["after"]["power (MW)_sd"].item() < found["before"]["power (MW)_sd"].item()


def test_mixed_outputs(run):
    errors = run("5_mixed_outputs")["errors"]
    assert errors["together"] < 0.5 * errors["alone"]


def test_million_rows(run):
    found = run("6_million_rows")
    assert sum(module.num_data for module in found["meta"].modules) >= 1_000_000
    assert found["error"] < 1


def test_serving(run):
    assert run("7_serving")["difference"] < 1e-9


def test_large_map(run):
    found = run("8_large_map")
    assert found["errors"]["deviations"] < 0.5 * found["errors"]["one sparse GP"]
    assert 0.92 < found["covered"] < 0.98


def test_study(run):
    found = run("9_study")
    estimate, lower, upper = found["odds_ratio"].iloc[0]
    assert 1.2 < lower < 2.0 < upper < 3.2 and estimate == pytest.approx(2, abs=0.3)
    rural, urban = found["answer"]["mean"].numpy()[:, 0]
    assert 0.3 < rural < urban - 0.08 < 0.7


def test_private(run):
    found = run("10_private")
    errors, plain = found["errors"], found["not_private"]
    assert min(errors[1]) < 1.04 * plain and max(errors[10]) < min(errors[0.03])


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_each_is_a_notebook_that_is_tested_and_listed(path):
    notebook = jupytext.read(path)
    assert notebook.metadata.kernelspec.name == "python3"
    assert [cell.cell_type for cell in notebook.cells[:2]] == ["markdown", "code"]
    assert f"test_{path.stem.partition('_')[2]}" in globals()
    index = (NOTEBOOKS / "README.md").read_text("utf-8")
    assert f"({path.name})" in index and f"(figures/{path.stem}.png)" in index

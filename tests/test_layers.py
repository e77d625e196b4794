"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import gpflow_modular

ROOT = Path(gpflow_modular.__file__).parent
ORDER = [
    *(
        "errors",
        "aliases",
        "policy",
        "display",
        "numerics",
        "blueprints",
        "data",
        "likelihoods",
        "core",
    ),
    *("deviations", "privacy", "prediction", "files", "evidence", "freezing", "fitting"),
    *("diagnostics", "models", "metrics", "plotting", "__init__"),
]


def imported_layers(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.split(".")[0]] if node.module else (n.name for n in node.names)


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_from_earlier_ones(layer):
    paths = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    assert paths
    used = {name for path in paths for name in imported_layers(path)}
    assert used <= set(ORDER[: ORDER.index(layer)])


def test_no_constant_is_set_twice():
    tree = ast.parse((ROOT / "policy.py").read_text("utf-8"))
    targets = [target for node in tree.body for target in getattr(node, "targets", [])]
    names = [node.id for t in targets for node in ast.walk(t) if isinstance(node, ast.Name)]
    assert len(names) == len(set(names))


def test_every_file_is_in_a_layer():
    assert {p.relative_to(ROOT).parts[0].removesuffix(".py") for p in ROOT.rglob("*.py")} == set(
        ORDER
    )

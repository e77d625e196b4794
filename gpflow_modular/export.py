"""Export a model's prediction as a TensorFlow SavedModel."""

import keyword
import os
import re
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf
from check_shapes import disable_check_shapes

from .errors import ArgumentError
from .files.container import PathLike, draft_beside
from .modules.disclosure import guard
from .posterior import Conditional
from .predicts import Predicts
from .snapshot import Snapshot

# A signature's inputs are the arguments of a Python method.
_RESERVED = {"self", *keyword.kwlist}


def export_saved_model(model: Any, path: PathLike, *, allow_disclosure: bool = False) -> None:
    """Write a SavedModel that needs neither GPflow nor this package, and holds no module.

    `serving_default(X)` takes float64 `[None, D]` and gives `mean` and `variance`, as `predict_y`
    does, and `f_mean` and `f_variance`. With named columns, `by_name` takes one vector for each.
    Times are Unix seconds. For TensorFlow Serving, end `path` in a version: `"serving/1"`.
    """
    if not isinstance(model, Predicts):
        raise ArgumentError(
            f"model must be a MetaGP, ModularSVGP or FrozenModule, not a {type(model).__name__}."
        )
    guard("The SavedModel", model.disclosure_risks(), allow_disclosure)
    path = Path(path).resolve()
    if (
        path.exists()
        and not (path / "saved_model.pb").exists()
        and (path.is_file() or any(path.iterdir()))
    ):
        raise ArgumentError(f"{path} exists and is not a SavedModel, so it was left alone.")
    with disable_check_shapes():
        signatures = _signatures(model.snapshot())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = draft_beside(path), draft_beside(path)
    try:
        tf.saved_model.save(tf.Module(), str(draft), signatures)
        if path.exists():
            os.replace(path, old)
        os.replace(draft, path)
    finally:
        if old.exists() and not path.exists():
            os.replace(old, path)
        for leftover in draft, old:
            shutil.rmtree(leftover, ignore_errors=True)


def _signatures(snapshot: Snapshot) -> dict[str, Any]:
    conditional, mean_function, likelihood = snapshot.constants()

    def rows(conditional: Conditional, X: tf.Tensor) -> list[tf.Tensor]:
        mean, var = conditional.marginals(X)
        mean += mean_function(X)
        return [*likelihood.predict_mean_and_var(X, mean, var), mean, var]

    def predict(X: tf.Tensor) -> dict[str, tf.Tensor]:
        X = tf.debugging.check_numerics(X, "X must be finite")
        outputs = conditional.in_chunks(rows, X)
        return dict(zip(["mean", "variance", "f_mean", "f_variance"], outputs))

    spec = tf.TensorSpec([None, snapshot.columns.count], tf.float64, "X")
    signatures = {
        "serving_default": tf.function(predict, autograph=False).get_concrete_function(spec)
    }
    if names := snapshot.columns.names:
        specs = [tf.TensorSpec([None], tf.float64, key) for key in _argument_names(names)]
        by_name = tf.function(lambda *vectors: predict(tf.stack(vectors, 1)), autograph=False)
        signatures["by_name"] = by_name.get_concrete_function(*specs)
    return signatures


def _argument_names(columns: tuple[str, ...]) -> list[str]:
    """Each column's name as a signature can hold it: other characters become `_`."""
    keys = [re.sub(r"[^A-Za-z0-9_]", "_", name) for name in columns]
    keys = [key if key[:1].isalpha() and key not in _RESERVED else f"x_{key}" for key in keys]
    folded = [key.lower() for key in keys]  # TensorFlow ignores case when it looks for repeats
    for i, column in enumerate(columns):
        if folded[i] != column and folded.count(folded[i]) > 1:
            key = f"{keys[i]}_{i}"
            while key.lower() in map(str.lower, keys):
                key += "_"
            keys[i] = key
    return keys

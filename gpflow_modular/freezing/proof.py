"""Prove, at probe points, that a copy of a model predicts as the model does."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf
from check_shapes.exceptions import ShapeMismatchError
from gpflow.models import GPModel

from ..aliases import Array
from ..blueprints.inherits import inherits
from ..errors import ModularError, UnsupportedModelError
from ..evidence.rescale import Scaler
from ..likelihoods.levels import has_row_levels
from ..likelihoods.ordinal import computable
from ..prediction.snapshot import Snapshot

_PROBES = 32
# Two predictions may differ by this share of their size, or by a multiple of the source's own
# rounding error, up to a limit past which the source is not to be trusted.
_LEAST_SLACK = 1e-5
_ROUNDINGS = 300
_MOST_SLACK = 0.02


def probe_points(snapshot: Snapshot) -> Array:
    """Some inducing points, and points between them. Whole numbers, which may be labels, stay."""
    Z = np.concatenate([batched[0] for batched in snapshot.prior.Z])
    on = Z[np.linspace(0, len(Z) - 1, min(len(Z), _PROBES)).astype(int)]
    between = on + 0.382 * (np.roll(on, 1, 0) - on)
    return np.concatenate([on, np.where((np.round(Z) == Z).all(0), on, between)])


def prove_copy(model: GPModel, snapshot: Snapshot) -> None:
    """Refuse a stock model unless its snapshot predicts functions and observations as it does."""
    snapshot.check_finite()
    name, X = type(model).__name__, probe_points(snapshot)
    dtype = model.data[0].dtype if hasattr(model, "data") else model.q_mu.dtype
    X = _with_neighbours(X.astype(dtype.as_numpy_dtype))

    def predict_y(X: tf.Tensor, f: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        if inherits(model, GPModel, "predict_y"):  # then predict_f need not run again
            return computable(model.likelihood).predict_mean_and_var(X, *f)
        return model.predict_y(X)

    copied = [snapshot.predict_f(X.astype(float))]
    try:
        source = [model.predict_f(tf.constant(X))]
        if not has_row_levels(model.likelihood):  # which predicts no observation at a new row
            with suppress(NotImplementedError):  # as in a likelihood that is only for training
                copied.append(snapshot.predict_y(X.astype(float)))
                source.append(predict_y(tf.constant(X), source[0]))
    except ModularError:
        raise
    except (tf.errors.OpError, ShapeMismatchError, ValueError, TypeError) as error:
        raise UnsupportedModelError(
            f"This {name} cannot predict at new inputs, so a module of it could not be checked. "
            f"GPflow says: {error!s:.500}"
        ) from error
    for method, predicted, expected in zip(("predict_f", "predict_y"), copied, source):
        if gap := _disagreement(predicted, [np.asarray(part) for part in expected]):
            raise UnsupportedModelError(
                f"A module would not predict as this {name} does: in {method}, {gap}. Either the "
                "model, its kernel or its likelihood computes in a way of its own, or the model "
                "loses its digits, as on inputs far from 0. Then standardise them, and give freeze "
                "the x_scaler."
            )


def prove_rescaling(scaled: Snapshot, raw: Snapshot, x: Scaler, y: Scaler) -> None:
    """Refuse unless a model put into raw units predicts as it did, with the scalers undone."""
    X = _with_neighbours(x(probe_points(scaled)))
    # Where the functions are not in the targets' units, those have no scaler.
    functions = [o.functions.stop - o.functions.start for o in scaled.structure.outputs]
    columns = [o.family.as_predicted(np.zeros((1, 1))).shape[1] for o in scaled.structure.outputs]
    for method, widths in ("predict_f", functions), ("predict_y", columns):
        with suppress(NotImplementedError):
            mean, var = getattr(scaled, method)((X - x.offset) / x.scale)
            shift, gain = np.repeat(y.offset, widths), np.repeat(y.scale, widths)
            if gap := _disagreement(getattr(raw, method)(X), (shift + gain * mean, gain**2 * var)):
                raise UnsupportedModelError(
                    f"In raw units a module would not predict as this model does: in {method}, "
                    f"{gap}. Train the model on raw units."
                )


def _with_neighbours(X: Array) -> Array:
    """The points, then the same a few last digits further out, where only rounding differs."""
    return np.concatenate([X, X + 3 * np.spacing(X)])


def _disagreement(predicted: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """How two means and variances at `_with_neighbours` differ, if rounding cannot explain it."""
    size = np.sqrt(np.nanmax(np.abs(predicted[1]), 0) + np.nanvar(predicted[0], 0))
    for name, ours, theirs, power in zip(("means", "variances"), predicted, expected, (1, 2)):
        if ours.shape != theirs.shape:
            return f"the {name} have {ours.shape[1]} column(s), and not {theirs.shape[1]}"
        if not np.array_equal(np.isfinite(ours), finite := np.isfinite(theirs)):
            return f"only one of the two has finite {name}"
        ours, theirs = np.where(finite, ours, 0), np.where(finite, theirs, 0)
        unit = size**power
        rounding = np.abs(np.subtract(*np.split(theirs, 2))).max(0)
        slack = np.clip(_ROUNDINGS * rounding, _LEAST_SLACK * unit, _MOST_SLACK * unit)
        gap = np.abs(ours - theirs)
        if (gap > slack + _ROUNDINGS * np.spacing(np.abs(theirs).max(0))).any():
            return f"the {name} differ by up to {gap.max():.3g}"
    return None

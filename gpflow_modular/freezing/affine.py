"""Find out what a scaler does by running it, in the direction that made the model's data."""

from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..aliases import Array
from ..errors import ArgumentError
from ..evidence.rescale import Scaler

# A step so long that no offset rounds the slope that it measures.
_LONG_STEP = 2.0**100
# Scaled values, from well inside the data to far outside, where a scaler that clips shows it.
_PROBES = [0.027, -0.343, 0.9, 1024, -1024]
_TOLERANCE = 1e-4
# scikit-learn reads a time as a count of its column's ticks, and keeps no note of that. These are
# the counts of 1973 to 2128 in milliseconds, and the least count of a finer tick from 1973 on.
_MILLISECONDS = 1e11, 5e12
_FINER_TICKS = 1e14


class FittedScaler(Protocol):
    """Such as scikit-learn's `StandardScaler`, or a pipeline of affine steps."""

    def transform(self, X: Array | pd.DataFrame, /) -> ArrayLike: ...


# A fitted scaler, or `(offset, scale)`.
ScalerLike: TypeAlias = FittedScaler | tuple[ArrayLike, ArrayLike]


def read_scaler(scaler: ScalerLike | None, scaled: Array, what: str) -> Scaler:
    """From None, `(offset, scale)` or a fitted scaler. `scaled` has some rows that it made."""
    count = scaled.shape[1]
    if scaler is None:
        return Scaler.identity(count)
    try:
        if hasattr(scaler, "transform"):
            affine = _probed(scaler, scaled)
        else:
            offset, scale = (np.broadcast_to(np.ravel(a), count).astype(float) for a in scaler)
            affine = Scaler(offset, scale)
        if not (np.isfinite([affine.offset, affine.scale]).all() and (affine.scale > 0).all()):
            raise ValueError("the scale must be positive and finite")
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ArgumentError(
            f"{what} must be a fitted affine scikit-learn scaler, or (offset, scale), for "
            f"{count} column(s): {error}"
        ) from None
    if hasattr(scaler, "transform") and what == "x_scaler":
        _check_not_ticks(affine, affine(scaled))
    return affine


def _check_not_ticks(scaler: Scaler, raw: Array) -> None:
    low, high = _MILLISECONDS
    ticks = ((low < raw) & (raw < high)).all(0) | (np.abs(raw) > _FINER_TICKS).any(0)
    for column in np.flatnonzero(ticks)[:1]:
        raise ArgumentError(
            f"x_scaler gives column {scaler.names[column] if scaler.names else int(column)!r} "
            f"values near {scaler.offset[column]:.3g}, as a fit on times does, but a module "
            "takes times as Unix seconds. Pass x_scaler=(offset, scale): in seconds for a "
            "column of times, and as they are for a column of large numbers."
        )


def _probed(scaler: Any, scaled: Array) -> Scaler:
    count, names = scaled.shape[1], getattr(scaler, "feature_names_in_", None)
    width = getattr(scaler, "n_features_in_", count)

    def transform(raw: Array) -> Array:
        given = raw.copy() if names is None else pd.DataFrame(raw.copy(), columns=names)
        return np.asarray(scaler.transform(given), float)

    images = transform(np.concatenate([np.zeros((1, width)), _LONG_STEP * np.eye(width)]))
    slopes = (images[1:] - images[0]) / _LONG_STEP
    # A ColumnTransformer may drop columns, or change their order.
    sources = np.abs(slopes).argmax(0)
    if len(sources) != count:
        raise ValueError(f"it makes {len(sources)}")
    scale = 1 / slopes[sources, np.arange(count)]
    affine = Scaler(-images[0] * scale, scale)

    probes = np.concatenate([scaled, np.outer(_PROBES, 1 + np.arange(count) / count)])
    raw = np.ones((len(probes), width))
    raw[:, sources] = affine(probes)
    exact = (raw[:, sources] - affine.offset) / scale
    if not (np.isfinite(raw).all() and np.allclose(transform(raw), exact, 1e-9, _TOLERANCE)):
        raise ValueError("it does not just shift and scale each column")
    if len(set(sources)) < count:
        raise ValueError("it uses a column twice")
    if names is None:
        if sources.tolist() != list(range(width)):
            raise ValueError("it moves or drops columns that have no names. Fit it on a DataFrame")
        return affine
    after = None
    with suppress(AttributeError):  # not every step of a pipeline can name its columns
        after = tuple(map(str, scaler.get_feature_names_out()))
    return Scaler(affine.offset, scale, tuple(map(str, names[sources])), after)

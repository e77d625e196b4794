"""Open what `.save` wrote."""

from dataclasses import replace
from typing import Any

import numpy as np

from .files.container import PathLike, reading
from .models.meta import MetaGP
from .models.svgp import ModularSVGP
from .modules.frozen import FrozenModule, check_labels

_KINDS: dict[str, Any] = {"module": FrozenModule, "model": ModularSVGP, "meta": MetaGP}


def load(path: PathLike) -> Any:
    """The `FrozenModule`, `ModularSVGP` or `MetaGP` in a `.gpm` file.

    Raises `FileFormatError` if the file is damaged, too new or not ours, and
    `UnregisteredClassError` if it needs a class that you have not passed to `register`.
    """
    with reading(path) as (kind, record):
        model = _KINDS[kind].from_record(record)
        _try_out(model)
        return model


def _try_out(model: Any) -> None:
    """A checksum shows that a file is as it was written, but not that its parts fit together."""
    own = replace(model.snapshot())  # a copy, so that what it caches is let go
    check_labels(own)
    if not np.isfinite(own.predict_y(own.gp.values[own.structure.inducing[0]][:1])).all():
        raise ValueError("its predictions are not finite")

"""Open what `.save` wrote."""

from dataclasses import replace

import numpy as np

from ..aliases import PathLike
from ..evidence.module import FrozenModule, check_labels
from ..files import schema
from ..files.container import reading
from ..prediction.predictor import Predictor
from .meta import MetaGP
from .svgp import ModularSVGP


def load(path: PathLike) -> FrozenModule | ModularSVGP | MetaGP:
    """The `FrozenModule`, `ModularSVGP` or `MetaGP` in a `.gpm` file.

    Raises `FileFormatError` if the file is damaged, too new or not ours, and
    `UnregisteredClassError` if it needs a class that you have not passed to `register`.
    """
    with reading(path) as record:
        if isinstance(record, schema.ModuleRecord):
            model: FrozenModule | ModularSVGP = FrozenModule.from_record(record)
        else:
            model = (MetaGP if isinstance(record, schema.MetaRecord) else ModularSVGP).from_record(
                record
            )
        _try_out(model)
        return model


def _try_out(model: Predictor) -> None:
    """A checksum shows that a file is as it was written, but not that its parts fit together."""
    snapshot = replace(model.snapshot())  # a copy, so that what it caches is let go
    check_labels(snapshot)
    if not np.isfinite(
        snapshot.predict_y(
            np.append(snapshot.gp.Z[:1], np.ones((1, len(snapshot.structure.given))), 1)
        )
    ).all():
        raise ValueError("its predictions are not finite")

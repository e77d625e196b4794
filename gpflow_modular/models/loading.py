"""Open what `.save` wrote."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..aliases import PathLike
from ..evidence.module import FrozenModule, check_labels
from ..files import schema
from ..files.container import reading
from ..prediction.predictor import Predictor
from .meta import MetaGP
from .site import SitePredictor
from .svgp import ModularSVGP

_CLASSES: dict[type, Any] = {
    schema.ModuleRecord: FrozenModule,
    schema.ModelRecord: ModularSVGP,
    schema.MetaRecord: MetaGP,
    schema.PredictorRecord: SitePredictor,
}


def load(path: PathLike) -> FrozenModule | ModularSVGP | MetaGP | SitePredictor:
    """The `FrozenModule`, `ModularSVGP`, `MetaGP` or site's predictor in a `.gpm` file.

    Raises `FileFormatError` if the file is damaged, too new or not ours, and
    `UnregisteredClassError` if it needs a class that you have not passed to `register`.
    """
    with reading(path) as record:
        model = _CLASSES[type(record)].from_record(record)
        if isinstance(model, FrozenModule):
            model = _solved(model)
        elif isinstance(record, schema.MetaRecord):
            model = model.migrated(_solved, record.unsolved)
        _try_out(model)
        return model


def _solved(module: FrozenModule) -> FrozenModule:
    """A frozen meta-GP with the deviations of format version 2 is fitted again from its sites."""
    if len(module.source.deviations) == len(module.source.structure.deviations):
        return module
    return replace(module, source=MetaGP([module]).fit().snapshot())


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

"""Open what `.save` wrote."""

from typing import Any

from .files.container import PathLike, reading
from .models.meta import MetaGP
from .models.svgp import ModularSVGP
from .modules.frozen import FrozenModule

_KINDS: dict[str, Any] = {"module": FrozenModule, "model": ModularSVGP, "meta": MetaGP}


def load(path: PathLike) -> Any:
    """The `FrozenModule`, `ModularSVGP` or `MetaGP` in a `.gpm` file.

    Raises `FileFormatError` if the file is damaged, too new or not ours, and
    `UnregisteredClassError` if it needs a class that you have not passed to `register`.
    """
    with reading(path) as (kind, record):
        return _KINDS[kind].from_record(record)

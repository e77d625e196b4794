"""Progress bars for long runs."""

import sys
from typing import Any


def progress(what: str, unit: str, total: int | None = None, verbose: bool | None = None) -> Any:
    """A tqdm bar. By default it appears after two seconds, in a terminal or a notebook only."""
    if verbose is None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    from tqdm import tqdm

    hidden = not (watched if verbose is None else verbose)
    delay = 0 if verbose else 2
    return tqdm(desc=what, unit=unit, total=total, disable=hidden, delay=delay, leave=bool(verbose))

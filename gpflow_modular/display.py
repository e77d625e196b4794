"""What users see: short descriptions as text and as HTML, and progress bars."""

import sys
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


class Described:
    def _facts(self) -> Mapping[str, object]:
        raise NotImplementedError

    def __repr__(self) -> str:
        facts = ", ".join(f"{key}={value!r}" for key, value in self._facts().items())
        return f"{type(self).__name__}({facts})"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{key}</th>'
            f'<td style="text-align:left">{escape(_text(value))}</td></tr>'
            for key, value in self._facts().items()
        )
        return f"<table><caption><b>{escape(type(self).__name__)}</b></caption>{rows}</table>"


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({part})" for key, part in value.items())
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def progress(what: str, unit: str, total: int | None = None, verbose: bool | None = None) -> "tqdm":
    """A tqdm bar. By default it appears after two seconds, in a terminal or a notebook only."""
    if verbose is None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    from tqdm import tqdm

    hidden = not (watched if verbose is None else verbose)
    delay = 0 if verbose else 2
    return tqdm(desc=what, unit=unit, total=total, disable=hidden, delay=delay, leave=bool(verbose))

"""Short descriptions of modules and models, as text and as HTML."""

from html import escape
from typing import Any


class Described:
    def _facts(self) -> dict[str, Any]:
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


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({part})" for key, part in value.items())
    return ", ".join(value) if isinstance(value, tuple) else str(value)

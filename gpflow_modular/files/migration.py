"""Turn the record of a version-1 file into that of a version-2 file."""

from typing import Any

import numpy as np

Record = dict[str, Any]

# Version 1 kept only a risk's sentence. Each kind had a fixed ending, and names came before it.
_RISK_ENDINGS = {
    "where they may sit on a row": "borrowed_points",
    "sit on a row": "point_on_row",
    "for each": "few_rows",
    "have a leverage above 0.9": "leverage",
}


def from_version_1(kind: str, record: Record) -> Record:
    return {"module": _module, "model": _model, "meta": _meta}[kind](record)


def _module(record: Record) -> Record:
    # Its residuals were not kept. A module that stands for others did not learn its own noise.
    return record | {
        "risks": _risks(record["risks"]),
        "scatter": np.zeros((len(record["sites"]), 5)),
        "learned_noise": tuple(bool(rows) and not record["lineage"] for rows in record["rows"]),
        "source": record["source"] | {"deviations": ()},
    }


def _model(record: Record) -> Record:
    outputs, jitter, risks, checked = record["notes"]
    return record | {"notes": (outputs, jitter, _risks(risks), checked)}


def _meta(record: Record) -> Record:
    # It is the paper's model until it is fitted again, and its new rows are a module already.
    learned = {"may_deviate": True, "spreads": None, "by_rows": None, "new": 0, "levels": ()}
    learned |= {"fitted": True, "tainted": False}
    return _model(record) | learned | {"modules": tuple(map(_module, record["modules"]))}


def _risks(sentences: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    def kind_of(sentence: str) -> str:
        kinds = (kind for ending, kind in _RISK_ENDINGS.items() if sentence.endswith(ending))
        return next(kinds, "unchecked")

    return tuple((kind_of(sentence), sentence) for sentence in sentences)

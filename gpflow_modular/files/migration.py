"""Turn the record of a version-1 file into that of a version-2 file."""

from typing import Any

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
    return record | {"risks": _risks(record["risks"])}


def _model(record: Record) -> Record:
    outputs, jitter, risks, checked = record["notes"]
    return record | {"notes": (outputs, jitter, _risks(risks), checked)}


def _meta(record: Record) -> Record:
    return _model(record) | {"modules": tuple(map(_module, record["modules"]))}


def _risks(sentences: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    def kind_of(sentence: str) -> str:
        kinds = (kind for ending, kind in _RISK_ENDINGS.items() if sentence.endswith(ending))
        return next(kinds, "unchecked")

    return tuple((kind_of(sentence), sentence) for sentence in sentences)

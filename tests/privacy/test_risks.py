"""Risks are sentences with a kind, in memory and in files of every version."""

import json
import pickle
from pathlib import Path

import pytest

import gpflow_modular as gm
from gpflow_modular.privacy.risks import UNCHECKED, Risk, RiskKind, points_may_be_rows

# Written by release 0.1.0. One of its modules is named "sit on a row".
RISKY = Path(__file__).parents[1] / "fixtures" / "v1-risky-meta.gpm"


def test_a_version_1_file_keeps_its_risks_and_gains_their_kinds(tmp_path):
    old = gm.load(RISKY)
    old.save(tmp_path / "new.gpm", allow_disclosure=True)
    assert b'"format_version":"2"' in (tmp_path / "new.gpm").read_bytes()
    for meta in old, gm.load(tmp_path / "new.gpm"):
        risks = meta.disclosure_risks()
        assert risks[0] == "module 'exact': 4 inducing point(s) sit on a row"
        assert [risk.kind.value for risk in risks] == [
            *("point_on_row", "few_rows", "leverage", "unchecked", "borrowed_points"),
            *("few_rows", "leverage"),
        ]
        with pytest.raises(gm.DisclosureError, match="sit on a row"):
            meta.save(tmp_path / "refused.gpm")


def test_a_risk_is_still_text_and_keeps_its_kind_in_a_pickle():
    assert json.loads(json.dumps([UNCHECKED])) == ["; ".join([UNCHECKED])]
    copy = pickle.loads(pickle.dumps(UNCHECKED.within("north")))
    assert (copy, copy.kind) == (f"north: {UNCHECKED}", RiskKind.UNCHECKED)


def test_a_name_cannot_pass_for_a_risk():
    assert not points_may_be_rows([Risk(RiskKind.FEW_ROWS, "few").within("sit on a row")])
    assert points_may_be_rows([UNCHECKED.within("north")])

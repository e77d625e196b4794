"""The reasons for which a file could give back rows."""

from collections.abc import Iterable
from enum import Enum


class RiskKind(Enum):
    """What a reader could recover. The values are what files hold, so they never change."""

    POINT_ON_ROW = "point_on_row"
    FEW_ROWS = "few_rows"
    LEVERAGE = "leverage"
    DOMINANT_TARGET = "dominant_target"
    RARE_LEVEL = "rare_level"
    UNCHECKED = "unchecked"
    BORROWED_POINTS = "borrowed_points"


class Risk(str):
    """One reason, as a sentence for people, with a `kind` for programs."""

    kind: RiskKind

    def __new__(cls, kind: RiskKind | str, text: str) -> "Risk":
        risk = super().__new__(cls, text)
        risk.kind = RiskKind(kind)
        return risk

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Risk, (self.kind.value, str(self))

    def within(self, holder: str) -> "Risk":
        """The same risk, as a risk of whatever holds `holder`."""
        return Risk(self.kind, f"{holder}: {self}")


UNCHECKED = Risk(RiskKind.UNCHECKED, "it was made without its data at hand, so it is unchecked")
BORROWED = Risk(
    RiskKind.BORROWED_POINTS,
    "its inducing points come from another module, where they may sit on a row",
)


def points_may_be_rows(risks: Iterable[Risk]) -> bool:
    """Whether, given these risks, inducing points alone could give something away."""
    kinds = RiskKind.POINT_ON_ROW, RiskKind.BORROWED_POINTS, RiskKind.UNCHECKED
    return any(risk.kind in kinds for risk in risks)

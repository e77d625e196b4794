"""The kinds of row in the table of targets."""

from harness import duration, header, ratio, row, verdict


def heading():
    print(
        "Both sides are measured in this run, and training times include tracing. Our default\n"
        "modules carry weak priors and the baselines none, so a baseline's bound can be higher.\n"
    )
    header("Case", "Ours", "Against", "Ratio", "Accuracy, ours / against", "Target", "Verdict")


def race(case, ours, theirs, accuracy="", *, least=None, also=("", True)):
    """Seconds against a baseline's. `also` is a condition on accuracy, in words and as a truth."""
    words, accurate = also
    target = ", ".join(filter(None, [least and f"≥ {least:,}×", words]))
    met = verdict(accurate and theirs >= (least or 0) * ours) if target else ""
    row(case, duration(ours), duration(theirs), ratio(theirs / ours), accuracy, target, met)


def growth(case, large, small, most, accuracy=""):
    met = verdict(large <= most * small)
    row(case, duration(large), duration(small), ratio(large / small), accuracy, f"≤ {most}×", met)


def limit(case, ours, against, target, met):
    row(case, ours, against, "", "", target, verdict(met))


def skipped(case, reason):
    row(case, "", "", "", "", "", f"not run: {reason}")

"""Run the tutorials, or those named on the command line, and save the figure of each."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent

if __name__ == "__main__":
    plt.switch_backend("agg")
    for tutorial in map(Path, sys.argv[1:] or sorted(HERE.glob("[0-9]*.py"))):
        runpy.run_path(str(tutorial))
        plt.savefig(HERE / "figures" / f"{tutorial.stem}.png", dpi=100)
        plt.close("all")

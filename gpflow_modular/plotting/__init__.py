"""Plots of models and reports. Each draws on `ax`, or on new axes, and returns the axes.

Matplotlib is the extra `plot`, and is imported only when something is drawn.
"""

from .effects import plot_effect
from .fits import plot_fit, plot_map
from .sites import plot_correlation, plot_report, plot_sites

__all__ = ["plot_correlation", "plot_effect", "plot_fit", "plot_map", "plot_report", "plot_sites"]

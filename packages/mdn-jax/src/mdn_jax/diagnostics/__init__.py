"""Whether a posterior can be trusted, judged on B simulated pairs (θ*, x) with n draws for each."""

from mdn_jax.diagnostics.assessment import Assessment, assess
from mdn_jax.diagnostics.plots import plot_corner, plot_coverage, plot_ranks
from mdn_jax.diagnostics.statistics import c2st, coverage, sbc_ranks, tarp

__all__ = [
    "Assessment",
    "assess",
    "c2st",
    "coverage",
    "plot_corner",
    "plot_coverage",
    "plot_ranks",
    "sbc_ranks",
    "tarp",
]

"""The config keys of the diffusion and its solvers."""

from dataclasses import dataclass
from typing import Any, Literal

from trainkeel.config import at_least, require, within

SDEType = Literal["vpsde", "sub_vpsde", "geometric_sde", "vesde"]
Mode = Literal[
    "ll_uniform", "ll_iw", "drop_sigma2t_uniform", "drop_sigma2t_iw", "drop_all_uniform", "drop_all_iw", "rescale_iw"
]
QMode = Literal["reweight_p_samples", "ll_uniform", "ll_iw"]
Solver = Literal["dopri5", "rk4", "heun2", "midpoint", "euler"]
SOLVER_KEYS = ("tol", "ode_eps", "steps", "max_evaluations", "solver")
ADAPTIVE = "dopri5 chooses its own; also set a solver with fixed steps, such as rk4"


@dataclass(frozen=True, kw_only=True)
class SDEConfig:
    """The forward diffusion of the latents."""

    sde_type: SDEType = "vpsde"  # The kind of SDE.
    beta_start: float = 0.1  # β(0) of vpsde and sub_vpsde.
    beta_end: float = 20.0  # β(1) of vpsde and sub_vpsde.
    sigma2_min: float = 3e-5  # The smallest variance of geometric_sde and vesde.
    # The largest variance of geometric_sde and vesde. auto is 0.999, or for vesde the largest squared distance among up
    # to 4,096 latents.
    sigma2_max: float | Literal["auto"] = "auto"
    # The variance at t = 0. auto is 0 for vpsde and sub_vpsde, and sigma2_min for the others.
    sigma2_0: float | Literal["auto"] = "auto"


@dataclass(frozen=True, kw_only=True)
class SolverConfig:
    """The keys that sampling and likelihoods share."""

    tol: float = within(1e-5, 1e-12, 1)  # The relative and absolute tolerance of dopri5.
    ode_eps: float = within(1e-5, 0, 0.5)  # The time closest to 0 that the ODE reaches.
    # The number of steps of a solver other than dopri5. null means 50, or 10 for unipc and 1000 for ancestral.
    steps: int | None = within(None, 1, 100_000)
    max_evaluations: int = at_least(10_000, 1)  # dopri5 stops with an error after this many network evaluations.


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(SolverConfig):
    """How samples are drawn from the prior."""

    tol: float = within(1e-3, 1e-12, 1)
    # A solver of the probability-flow ODE, or ancestral sampling. Only dopri5 chooses its own steps. unipc is a
    # multistep solver with one evaluation per step.
    solver: Solver | Literal["unipc", "ancestral"] = "dopri5"
    # The scale of guidance, away from the null condition or from the weaker prior of --guide. 1 is no guidance.
    guidance: float = at_least(1.0, 0)
    temperature: float = at_least(1.0, 0)  # A factor on all noise, including that of the finer latent groups.
    variance: Literal["beta", "posterior"] = "beta"  # The variance of the noise in an ancestral step.
    batch_statistics: bool = False  # Whether the decoder's BatchNorm uses the statistics of each batch of samples.

    def __post_init__(self) -> None:
        require(self.steps is None or self.solver != "dopri5", "steps", ADAPTIVE)
        require(self.variance == "beta" or self.solver == "ancestral", "variance", "only the ancestral solver has one")


@dataclass(frozen=True, kw_only=True)
class LikelihoodConfig(SolverConfig):
    """How likelihoods are computed."""

    solver: Solver = "dopri5"  # The solver of the probability-flow ODE. Only dopri5 chooses its own steps.
    # Whether the Jacobian's trace is estimated from random probes or computed exactly.
    trace: Literal["hutchinson", "exact"] = "hutchinson"
    # The number of Hutchinson probes. Two or more also give the trace's standard error.
    probes: int = within(1, 1, 1024)
    draws: int = within(5, 1, 100_000)  # K, the number of draws from each image's posterior.

    def __post_init__(self) -> None:
        require(self.steps is None or self.solver != "dopri5", "steps", ADAPTIVE)
        require(self.trace == "hutchinson" or self.probes == 1, "probes", "the exact trace uses none")


def ode_options(config: SamplingConfig | LikelihoodConfig) -> dict[str, Any]:
    """Return the solver's keys as arguments for `ode_sample` or `ode_nll`."""
    return {key: getattr(config, key) for key in SOLVER_KEYS if getattr(config, key) is not None}

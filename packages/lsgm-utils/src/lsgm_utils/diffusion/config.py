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
ADAPTIVE = "dopri5 chooses its own; also set a solver with fixed steps, such as rk4"


@dataclass(frozen=True, kw_only=True)
class SDEConfig:
    sde_type: SDEType = "vpsde"  # The forward process.
    beta_start: float = 0.1  # β(0) of vpsde and sub_vpsde.
    beta_end: float = 20.0  # β(1) of vpsde and sub_vpsde.
    sigma2_min: float = 3e-5  # The least variance of geometric_sde and vesde.
    # Their largest. auto: 0.999, or for vesde the largest squared distance among up to 4,096 latents.
    sigma2_max: float | Literal["auto"] = "auto"
    # The variance at t = 0. auto: 0 for vpsde and sub_vpsde, else sigma2_min.
    sigma2_0: float | Literal["auto"] = "auto"


@dataclass(frozen=True, kw_only=True)
class SolverConfig:
    tol: float = within(1e-5, 1e-12, 1)  # The relative and absolute tolerance of dopri5.
    ode_eps: float = within(1e-5, 0, 0.5)  # The time at which the ODE starts or ends.
    steps: int | None = within(None, 1, 100_000)  # Of a solver other than dopri5. null: 50, or 1000 for ancestral.
    max_evaluations: int = at_least(10_000, 1)  # dopri5 stops with an error after so many.

    def ode_options(self) -> dict[str, Any]:
        options = {"tol": self.tol, "ode_eps": self.ode_eps, "max_evaluations": self.max_evaluations}
        return options | ({"steps": self.steps} if self.steps else {})


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(SolverConfig):
    tol: float = within(1e-3, 1e-12, 1)
    # Of the probability-flow ODE, or ancestral steps. Only dopri5 chooses its own steps.
    solver: Solver | Literal["ancestral"] = "dopri5"
    temperature: float = at_least(1.0, 0)  # Scales all noise, that of finer groups too.
    variance: Literal["beta", "posterior"] = "beta"  # Of an ancestral step.
    batch_statistics: bool = False  # BatchNorm in the decoder uses the statistics of each batch of samples.

    def __post_init__(self) -> None:
        require(self.steps is None or self.solver != "dopri5", "steps", ADAPTIVE)
        require(self.variance == "beta" or self.solver == "ancestral", "variance", "only the ancestral solver has one")


@dataclass(frozen=True, kw_only=True)
class LikelihoodConfig(SolverConfig):
    solver: Solver = "dopri5"  # Of the probability-flow ODE. Only dopri5 chooses its own steps.
    trace: Literal["hutchinson", "exact"] = "hutchinson"  # Of the Jacobian: estimated from random probes, or exact.
    probes: int = within(1, 1, 1024)  # For hutchinson. Two or more also give the trace's standard error.
    draws: int = within(5, 1, 100_000)  # K: draws from each image's posterior.

    def __post_init__(self) -> None:
        require(self.steps is None or self.solver != "dopri5", "steps", ADAPTIVE)
        require(self.trace == "hutchinson" or self.probes == 1, "probes", "the exact trace uses none")

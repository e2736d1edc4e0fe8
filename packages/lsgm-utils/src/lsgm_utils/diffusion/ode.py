"""Samples and likelihoods from the probability-flow ODE, dz/dt = f·z + g²·ε̂/(2σ) (Song et al., 2021)."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torchdiffeq import odeint

from lsgm_utils.diffusion.config import Solver
from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.diffusion.trace import exact_trace, require_traceable, trace_df_dx_hutchinson
from lsgm_utils.probability.tensors import sample_rademacher_like, sum_rows
from trainkeel.errors import RunError, UserError
from trainkeel.torch import exact_float32

State = tuple[Tensor, ...]


class SolverError(RunError):
    """The ODE could not be solved to its end. The message says at which time it failed, and what may help."""


class Sampled(NamedTuple):
    """Sampled latents and what they cost."""

    z: Tensor
    nfe: int  # The number of network evaluations.


class Likelihood(NamedTuple):
    """The negative log-density of latents and what it cost."""

    nll: Tensor  # −log p(z) in nats, [B].
    nfe: int
    # The error that the probes leave in `nll`, [B]. It is 0 for the exact trace, and None for a single probe.
    standard_error: Tensor | None


def ode_sample(
    eps_fn: EpsFn,
    sde: SDE,
    z1: Tensor,
    *,
    ode_eps: float = 1e-5,
    tol: float = 1e-5,
    solver: Solver = "dopri5",
    steps: int = 50,
    max_evaluations: int = 10_000,
) -> Sampled:
    """Sample latents by solving the probability-flow ODE from t = 1 down to `ode_eps`.

    Args:
        eps_fn: A function from z_t [B, ...] and t [B] to the predicted noise.
        sde: The diffusion.
        z1: The state at t = 1, [B, ...].
        ode_eps: The time at which to stop.
        tol: The relative and absolute tolerance of dopri5.
        solver: "dopri5", which adapts its steps, or one of "rk4", "heun2", "midpoint" and "euler".
        steps: The number of steps of a solver other than dopri5.
        max_evaluations: The number of network evaluations after which dopri5 gives up.

    Returns:
        The latents `z`, and the number of network evaluations `nfe`.

    Raises:
        SolverError: If the solver gives up, or meets values that are not finite.
        UserError: If a setting is invalid.
    """

    def slope(t: Tensor, state: State) -> State:
        return (_velocity(eps_fn, sde, state[0], t),)

    (z,), nfe = _solve(slope, (z1,), sde, ode_eps, tol, solver, steps, max_evaluations, backwards=True)
    return Sampled(z, nfe)


def ode_nll(
    eps_fn: EpsFn,
    sde: SDE,
    z: Tensor,
    *,
    ode_eps: float = 1e-5,
    tol: float = 1e-5,
    trace: Literal["hutchinson", "exact"] = "hutchinson",
    probes: int | Tensor = 1,
    solver: Solver = "dopri5",
    steps: int = 50,
    max_evaluations: int = 10_000,
) -> Likelihood:
    """Compute the negative log-density of latents under the ODE that `ode_sample` solves.

    Args:
        eps_fn: A function from z_t [B, ...] and t [B] to the predicted noise.
        sde: The diffusion.
        z: The latents, [B, ...].
        ode_eps: The time at which to start.
        tol: The relative and absolute tolerance of dopri5.
        trace: Whether to estimate the Jacobian's trace from probes, or to compute it exactly.
        probes: The number of Rademacher probes, or the probes themselves, [P, B, ...]. They stay fixed during the
            solve. The estimate is still unbiased, and the solver sees a smooth function, on which it needs far fewer
            steps than if they were redrawn.
        solver: "dopri5", which adapts its steps, or one of "rk4", "heun2", "midpoint" and "euler".
        steps: The number of steps of a solver other than dopri5.
        max_evaluations: The number of network evaluations after which dopri5 gives up.

    Returns:
        `nll` in nats [B], the number of network evaluations `nfe`, and the `standard_error` [B] that the probes leave.

    Raises:
        SolverError: If the solver gives up, or meets values that are not finite.
        UserError: If a setting is invalid, or the latents are too large for the exact trace.

    Example:
        With the exact noise predictor of N(0, 1), the result is that density's.

        >>> from lsgm_utils import make_sde
        >>> sde = make_sde("vpsde")
        >>> ode_nll(lambda z, t: sde.var(t).sqrt()[:, None] * z, sde, torch.zeros(1, 2)).nll
        tensor([1.8379])
    """
    require_traceable(trace, z.shape[1:].numel())
    if isinstance(probes, int):
        probes = sample_rademacher_like(z.new_empty(max(probes, 0) if trace == "hutchinson" else 1, *z.shape))
    if not len(probes) or probes.shape[1:] != z.shape:
        raise UserError(f"expected at least one probe of the shape {list(z.shape)}, got {list(probes.shape)}")
    vectors = probes.to(z).unbind() if trace == "hutchinson" else ()

    def slope(t: Tensor, state: State) -> State:
        with torch.enable_grad():
            z = state[0].detach().requires_grad_()
            # The trace is taken of the whole velocity. Near N(0, 1) its two terms cancel, which float32 can resolve
            # element by element but not after they have been summed.
            dz = _velocity(eps_fn, sde, z, t)
            traces = [trace_df_dx_hutchinson(dz, z, vector) for vector in vectors] or [exact_trace(dz, z)]
        return dz.detach(), torch.stack(traces)

    start = z, z.new_zeros(max(len(vectors), 1), len(z))
    (z1, divergence), nfe = _solve(slope, start, sde, ode_eps, tol, solver, steps, max_evaluations, backwards=False)
    nll = -sum_rows(sde.end_log_p(z1)) - divergence.mean(0)
    if len(vectors) > 1:
        return Likelihood(nll, nfe, divergence.std(0) / len(vectors) ** 0.5)
    return Likelihood(nll, nfe, None if vectors else torch.zeros_like(nll))


def _velocity(eps_fn: EpsFn, sde: SDE, z: Tensor, t: Tensor) -> Tensor:
    """Return dz/dt at the scalar time t."""
    return sde.f(t) * z + sde.g2(t) / (2 * sde.var(t).sqrt()) * eps_fn(z, t.expand(len(z)))


def _solve(
    slope: Callable[[Tensor, State], State],
    state: State,
    sde: SDE,
    ode_eps: float,
    tol: float,
    solver: str,
    steps: int,
    max_evaluations: int,
    backwards: bool,
) -> tuple[State, int]:
    """Integrate `slope` from `ode_eps` to 1, or `backwards`. Return the final state and the number of evaluations."""
    if not 0 <= ode_eps < 1 or ode_eps == sde.sigma2_0 == 0:
        raise UserError(f"ode_eps must be below 1, and above 0 unless sigma2_0 is; got {ode_eps}")
    if solver not in get_args(Solver) or tol <= 0 or steps < 1:
        expected = f"a solver of {', '.join(get_args(Solver))}, tol > 0 and steps ≥ 1"
        raise UserError(f"expected {expected}; got {solver}, {tol} and {steps}")
    z, adaptive = state[0], solver == "dopri5"
    # Where σ grows like √t from 0, the slope is infinite at t = 0 but smooth in s = √t, so the solver moves along s.
    power = 2 if sde.sde_type == "vpsde" and sde.sigma2_0 < 1e-3 else 1
    ends = [ode_eps ** (1 / power), 1.0][:: -1 if backwards else 1]
    span = torch.tensor(ends, dtype=z.dtype, device=z.device)
    nfe, reached = 0, span[0] ** power  # `reached` is the time of the latest evaluation.

    def failure(cause: str) -> SolverError:
        advice = "raise tol, ode_eps or max_evaluations, or take fixed steps with solver=rk4"
        return SolverError(f"the ODE solver {cause} at t = {float(reached):.3g}; {advice}")

    def function(s: Tensor, state: State) -> State:
        nonlocal nfe, reached
        if adaptive and nfe == max_evaluations:
            raise failure(f"reached its cap of {max_evaluations} evaluations")
        nfe += 1
        reached = (s**power).clamp(ode_eps, 1)
        return tuple(power * s ** (power - 1) * part for part in slope(reached, state))

    grid = torch.lerp(span[0], span[1], torch.linspace(0, 1, steps + 1, dtype=z.dtype, device=z.device))
    options: dict[str, Any] = {"grid_constructor": lambda *_: grid}
    if adaptive:  # By default dopri5 evaluates past the end of the span, and interpolates back.
        options = {"step_t": span[1:], "first_step": abs(ends[1] - ends[0]) / 100, "dtype": z.dtype}
    try:
        with torch.no_grad(), exact_float32(z.device):
            solution = odeint(function, state, span, rtol=tol, atol=tol, method=solver, options=options)
    except AssertionError as error:  # torchdiffeq reports its failures through assertions.
        if not str(error).startswith(("underflow in dt", "non-finite values")):
            raise
        raise failure("met a value that is not finite, or a step that underflows,") from error
    if not all(part[-1].isfinite().all() for part in solution):
        raise SolverError(f"the ODE's solution is not finite after {nfe} evaluations; take more steps")
    return tuple(part[-1] for part in solution), nfe

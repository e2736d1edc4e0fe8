"""The probability-flow ODE dz/dt = f·z + g²·ε̂/(2σ) (Song et al., 2021): samples and likelihoods, on the device."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torchdiffeq import odeint

from lsgm_utils.diffusion.config import Solver
from lsgm_utils.diffusion.objectives import EpsFn
from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.diffusion.trace import MAX_EXACT_SIZE, exact_trace, trace_df_dx_hutchinson
from lsgm_utils.probability.tensors import sample_rademacher_like, sum_rows
from trainkeel.errors import RunError, UserError
from trainkeel.torch import exact_float32

State = tuple[Tensor, ...]


class SolverError(RunError):
    """The ODE could not be followed to its end. The message says at which t, and what may help."""


class Sampled(NamedTuple):
    z: Tensor
    nfe: int  # Evaluations of the network.


class Likelihood(NamedTuple):
    nll: Tensor  # −log p(z) in nats, [B].
    nfe: int
    standard_error: Tensor | None  # Of `nll` from the probes, [B]: 0 for the exact trace, None for a single probe.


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
    """Follow the state `z1`, [B, ...], from t = 1 down to `ode_eps`.

    Args:
        solver: `dopri5` adapts its steps to `tol`, and fails after `max_evaluations`. The others take `steps` steps.
    """

    def slope(t: Tensor, state: State) -> State:
        (z,) = state
        return (sde.f(t) * z + _gain(sde, t) * eps_fn(z, t.expand(len(z))),)

    (z,), nfe = _solve(slope, (z1,), sde, ode_eps, True, tol, solver, steps, max_evaluations)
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
    """−log p(z) of latents [B, ...] under the ODE that `ode_sample` follows.

    Args:
        probes: How many Rademacher vectors estimate the trace, or those vectors, [P, B, ...]. They stay fixed during
            the solve, so the solver sees a smooth function; the estimate is unbiased.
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
            # The trace of the sum: near N(0, 1) its two terms cancel, which float32 resolves only element by element.
            dz = sde.f(t) * z + _gain(sde, t) * eps_fn(z, t.expand(len(z)))
            traces = [trace_df_dx_hutchinson(dz, z, vector) for vector in vectors] or [exact_trace(dz, z)]
        return dz.detach(), torch.stack(traces)

    start = z, z.new_zeros(max(len(vectors), 1), len(z))
    (z1, divergence), nfe = _solve(slope, start, sde, ode_eps, False, tol, solver, steps, max_evaluations)
    nll = -sum_rows(sde.end_log_p(z1)) - divergence.mean(0)
    if len(vectors) > 1:
        return Likelihood(nll, nfe, divergence.std(0) / len(vectors) ** 0.5)
    return Likelihood(nll, nfe, None if vectors else torch.zeros_like(nll))


def require_traceable(trace: str, size: int, key: str = "trace") -> None:
    if trace not in ("hutchinson", "exact"):
        raise UserError(f"{key} must be hutchinson or exact, got {trace!r}")
    if trace == "exact" and size > MAX_EXACT_SIZE:
        raise UserError(f"{key}=exact is limited to {MAX_EXACT_SIZE:,} latent elements, not {size:,}; use probes")


def _gain(sde: SDE, t: Tensor) -> Tensor:
    return sde.g2(t) / (2 * sde.var(t).sqrt())


def _solve(
    slope: Callable[[Tensor, State], State],
    state: State,
    sde: SDE,
    ode_eps: float,
    backwards: bool,
    tol: float,
    solver: str,
    steps: int,
    max_evaluations: int,
) -> tuple[State, int]:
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
    nfe, reached = 0, span[0] ** power

    def failure(cause: str) -> SolverError:
        advice = "raise tol, ode_eps or max_evaluations, or take fixed steps with solver=rk4"
        return SolverError(f"the ODE solver {cause} at t = {float(reached):.3g}; {advice}")

    def function(s: Tensor, state: State) -> State:
        nonlocal nfe, reached
        if adaptive and nfe == max_evaluations:
            raise failure(f"reached its cap of {max_evaluations} evaluations")
        nfe, reached = nfe + 1, (s**power).clamp(ode_eps, 1)
        return tuple(power * s ** (power - 1) * part for part in slope(reached, state))

    options: dict[str, Any] = {"grid_constructor": lambda *_: _grid(span, steps)}
    if adaptive:  # Left alone, it would probe and step past the end, and interpolate back.
        options = {"step_t": span[1:], "first_step": abs(ends[1] - ends[0]) / 100, "dtype": z.dtype}
    try:
        with torch.no_grad(), exact_float32(z.device):
            solution = odeint(function, state, span, rtol=tol, atol=tol, method=solver, options=options)
    except AssertionError as error:
        if not str(error).startswith(("underflow in dt", "non-finite values")):
            raise
        raise failure("met a value that is not finite, or a step that underflows,") from error
    if not all(part[-1].isfinite().all() for part in solution):
        raise SolverError(f"the ODE's solution is not finite after {nfe} evaluations; take more steps")
    return tuple(part[-1] for part in solution), nfe


def _grid(span: Tensor, steps: int) -> Tensor:
    return torch.lerp(span[0], span[1], torch.linspace(0, 1, steps + 1, dtype=span.dtype, device=span.device))

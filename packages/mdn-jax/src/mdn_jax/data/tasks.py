"""A prior with a simulator, and how their rows are drawn."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.floats import as_floats, masked_floats
from mdn_jax.data.priors import Prior, is_declared
from mdn_jax.data.rows import Rows, as_rows, concatenate_rows, plain_rows, stack_rows, take, values_of
from mdn_jax.data.supports import Supports, default_names
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed, seeded


class Outcome(NamedTuple):
    """The result of simulating one row. If the simulator failed, x is None and `error` says why."""

    theta: NDArray[np.float64]
    x: Any
    error: str | None = None


@dataclass(frozen=True)
class Task:
    """A prior and a simulator, whose parameters are to be inferred.

    Both get a NumPy generator `rng` that depends only on the seed and the row. The global generators of NumPy and
    Python are seeded as well.

    Args:
        prior: `prior(rng)` returns θ, [d]. Or independent distributions of SciPy or NumPyro, in a list or by the
            parameters' names, which also give the `support` and the `log_prior`. In that mapping, a list of labels is
            a categorical parameter whose values are equally likely.
        simulator: `simulator(rng, theta)` returns x, as [p], or as [n, p] or `Rows` with any n. In a NumPy masked
            array, a row that is hidden as a whole does not count, and any other hidden entry is a missing value.
        parameters: The names of the parameters.
        support: For each parameter, in order or by name: (low, high), `real`, `positive`, `unit`, `count` or
            `{"categories": labels}`. The simulator gets a category as its number, from 0.
        observations: The names of the columns of x.
        summary: How to read an x with rows: `set`, `sequence` or `flat`.
        batched: If true, `prior(rng, n)` returns [n, d] and `simulator(rng, thetas)` returns [n, ...]. They are
            then seeded by chunk.
        backend: With `jax`, `rng` is a key, and functions of one row are vmapped and compiled.
        log_prior: Maps θ [n, d] to its log density [n], which `eval` reports beside the posterior's.
        reference: `reference(rng, x, n)` returns draws [n, d] from the exact posterior, for C2ST.

    Raises:
        UserError: If the backend is unknown, or the prior is neither a function nor distributions.

    Example:
        >>> from mdn_jax import draw_simulations
        >>> task = Task(lambda rng: rng.random(), lambda rng, theta: rng.normal(theta, 1, 3), ["mean"], ["unit"])
        >>> draw_simulations(task, 10).x.shape
        (10, 3)
    """

    prior: Any
    simulator: Callable[..., Any]
    parameters: Sequence[str] = ()
    support: Supports = None
    observations: Sequence[str] = ()
    summary: Literal["set", "sequence", "flat"] | None = None
    batched: bool = False
    backend: Literal["numpy", "jax"] = "numpy"
    log_prior: Callable[[Any], Any] | None = field(default=None, repr=False)
    reference: Callable[[np.random.Generator, Any, int], Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.backend not in ("numpy", "jax"):
            raise UserError(f"a task's backend is numpy or jax, not {self.backend!r}")
        own = vars(self)  # The class is frozen for its users only.
        earlier = getattr(self.log_prior, "__self__", None)
        if isinstance(earlier, Prior) and earlier is not self.prior:  # `dataclasses.replace` has changed the prior.
            own["log_prior"], own["support"] = None, None if self.support is earlier.supports else self.support
            own["parameters"] = () if self.parameters is earlier.names else self.parameters
        if is_declared(self.prior):
            prior = Prior(self.prior)
            names, support = self.parameters or prior.names, self.support or prior.supports
            if isinstance(support, Mapping):  # It may name only some of the parameters.
                derived = zip(names or default_names(len(prior.supports)), prior.supports, strict=False)
                support = dict(derived) | dict(support)
            own.update(prior=prior, parameters=names, support=support, log_prior=self.log_prior or prior.log_prob)

    def __getstate__(self) -> Mapping[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def run(self, seed: int, size: int, rows: range, simulate: bool = True) -> list[Outcome]:
        """Simulate `rows`, which lie within one chunk of `size` rows. Without `simulate`, only draw their θ."""
        start = rows.start - rows.start % size
        places = [row - start for row in rows]
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for a command's result.
            if self.batched:
                # The whole chunk is simulated, so that a row does not depend on how many were asked for.
                thetas = self._draw_chunk(seed, start, size)
                if simulate and (whole := self._outcome(thetas, seed, "chunk", start)).error is None:
                    return _unstack(thetas, whole.x, places)
                chosen = [thetas[place] for place in places]
            elif self.backend == "jax" and simulate:
                thetas, xs = self._run_compiled(derive_seed(seed, "row") % 2**31, np.arange(start, start + size))
                return _unstack(as_floats(thetas, "θ").reshape(size, -1), _to_numpy(xs), places)
            else:
                chosen = [self._draw_row(seed, row) for row in rows]
            if not simulate:
                return [Outcome(theta, None, "not simulated") for theta in chosen]
            return [self.run_alone(theta, seed, row) for theta, row in zip(chosen, rows, strict=True)]

    def run_alone(self, theta: NDArray[np.float64], seed: int, row: int) -> Outcome:
        """Simulate one row in a call of its own, so that a failure is that row's alone."""
        if not self.batched:
            return self._outcome(theta, seed, "row", row)
        found = self._outcome(theta[None], seed, "row", row)
        return Outcome(theta, None, found.error) if found.error else _unstack(theta[None], found.x, [0])[0]

    def _draw_chunk(self, seed: int, start: int, size: int) -> NDArray[np.float64]:
        thetas = self._theta(seed, "chunk", start, size)
        if len(thetas) != size:
            raise UserError(f"a batched prior must return [n, d]; for n = {size} it gave {thetas.shape}")
        return thetas

    def _draw_row(self, seed: int, row: int) -> NDArray[np.float64]:
        return np.asarray(self._theta(seed, "row", row)[0])

    def _theta(self, seed: int, unit: str, index: int, *size: int) -> NDArray[np.float64]:
        """Draw θ [rows, d] for the row or the chunk (the `unit`) at `index`."""
        try:
            theta = as_floats(self._call(self.prior, derive_seed(seed, "prior", unit, index), *size), "θ")
        except Exception as error:
            call = "prior(rng, n)" if size else "prior(rng)"
            raise UserError(f"the task's {call} failed: {type(error).__name__}: {error}") from error
        return theta.reshape(len(theta) if size and theta.ndim else 1, -1)

    def _outcome(self, theta: NDArray[np.float64], seed: int, unit: str, index: int) -> Outcome:
        try:
            x = self._call(self.simulator, derive_seed(seed, "simulator", unit, index), theta.copy())
            x = None if x is None else _to_numpy(x)
            # A bare NaN is a common way to report a failure, whatever the shape of a success.
            if x is None or (values_of(x).ndim == 0 and not np.isfinite(x)):
                return Outcome(theta, None, f"the simulator returned {x}")
            return Outcome(theta, x)
        except (Exception, SystemExit) as error:
            return Outcome(theta, None, f"{type(error).__name__}: {error}"[:500])

    def _call(self, function: Callable[..., Any], seed: int, *args: Any) -> Any:
        if self.backend == "jax":
            import jax

            return function(jax.random.fold_in(jax.random.key(seed % 2**31), seed >> 32), *args)
        with seeded(seed):
            return function(np.random.default_rng(seed), *args)

    def _run_compiled(self, seed: int, rows: NDArray[Any]) -> Any:
        try:
            return self._compiled(seed, rows)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UserError(f"the task cannot be vmapped and compiled, as backend=jax needs: {cause}") from error

    @cached_property
    def _compiled(self) -> Callable[[int, Any], Any]:
        import jax

        def one(seed: Any, row: Any) -> tuple[Any, Any]:
            prior_key, simulator_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), row))
            theta = self.prior(prior_key)
            return theta, self.simulator(simulator_key, theta)

        return jax.jit(jax.vmap(one, (None, 0)))


def _to_numpy(x: Any) -> Any:
    """Convert a simulator's result. A masked array stays one until `stack_observations` knows whether x has rows."""
    values = masked_floats(values_of(x), "x")
    return plain_rows(x)._replace(values=values) if isinstance(x, Rows) else values


def _unstack(thetas: NDArray[np.float64], xs: Any, rows: Sequence[int]) -> list[Outcome]:
    """Return the outcomes of some rows of a batch."""
    shape = values_of(xs).shape
    if shape[:1] != (len(thetas),):
        raise UserError(f"a batched simulator must return one x per θ; for {len(thetas)} it gave shape {shape}")
    if isinstance(xs, Rows):
        xs = Rows(xs.values, *(None if part is None else np.broadcast_to(part, shape[:2]) for part in xs[1:]))
    return [Outcome(thetas[row], take(xs, row)) for row in rows]


def stack_observations(xs: Sequence[Any], summary: str | None) -> Any:
    """Return one array [N, ...], or `Rows` where there are masks, times or different lengths."""
    if summary in ("set", "sequence"):  # A plain vector then means rows of one number.
        xs = [x._replace(values=x.values[:, None]) if x.values.ndim == 1 else x for x in map(as_rows, xs)]
    xs = [_without_masked_arrays(x, summary) for x in xs]
    shape = common_shape(xs, "the simulator returned", batch_axes=0)
    return stack_rows(xs) if shape is None else np.stack(xs).reshape(len(xs), *(shape or (1,)))


def concatenate_observations(batches: Sequence[Any], subject: str) -> Any:
    """Join batches of observations into one array, or into `Rows` if their numbers of rows differ."""
    if common_shape(batches, subject, batch_axes=1) is None:
        return concatenate_rows([as_rows(x) for x in batches])
    return np.concatenate(batches)


def common_shape(xs: Sequence[Any], subject: str, batch_axes: int) -> tuple[int, ...] | None:
    """Return the shape that all observations have, or None if they must be joined as `Rows`."""
    shapes: list[tuple[int, ...]] = sorted({values_of(x).shape[batch_axes:] for x in xs})
    if len(shapes) == 1 and not any(isinstance(x, Rows) for x in xs):
        return shapes[0]
    if any(len(shape) != 2 or shape[1] != shapes[0][-1] for shape in shapes):
        raise UserError(f"{subject} shapes {shapes[0]} and {shapes[-1]}; only n in [n, p] may vary")
    return None


def _without_masked_arrays(x: Any, summary: str | None) -> Any:
    if not isinstance(x, np.ma.MaskedArray):  # `stack_rows` deals with one that is inside `Rows`.
        return x
    rows = plain_rows(x)
    return rows if x.ndim == 2 and rows.mask is not None and summary != "flat" else rows.values

"""Simulating θ that were chosen beforehand, as rounds and predictive checks do, and the file that holds a round's."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.floats import as_floats
from mdn_jax.data.priors import Prior
from mdn_jax.data.tasks import Outcome, Task
from trainkeel.errors import UserError
from trainkeel.io import atomic_file, read_npz
from trainkeel.seeding import derive_seed, seeded

FILE, VERSION = "proposals.npz", 1
# After the first round the file also has the region that the θ were drawn in, and the observation that it is for.
OPTIONAL = ("log_weights", "means", "whiteners", "threshold", "mass", "observation")


@dataclass(frozen=True)
class Proposed(Task):
    """A task whose row i has the parameters `thetas[i]` in place of a draw from the prior."""

    thetas: NDArray[np.float64] = field(kw_only=True, repr=False)

    def run(self, seed: int, size: int, rows: range, simulate: bool = True) -> list[Outcome]:
        if self.backend == "jax" and simulate and not self.batched:  # The compiled form would draw from the prior.
            return [self.run_alone(self.thetas[row], seed, row) for row in rows]
        return super().run(seed, size, rows, simulate)

    def _draw_chunk(self, seed: int, start: int, size: int) -> NDArray[np.float64]:
        return self.thetas[start : start + size]

    def _draw_row(self, seed: int, row: int) -> NDArray[np.float64]:
        return np.asarray(self.thetas[row])


def with_thetas(task: Task, thetas: NDArray[np.float64]) -> Proposed:
    return Proposed(**{entry.name: getattr(task, entry.name) for entry in fields(Task)}, thetas=thetas)


def draws_one_by_one(task: Task) -> bool:
    """Say whether each θ costs a call of the user's Python function."""
    return not (task.batched or isinstance(task.prior, Prior) or task.backend == "jax")


def draw_prior(task: Task, n: int, seed: int) -> NDArray[np.float64]:
    """Draw θ [n, d] from the prior as quickly as the task allows, which is without a generator for each row."""
    rng: Any = np.random.default_rng(seed)
    try:
        if task.backend == "jax":
            import jax

            rng = jax.random.key(seed % 2**31)
        with seeded(derive_seed(seed, "globals")):
            if task.batched or isinstance(task.prior, Prior):
                thetas = task.prior(rng, n)
            elif task.backend == "jax":
                thetas = jax.vmap(task.prior)(jax.random.split(rng, n))
            else:
                thetas = [task.prior(rng) for _ in range(n)]
        return as_floats(np.asarray(thetas), "θ").reshape(n, -1)
    except Exception as error:
        raise UserError(f"the task's prior failed: {type(error).__name__}: {error}") from error


def read_proposals(folder: Path) -> dict[str, Any] | None:
    """Return the arrays of a round's proposals, or None if the folder is not a round's."""
    if not (folder / FILE).is_file():
        return None
    found = read_npz(folder / FILE, ("version", "theta", "seed", "plan"), OPTIONAL)
    if found["version"] > VERSION:
        raise UserError(f"{folder / FILE} has format version {found['version']}; this mdn-jax reads up to {VERSION}")
    return dict(found)


def write_proposals(folder: Path, arrays: dict[str, Any]) -> None:
    with atomic_file(folder / FILE) as file:
        np.savez(file, version=VERSION, **arrays)

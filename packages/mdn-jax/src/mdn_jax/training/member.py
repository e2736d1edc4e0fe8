"""One model in training, which goes through its stages. A run has one of them, or one for each of an ensemble."""

import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mdn_jax.config import TrainConfig
from mdn_jax.models.flow import FlowNetworks
from mdn_jax.models.likelihood import LikelihoodNetworks
from mdn_jax.models.networks import Weights
from mdn_jax.training.problem import Batch, Problem
from mdn_jax.training.stages import Course, Name, Timetable
from mdn_jax.training.updates import Learner, Updater
from trainkeel.errors import RunError, UserError
from trainkeel.seeding import batch_at, derive_seed

log = logging.getLogger(__name__)
# The lead, in nats, that the plain trial needs. Short trials are noisy, and where they are close the residual model
# ends better, because its units are finer.
CLEAR_LEAD = 0.15
OFF = -1e4  # The logit of a component that is switched off.


class Losses(NamedTuple):
    """What one step has measured."""

    loss: float
    held_out: float
    skipped: float  # The number of updates whose gradient was not finite.
    lr: float


class Learners:
    """The arrays that only training needs, saved with Orbax: each learner, and the base that it works on."""

    def __init__(self, template: Callable[[], Learner]) -> None:
        self.template = template
        self.current: tuple[Learner, Weights]
        self.waiting: tuple[Learner, Weights] | None = None  # The first trial waits here during the second.

    def save_to(self, folder: Path) -> None:
        from mdn_jax.runtime.orbax_trees import write_tree  # Orbax is slow to import, and `fit` saves nothing.

        pairs = {"current": self.current} | ({"waiting": self.waiting} if self.waiting else {})
        tree = {name: {"leaves": jax.tree.leaves(learner), "base": base} for name, (learner, base) in pairs.items()}
        write_tree(folder / "orbax", jax.device_get(tree))

    def load_from(self, folder: Path) -> None:
        from mdn_jax.runtime.orbax_trees import read_tree

        structure, saved = jax.tree.structure(self.template()), read_tree(folder / "orbax")
        pairs = {name: (jax.tree.unflatten(structure, part["leaves"]), part["base"]) for name, part in saved.items()}
        self.current, self.waiting = pairs["current"], pairs.get("waiting")


class Member:
    """Trains the stages in turn, one compiled scan of minibatches per step.

    `model` always holds the weights that have validated best. A `twin` of the same kind lends its compiled code.
    """

    def __init__(self, problem: Problem, config: TrainConfig, mesh: Mesh, twin: "Member | None" = None) -> None:
        self.problem, self.replicated = problem, NamedSharding(mesh, PartitionSpec())
        self.verbosity = logging.DEBUG if config.model.ensemble else logging.INFO
        self.batch_sizes = {}
        for part, key in (("first", "batch_size"), ("copula", "copula_batch_size")):
            size = getattr(config, key) or config.batch_size
            if size % mesh.size:
                fits = " or ".join(str(k * mesh.size) for k in (size // mesh.size, size // mesh.size + 1) if k)
                raise UserError(f"{key}={size} does not divide over {mesh.size} devices; use {fits}")
            self.batch_sizes[part] = min(size, math.ceil(len(problem.train) / mesh.size) * mesh.size)
        optimizer = config.optimizer
        updates = optimizer.updates or min(max(round(len(problem.train) / self.batch_sizes["first"]), 10), 500)
        if isinstance(problem.networks, LikelihoodNetworks) and problem.networks.config.components == 1:
            updates *= config.model.likelihood.pace
        elif isinstance(problem.networks, FlowNetworks):
            optimizer = dataclasses.replace(optimizer, lr=optimizer.lr * config.model.flow.lr_factor)
        self.config = dataclasses.replace(config, model=problem.networks.config, optimizer=optimizer)
        self.timetable = Timetable(self.config, problem.networks.has_copula, updates)
        sharded = NamedSharding(mesh, PartitionSpec("batch"))
        self.updaters: dict[str, Updater] = twin.updaters if twin else {}
        for part in ("first", "copula") if twin is None else ():
            self.updaters[part] = Updater(problem, part, optimizer, sharded)
        self.course, self.learners = Course(self.timetable.first_stage()), Learners(self._template)
        self.model: dict[str, Any] = {"weights": {}}
        self.raw: dict[str, Any] = {"weights": {}}
        # The course is restored first, because the learners' structure depends on the stage.
        self.state: dict[str, Any] = {"course": self.course, "model": self.model, "raw": self.raw}
        self.state["learners"] = self.learners
        self.data: tuple[Batch, Batch] | None = None  # The scaled training and validation rows, on the devices.

    @property
    def part(self) -> str:
        """The part of the weights that is being trained: `first` or `copula`."""
        copula = self.course.stage == "copula" or (self.done and self.problem.networks.has_copula)
        return "copula" if copula else "first"

    @property
    def done(self) -> bool:
        return self.course.stage == "done"

    @property
    def scaled(self) -> tuple[Batch, Batch]:
        """The scaled rows on the host."""
        train, validation = jax.device_get(self.data)
        return train, validation

    def step(self, step: int) -> Losses:
        assert self.data is not None
        part, plan = self.part, self._plan(step)
        learner, base = self.learners.current
        frozen = {"base": base} | ({"first": self.model["weights"]["first"]} if part == "copula" else {})
        learner, frozen = jax.device_put((learner, frozen), self.replicated)
        learner, found = self.updaters[part].advance(learner, frozen, *self.data, plan)
        self.learners.current = learner, frozen["base"]
        loss, held_out, skipped = found.tolist()  # This is the step's one wait for the device: patience needs it.
        if not math.isfinite(loss + held_out):
            raise RunError(f"the loss is not finite at step {step}; try a lower optimizer.lr")
        if self.course.record(held_out):
            self.model["weights"] = self.model["weights"] | {part: learner.average, "base": frozen["base"]}
            self.raw["weights"] = self.raw["weights"] | {part: learner.params}
        if (stage := self.timetable.next_stage(self.course, step)) != self.course.stage:
            self.begin(stage, step)
        return Losses(loss, held_out, skipped, float(plan["lr"][-1]))

    def validation_losses(self) -> Any:
        """Return each validation row's loss under the best weights, [rows]."""
        assert self.data is not None
        weights = jax.device_put(self.model["weights"], self.replicated)
        return np.asarray(self.updaters["copula" if "copula" in weights else "first"].validate(weights, self.data[1]))

    def _plan(self, step: int) -> dict[str, Any]:
        """Return the `rows`, `seed` and rates of each update in a step."""
        size = self.batch_sizes[self.part]
        age = step - self.course.began  # It counts within the stage, so that both trials see the same batches.
        seed = derive_seed(self.config.run.seed, self.part)
        rows, seeds = batch_at(age, self.timetable.updates * size, len(self.problem.train), seed)
        batches = {"rows": rows.reshape(-1, size).astype(np.int32), "seed": seeds[::size].astype(np.uint32)}
        return self.timetable.rates(self.course, step) | batches

    def begin(self, stage: Name, step: int) -> None:
        """Enter a stage with a new learner, or after the trials with the one that won."""
        course, learners = self.course, self.learners
        if stage == "done":
            course.stage = stage
        elif stage == "main" and course.stage == "residual":
            if learners.waiting and course.plain_best < course.stage_best - CLEAR_LEAD:
                learners.current, course.stage_best = learners.waiting, course.plain_best
            chosen = "uses" if learners.current is not learners.waiting else "does without"
            log.log(self.verbosity, "validation has chosen: the model %s the linear residual", chosen)
            course.stage, course.stale = stage, 0
            learners.waiting = None
        else:
            if stage == "residual":
                learners.waiting, course.plain_best = learners.current, course.stage_best
            course.enter(stage, step)
            learners.current = self._new_learner(stage)

    def _new_learner(self, stage: Name) -> tuple[Learner, Weights]:
        """Return the learner that starts a stage, and its base."""
        weights, updater = self.model["weights"], self.updaters[self.part]
        params = weights.get("copula") if stage == "copula" else None  # run.init_from may have given one.
        params = params or updater.initial_params(derive_seed(self.config.run.seed, self.part))
        if stage == "copula":
            base = weights["base"]
        elif stage == "single":
            params["means"]["bias"] = np.zeros_like(params["means"]["bias"])
            needed = math.prod(filter(None, self.problem.networks.classes))  # Each category keeps a component.
            offsets = np.where(np.arange(self.config.model.components or 1) < needed, 0, OFF).astype(np.float32)
            base = weights["base"] | {"logit_offsets": offsets}
        else:
            residual = stage != "plain" and self.config.model.residual is not False
            base = self.problem.base(self.scaled[0], residual)
        return updater.start(params), base

    def _template(self) -> Learner:
        """Return a learner with the tree structure of the saved one."""
        updater = self.updaters[self.part]
        weights = self.model["weights"]
        return updater.start(weights.get(self.part) or updater.initial_params(0))

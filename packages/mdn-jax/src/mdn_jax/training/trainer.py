"""The state and the step that the core's loop drives."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mdn_jax.config import TrainConfig
from mdn_jax.models.networks import Weights
from mdn_jax.models.posterior import Posterior, describe
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import DIAGNOSTICS, load_model, same_model
from mdn_jax.training.problem import Batch, Problem
from mdn_jax.training.stages import Course, Name, Timetable
from mdn_jax.training.updates import Learner, Updater
from trainkeel.errors import RunError, UserError
from trainkeel.io import read_json
from trainkeel.seeding import batch_at, derive_seed
from trainkeel.training import Trainer

log = logging.getLogger(__name__)
Evaluation = Callable[[Posterior, Path | None], Mapping[str, Any]]
# The lead, in nats, that the plain trial needs. Short trials are noisy, and where they are close the residual model
# ends better, because its units are finer.
CLEAR_LEAD = 0.15
OFF = -1e4  # The logit of a component that is switched off.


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


class PosteriorTrainer(Trainer):
    """Trains the stages in turn, one compiled scan of minibatches per step.

    `model` always holds the posterior that has validated best, so the last checkpoint is also the best.
    """

    def __init__(self, problem: Problem, config: TrainConfig, evaluation: Evaluation | None = None) -> None:
        self.problem, self.evaluation = problem, evaluation
        optimizer = config.optimizer
        if optimizer.weight_decay is None:
            optimizer = dataclasses.replace(optimizer, weight_decay=problem.weight_decay)
        self.config = dataclasses.replace(config, model=problem.networks.config, optimizer=optimizer)
        mesh = Mesh(np.array(find_devices(config.run.device)), ("batch",))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.batch_sizes = {}
        for part, key in (("first", "batch_size"), ("copula", "copula_batch_size")):
            size = getattr(config, key) or config.batch_size
            if size % mesh.size:
                fits = " or ".join(str(k * mesh.size) for k in (size // mesh.size, size // mesh.size + 1) if k)
                raise UserError(f"{key}={size} does not divide over {mesh.size} devices; use {fits}")
            self.batch_sizes[part] = min(size, math.ceil(len(problem.train) / mesh.size) * mesh.size)
        updates = optimizer.updates or min(max(round(len(problem.train) / self.batch_sizes["first"]), 10), 500)
        self.timetable = Timetable(self.config, problem.networks.has_copula, updates)
        sharded = NamedSharding(mesh, PartitionSpec("batch"))
        self.updaters = {part: Updater(problem, part, optimizer, sharded) for part in ("first", "copula")}
        self.course, self.learners = Course(self.timetable.first_stage()), Learners(self._template)
        self.model: dict[str, Any] = {"weights": {}}
        self.raw: dict[str, Any] = {"weights": {}}
        # The course is restored first, because the learners' structure depends on the stage.
        self.state = {"course": self.course, "model": self.model, "raw": self.raw, "learners": self.learners}
        self.info = describe(problem.spec)
        self._folder: Path | None = None
        self._judged = True  # Whether the folder's diagnostics are of the present weights.

    @property
    def posterior(self) -> Posterior:
        return Posterior(self.problem.spec, jax.device_put(self.model["weights"], self.replicated.mesh.devices[0]))

    @property
    def part(self) -> str:
        """The part of the weights that is being trained: `first` or `copula`."""
        copula = self.course.stage == "copula" or (self.course.stage == "done" and self.problem.networks.has_copula)
        return "copula" if copula else "first"

    def initialise(self) -> None:
        if (source := self.config.run.init_from) is None:
            self.model["weights"] = self.problem.fit_scalings()
            self._begin(self.course.stage, 0)
            return
        other = load_model(source, summary=self.problem.networks.module)
        if not same_model(other.spec, self.problem.spec):
            raise UserError(f"run.init_from={source} has other parameters, observations or model keys than this run")
        weights, layout = jax.device_get(other.weights), self.problem.spec.layout
        varies = np.ptp(layout.columns(self.problem.train.x), axis=0) > 0
        if (ignored := np.flatnonzero(varies & (weights["x"]["used"] == 0))).size:
            name = layout.name(int(ignored[0]))
            raise UserError(f"run.init_from={source} ignores {name}, which was constant in its data; start without it")
        self.model["weights"] = weights
        self.learners.current = self.updaters["first"].start(weights["first"]), weights["base"]

    def prepare(self, folder: Path | None) -> None:
        self._folder = folder
        self._data = jax.device_put(self._scaled, self.replicated)

    def step(self, step: int) -> Mapping[str, Any]:
        self._judged = False
        part, plan = self.part, self._plan(step)
        learner, base = self.learners.current
        frozen = {"base": base} | ({"first": self.model["weights"]["first"]} if part == "copula" else {})
        learner, frozen = jax.device_put((learner, frozen), self.replicated)
        learner, found = self.updaters[part].advance(learner, frozen, *self._data, plan)
        self.learners.current = learner, frozen["base"]
        loss, held_out, skipped = found.tolist()  # This is the step's one wait for the device: patience needs it.
        if not math.isfinite(loss + held_out):
            raise RunError(f"the loss is not finite at step {step}; try a lower optimizer.lr")
        if self.course.record(held_out):
            self.model["weights"] = self.model["weights"] | {part: learner.average, "base": frozen["base"]}
            self.raw["weights"] = self.raw["weights"] | {part: learner.params}
        if (stage := self.timetable.next_stage(self.course, step)) != self.course.stage:
            self._begin(stage, step)
        first_name = "joint" if self.config.model.kind == "joint" else "marginals"
        name = "copula" if part == "copula" else first_name
        values = {f"loss/{name}": loss, f"eval/{name}_loss": held_out, "lr": float(plan["lr"][-1])}
        return values | ({"skipped_updates": skipped} if skipped else {})

    def evaluate(self, step: int) -> Mapping[str, Any]:
        values = self.evaluation(self.posterior, self._folder) if self.evaluation else {}
        self._judged = True  # It is set last, since a signal may end the evaluation and leave an earlier verdict.
        return values

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        found = folder / DIAGNOSTICS if folder and self._judged else None
        return {"verdict": read_json(found)["verdict"]} if found and found.exists() else {}

    def done(self) -> bool:
        return self.course.stage == "done"

    def _plan(self, step: int) -> dict[str, Any]:
        """Return the `rows`, `seed`, `lr` and `ema` of each update in a step."""
        size = self.batch_sizes[self.part]
        age = step - self.course.began  # It counts within the stage, so that both trials see the same batches.
        seed = derive_seed(self.config.run.seed, self.part)
        rows, seeds = batch_at(age, self.timetable.updates * size, len(self.problem.train), seed)
        batches = {"rows": rows.reshape(-1, size).astype(np.int32), "seed": seeds[::size].astype(np.uint32)}
        return self.timetable.rates(self.course, step) | batches

    def _begin(self, stage: Name, step: int) -> None:
        """Enter a stage with a new learner, or after the trials with the one that won."""
        course, learners = self.course, self.learners
        if stage == "done":
            course.stage = stage
        elif stage == "main" and course.stage == "residual":
            if learners.waiting and course.plain_best < course.stage_best - CLEAR_LEAD:
                learners.current, course.stage_best = learners.waiting, course.plain_best
            chosen = "uses" if learners.current is not learners.waiting else "does without"
            log.info("validation has chosen: the model %s the linear residual", chosen)
            course.stage, course.stale = stage, 0
            learners.waiting = None
        else:
            if stage == "residual":
                learners.waiting, course.plain_best = learners.current, course.stage_best
            course.enter(stage, step)
            learners.current = self._new_learner(stage)

    def _new_learner(self, stage: Name) -> tuple[Learner, Weights]:
        """Return the learner that starts a stage, and its base."""
        weights, updater, train = self.model["weights"], self.updaters[self.part], self._scaled[0]
        params = weights.get("copula") if stage == "copula" else None  # run.init_from may have given one.
        params = params or updater.initial_params(derive_seed(self.config.run.seed, self.part), train.x)
        if stage == "copula":
            base = weights["base"]
        elif stage == "single":
            params["means"]["bias"] = np.zeros_like(params["means"]["bias"])
            offsets = np.where(np.arange(self.config.model.components or 1) == 0, 0, OFF).astype(np.float32)
            base = weights["base"] | {"logit_offsets": offsets}
        else:
            base = self.problem.base(train, residual=stage != "plain" and self.config.model.residual is not False)
        return updater.start(params), base

    def _template(self) -> Learner:
        """Return a learner with the tree structure of the saved one."""
        updater = self.updaters[self.part]
        return updater.start(self.model["weights"].get(self.part) or updater.initial_params(0, self._scaled[0].x))

    @cached_property
    def _scaled(self) -> tuple[Batch, Batch]:
        """The training and validation rows. They can be scaled only once the weights are initialised or restored."""
        return self.problem.scaled({key: self.model["weights"][key] for key in ("x", "theta")})

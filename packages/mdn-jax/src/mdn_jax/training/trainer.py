"""The state and the step that the core's loop drives, for a run with one model."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mdn_jax.config import TrainConfig
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.scaling import fit_scaling
from mdn_jax.models.spec import describe
from mdn_jax.runtime.devices import find_devices
from mdn_jax.stored import DIAGNOSTICS, load_model, same_model
from mdn_jax.training.member import Member
from mdn_jax.training.problem import Problem
from trainkeel.errors import UserError
from trainkeel.io import read_json
from trainkeel.training import Trainer

log = logging.getLogger(__name__)
Evaluation = Callable[[Posterior, Path | None], Mapping[str, Any]]
NARROWER = 0.7  # A parameter whose spread is below this share of the initial model's seems to come from a proposal.


class PosteriorTrainer(Trainer):
    """Trains one model. `model` always holds the best posterior so far, so the last checkpoint is also the best."""

    def __init__(self, problem: Problem, config: TrainConfig, evaluation: Evaluation | None = None) -> None:
        self.problem, self.evaluation = problem, evaluation
        optimizer = config.optimizer
        if optimizer.weight_decay is None:
            optimizer = dataclasses.replace(optimizer, weight_decay=problem.weight_decay)
        self.config = dataclasses.replace(config, model=problem.model, optimizer=optimizer)
        self.mesh = Mesh(np.array(find_devices(config.run.device)), ("batch",))
        self.info = describe(problem.spec)
        self.metric_modes = {"eval/log_density": "max"}
        self._folder: Path | None = None
        self._judged = True  # Whether the folder's diagnostics are of the present weights.
        self._build()

    def _build(self) -> None:
        self.member = Member(self.problem, self.config, self.mesh)
        self.model, self.state = self.member.model, self.member.state

    @property
    def posterior(self) -> Posterior:
        return Posterior(self.problem.spec, jax.device_put(self.model["weights"], self.mesh.devices[0]))

    def initialise(self) -> None:
        if (source := self.config.run.init_from) is None:
            self.model["weights"] = self.problem.fit_scalings()
            self._load_data()
            self.member.begin(self.member.course.stage, 0)
            return
        other = load_model(source, summary=self.problem.networks.module)
        if not same_model(other.spec, self.problem.spec):
            raise UserError(f"run.init_from={source} has other parameters, observations or model keys than this run")
        weights, layout = jax.device_get(other.weights), self.problem.spec.layout
        columns = layout.columns(self.problem.train.x)
        varies = np.fmax.reduce(columns) > np.fmin.reduce(columns)
        if (ignored := np.flatnonzero(varies & (weights["x"]["used"] == 0))).size:
            name = layout.name(int(ignored[0]))
            raise UserError(f"run.init_from={source} ignores {name}, which was constant in its data; start without it")
        self._warn_of_a_proposal(source, weights["theta"]["scale"])
        self.model["weights"] = {
            key: weights[key] for key in ("x", "theta", "first", "copula", "base") if key in weights
        }
        self.member.learners.current = self.member.updaters["first"].start(weights["first"]), weights["base"]

    def prepare(self, folder: Path | None) -> None:
        self._folder = folder
        if "misfit" not in self.model["weights"]:
            self.model["weights"] = self.model["weights"] | self.problem.fit_checks(self.model["weights"])
        self._load_data()

    def step(self, step: int) -> Mapping[str, Any]:
        self._judged = False
        kind = self.config.model.kind
        name = "marginals" if kind == "copula" and self.member.part == "first" else kind
        found = self.member.step(step)
        values = {f"loss/{name}": found.loss, f"eval/{name}_loss": found.held_out, "lr": found.lr}
        return values | ({"skipped_updates": found.skipped} if found.skipped else {})

    def evaluate(self, step: int) -> Mapping[str, Any]:
        values = self.evaluation(self.posterior, self._folder) if self.evaluation else {}
        self._judged = True  # It is set last, since a signal may end the evaluation and leave an earlier verdict.
        return values

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        found = folder / DIAGNOSTICS if folder and self._judged else None
        return {"verdict": read_json(found)["verdict"]} if found and found.exists() else {}

    def done(self) -> bool:
        return self.member.done

    def _load_data(self) -> None:
        """Scale the rows, which is possible only once the weights are initialised or restored."""
        if self.member.data is None:
            self.member.data = jax.device_put(self.problem.scaled(self.model["weights"]), self.member.replicated)

    def _warn_of_a_proposal(self, source: str, scales_before: Any) -> None:
        """Warn of a second round made by hand. No test on its own rows could show that its posterior is too narrow."""
        scales = fit_scaling(self.problem.linked(self.problem.train)).scale
        narrower = (scales < NARROWER * scales_before) & (np.array(self.problem.networks.families) == "gaussian")
        if narrower.any():
            log.warning(
                "%s varies less here than in the data of %s. The model takes these θ for the prior, so if they were "
                "drawn from a posterior it will be too narrow, whatever the verdict says; use rounds.observation",
                self.problem.spec.names[int(narrower.argmax())],
                source,
            )

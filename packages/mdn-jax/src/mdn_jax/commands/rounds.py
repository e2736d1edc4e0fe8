"""The rounds before the last fit of `train`, which spend its simulations on one observation.

`RUN/rounds/N` is a folder of simulations with its proposals, and `RUN/rounds/N/run` is the ordinary run that is trained
on rounds 1 to N. Both continue after a kill, and what is finished is not done again.
"""

import dataclasses
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from mdn_jax.commands.simulate import fill_folder
from mdn_jax.config import MEMBERS, TrainConfig
from mdn_jax.data import folders, proposals
from mdn_jax.data.simulations import Simulations, checked, concatenate
from mdn_jax.data.sources import read_source
from mdn_jax.data.supports import default_names
from mdn_jax.data.tasks import Task
from mdn_jax.inference.misfit_warning import check_fit
from mdn_jax.inference.observed import as_batch, read_observations
from mdn_jax.models.observations import Layout
from mdn_jax.models.regions import Region
from mdn_jax.stored import load_model
from mdn_jax.training.ensemble import trainer_for
from mdn_jax.training.planning import build_problem
from mdn_jax.training.problem import Problem
from mdn_jax.training.truncation import draw_within, find_region
from trainkeel.checkpoints import run_checkpoints
from trainkeel.errors import UserError
from trainkeel.io import TEMPORARY
from trainkeel.seeding import derive_seed
from trainkeel.training import fit as run_training

log = logging.getLogger(__name__)
LEAST_ROWS = 20  # A round needs at least this many simulations.
ADVICE = "to start again, choose another --out"


class Stopped(Exception):
    """A signal or `run.max_minutes` has stopped the fit of an earlier round, which has these results."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results


class Rounds:
    """Simulates all rounds and trains on all but the last. `data.source`, if it is set, is the first round."""

    def __init__(self, out: Path, config: TrainConfig, task: Task, given_task: bool, summary: nn.Module | None) -> None:
        self.out, self.config, self.task, self.given_task, self.summary = out, config, task, given_task, summary
        self.began = time.monotonic()
        self.parts: list[Simulations] = []
        self.regions: list[Region] = []
        self._check_start()
        if config.data.source:
            self.parts.append(self._first_round(read_source(config.data.source, config.data)))
        self.sizes = self._share_budget()
        # Each round's proposals record this, so that a command with other keys does not continue them.
        self.plan = {
            "run.seed": config.run.seed,
            "data.simulations": config.data.simulations,
            "data.source": self.parts[0].fingerprint() if self.parts else None,
            "rounds.count": config.rounds.count,
            "rounds.tail": config.rounds.tail,
        }

    def run(self) -> Problem:
        """Return the problem of the last fit, on the rows of all rounds."""
        first = len(self.parts) + 1
        for number, size in enumerate(self.sizes, first):
            folder = self.out / "rounds" / str(number)
            problem = self._problem(self._lighter()) if self.parts else None
            if (proposed := proposals.read_proposals(folder)) is None:
                if any(not path.name.startswith(TEMPORARY) for path in folder.glob("*")):
                    raise UserError(f"{folder} is not empty and is not a round of this run; {ADVICE}")
                proposed = self._propose(number, size, problem) | {"plan": json.dumps(self.plan)}
                proposals.write_proposals(folder, proposed)
            self._check(folder, proposed, problem)
            # The first folder also shows whether the simulator has been edited.
            if number == first or sum(map(len, folders.finished_chunks(folder).values())) < size:
                log.info("round %d is in %s; after a stop, the same command continues it", number, folder)
                fill_folder(folder, self.config, self.task if self.given_task else None, self.config.rounds.workers)
            data = dataclasses.replace(self.config.data, support={})  # The task's supports hold for every round.
            self.parts.append(read_source(str(folder), data, in_rounds=True))
            if problem is not None:
                mixture = {key: proposed[key] for key in ("log_weights", "means", "whiteners")}
                self.regions.append({"mixture": mixture, "threshold": proposed["threshold"], "mass": proposed["mass"]})
        return self._problem(self.config)

    def time_left(self) -> TrainConfig:
        """Return the config with what remains of `run.max_minutes`."""
        if (minutes := self.config.run.max_minutes) is None:
            return self.config
        left = max(minutes - (time.monotonic() - self.began) / 60, 0)
        return dataclasses.replace(self.config, run=dataclasses.replace(self.config.run, max_minutes=left))

    def _check_start(self) -> None:
        """Refuse what can be refused before anything is simulated."""
        config, observation = self.config, str(self.config.rounds.observation)
        if config.run.init_from:
            raise UserError("run.init_from cannot be used with rounds; give its simulations as data.source instead")
        if not os.path.isfile(observation):  # noqa: PTH113 - Path raises on a text that is too long for a name.
            raise UserError(f"rounds.observation={observation!r:.200} is not a file; save it as CSV or NPZ")
        if run_checkpoints(self.out).all() and not (self.out / "rounds").is_dir():
            raise UserError(f"{self.out} holds a run without rounds; {ADVICE}")
        names = tuple(self.task.observations)
        if names and not (self.task.summary or config.model.summary or self.summary):
            self._observation(Layout((len(names),), names, missing=config.data.missing is not None))

    def _share_budget(self) -> list[int]:
        """Return the number of simulations in each round that `data.source` does not give."""
        budget, given = self.config.data.simulations, sum(map(len, self.parts))
        left = self.config.rounds.count - len(self.parts)
        if budget - given < LEAST_ROWS * left:
            needs = f"{given + LEAST_ROWS * left:,}" + (f", with the {given:,} of data.source" if given else "")
            raise UserError(f"data.simulations={budget} is too few for the rounds, which need {needs}")
        return [int(size) for size in np.diff(np.linspace(given, budget, left + 1).round())]

    def _first_round(self, given: Simulations) -> Simulations:
        """Check the rows of `data.source` against the task, and give them its names and supports."""
        task, source = self.task, str(self.config.data.source)
        names, columns = tuple(task.parameters), tuple(task.observations)
        if names and given.names not in (names, default_names(len(names))):
            raise UserError(f"{source} has the parameters {list(given.names)}, but the task has {list(names)}")
        if columns and given.columns not in (columns, ()):
            raise UserError(f"{source} has the columns {list(given.columns)}, but the task has {list(columns)}")
        if (d := proposals.draw_prior(task, 1, 0).shape[1]) != len(given.names):
            raise UserError(f"{source} has {len(given.names)} parameters, but the task has {d}")
        missing = self.config.data.missing is not None
        return checked(given.theta, given.x, names, task.support, columns, task.summary, source, missing=missing)

    def _lighter(self) -> TrainConfig:
        """Return the config of the earlier fits. They only find a region, so two networks of an ensemble will do."""
        kinds = self.config.model.ensemble
        posteriors = sorted({*kinds} - {"likelihood"}, key=MEMBERS.index)  # The first one can model any data.
        kept = (*posteriors[:1], "likelihood") if "likelihood" in kinds else tuple(posteriors[:1])
        return dataclasses.replace(self.config, model=dataclasses.replace(self.config.model, ensemble=kept))

    def _problem(self, config: TrainConfig) -> Problem:
        """Return the problem of training on the rounds so far."""
        data = concatenate(self.parts)
        problem = build_problem(data, config, self.summary)
        observation = self._observation(problem.spec.layout)
        shares = [np.float32(len(part) / len(data)) for part in self.parts[1:]]
        regions = tuple(region | {"share": share} for region, share in zip(self.regions, shares, strict=True))
        return dataclasses.replace(problem, from_prior=self.parts[0], observation=observation, regions=regions)

    def _observation(self, layout: Layout) -> Any:
        path = Path(str(self.config.rounds.observation))
        observation = as_batch(read_observations(path, layout, self.config.data, grouped=False)[0], layout)
        if (count := layout.batch_shape(observation)[0]) != 1:
            raise UserError(f"rounds.observation={path} holds {count} observations; rounds serve exactly one")
        return observation

    def _propose(self, number: int, size: int, problem: Problem | None) -> dict[str, Any]:
        """Return the arrays of a round's proposals: its θ, and after the first round the region that they lie in."""
        rounds, seed = self.config.rounds, derive_seed(self.config.run.seed, "round", number) % 2**31
        if problem is None:
            return {"theta": proposals.draw_prior(self.task, size, seed), "seed": seed}
        folder, config = self.out / "rounds" / str(number - 1) / "run", self.time_left()
        config = dataclasses.replace(config, run=dataclasses.replace(config.run, wandb=None))
        trainer = trainer_for(problem, config)
        trainer.identity = {"data": problem.train.fingerprint()}
        if (results := run_training(trainer, trainer.config, folder))["status"] != "finished":
            raise Stopped(results | {"round": number - 1})
        posterior = load_model(folder, checkpoint="last", allow_code=True, summary=problem.networks.module)
        if number == 2:  # The user can then stop before the rest of the budget is spent.
            check_fit(posterior, posterior.accept(problem.observation).centred, [Path(str(rounds.observation)).name])
        wanted = find_region(posterior, problem.observation, rounds.tail, seed)
        theta, region = draw_within(self.task, problem.spec.links, wanted, size, rounds.candidates, seed)
        widened = "; rounds.candidates allows no smaller one" if region["threshold"] < wanted["threshold"] else ""
        log.info("round %d draws from a region with %.2g of the prior's mass%s", number, region["mass"], widened)
        observation = problem.spec.layout.columns(problem.observation)
        return {"theta": theta, "seed": seed, "observation": observation, **region.pop("mixture"), **region}

    def _check(self, folder: Path, proposed: dict[str, Any], problem: Problem | None) -> None:
        """Refuse proposals that were made for other keys or for another observation."""
        for key, before in json.loads(str(proposed["plan"])).items():
            if before != self.plan[key]:
                raise UserError(f"{folder} was planned with another {key} ({before}); {ADVICE}")
        if problem is not None:
            observation = problem.spec.layout.columns(problem.observation)
            if not np.array_equal(proposed.get("observation", ()), observation, equal_nan=True):
                raise UserError(f"{folder} was planned for another observation than rounds.observation; {ADVICE}")

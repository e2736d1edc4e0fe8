"""Trains the networks of `model.ensemble` side by side, and joins them into one posterior."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mdn_jax.config import TrainConfig
from mdn_jax.models.ensemble import Ensemble
from mdn_jax.models.likelihood import LikelihoodNetworks
from mdn_jax.models.networks import Weights
from mdn_jax.models.posterior import Posterior, under_its_proposals
from mdn_jax.training.likelihood_problem import LikelihoodProblem
from mdn_jax.training.member import Member
from mdn_jax.training.problem import Problem
from mdn_jax.training.selection import likelihood_power, stacking_shares
from mdn_jax.training.trainer import Evaluation, PosteriorTrainer
from trainkeel.config import fast_paths_enabled
from trainkeel.errors import UserError
from trainkeel.seeding import derive_seed

log = logging.getLogger(__name__)


class EnsembleTrainer(PosteriorTrainer):
    """Each step advances every network that has not finished. The last step lets validation choose among them.

    Until then `model` holds the posterior networks with equal shares, and no likelihood.
    """

    def __init__(self, problem: Problem, config: TrainConfig, evaluation: Evaluation | None = None) -> None:
        if config.run.init_from:
            raise UserError("run.init_from continues one network, so it cannot be used with model.ensemble")
        super().__init__(problem, config, evaluation)

    def _build(self) -> None:
        ensemble = self.problem.spec.architecture
        assert isinstance(ensemble, Ensemble)
        self.members: dict[str, Member] = {}
        self.posteriors = [name for name in ensemble.members if not name.startswith("likelihood")]
        self.likelihoods = [name for name in ensemble.members if name.startswith("likelihood")]
        decays = itertools.cycle(self.config.model.likelihood.weight_decay)
        for name, networks in ensemble.members.items():
            run = dataclasses.replace(self.config.run, seed=derive_seed(self.config.run.seed, name))
            config, problem = dataclasses.replace(self.config, run=run), self.problem
            if isinstance(networks, LikelihoodNetworks):
                optimizer = dataclasses.replace(config.optimizer, weight_decay=next(decays))
                config = dataclasses.replace(config, optimizer=optimizer)
                fields: dict[str, Any] = vars(problem) | {"networks": networks, "informative": None}
                problem = LikelihoodProblem(**fields)
            else:
                # One network reads all columns, so that validation can tell if the screening has dropped too many.
                unscreened = name == self.posteriors[0] and len(self.posteriors) > 1
                informative = None if unscreened else problem.informative
                problem = dataclasses.replace(problem, networks=networks, informative=informative)
            twin = next((other for other in self.members.values() if other.problem.networks == networks), None)
            self.members[name] = Member(problem, config, self.mesh, twin)
        self.model: dict[str, Any] = {"weights": {}}
        self.shared: Weights = {}  # The statistics that all networks use.
        self.choice: dict[str, Any] = {}
        self.state = {"model": self.model, "shared": self.shared, "choice": self.choice}
        for name, member in self.members.items():
            self.state |= {f"{name}_{part}": value for part, value in member.state.items() if part != "raw"}

    def initialise(self) -> None:
        self.shared |= self.problem.fit_scalings()
        self.shared |= self.problem.fit_checks(self.shared)
        if self.likelihoods:
            problem = self.members[self.likelihoods[0]].problem
            assert isinstance(problem, LikelihoodProblem)
            self.shared["likelihood"] = problem.fit_statistics(self.shared)
        self._load_data()
        for member in self.members.values():
            member.begin(member.course.stage, 0)

    def prepare(self, folder: Path | None) -> None:
        self._folder = folder
        self._load_data()

    def step(self, step: int) -> Mapping[str, Any]:
        self._judged = False
        active = {name: member for name, member in self.members.items() if not member.done}
        # These networks are too small for one of them to fill the cores, and XLA releases the interpreter's lock.
        with ThreadPoolExecutor((os.cpu_count() or 1) if fast_paths_enabled() else 1) as threads:
            # A thread does not inherit the context, which holds `run.deterministic`.
            futures = [threads.submit(copy_context().run, member.step, step) for member in active.values()]
            rows = [future.result() for future in futures]
        if self.done() or step >= self.config.run.steps:
            self._choose()
        else:
            self.choice.clear()
            self.model["weights"] = self._joined(dict.fromkeys(self.posteriors, 1 / len(self.posteriors)))
        values = {f"loss/{name}": row.loss for name, row in zip(active, rows, strict=True)}
        values |= {f"eval/{name}_loss": row.held_out for name, row in zip(active, rows, strict=True)}
        skipped = sum(row.skipped for row in rows)
        return values | ({"skipped_updates": skipped} if skipped else {})

    def results(self, folder: Path | None) -> Mapping[str, Any]:
        return {**super().results(folder), **({"chosen": dict(self.choice)} if self.choice else {})}

    def done(self) -> bool:
        return all(member.done for member in self.members.values())

    def _load_data(self) -> None:
        for names in filter(None, (self.posteriors, self.likelihoods)):
            members = [self.members[name] for name in names]
            if members[0].data is None:
                data = jax.device_put(members[0].problem.scaled(self.shared), members[0].replicated)
                for member in members:
                    member.data = data

    def _with_shares(self, shares: Mapping[str, float]) -> Weights:
        return {name: self.members[name].model["weights"] | {"share": np.float32(s)} for name, s in shares.items()}

    def _joined(self, shares: Mapping[str, float]) -> Weights:
        """Return the weights of the posterior that these networks make, without a likelihood."""
        shared = {key: value for key, value in self.shared.items() if key != "likelihood"}
        return shared | {"members": self._with_shares(shares)}

    def _choose(self) -> None:
        """Stack the posterior networks, and add the likelihood if that validates better."""

        def shares_of(names: list[str]) -> dict[str, float]:
            return stacking_shares({name: -self.members[name].validation_losses() for name in names})

        shares = shares_of(self.posteriors)
        weights, power = self._joined(shares), 0.0
        self.choice |= {"shares": shares}
        words = "the posterior is " + " + ".join(f"{share:.2f} {name}" for name, share in shares.items())
        if self.likelihoods:
            likelihood = self.shared["likelihood"] | {"members": self._with_shares(shares_of(self.likelihoods))}
            candidate = Posterior(self.problem.spec, weights | {"likelihood": likelihood | {"power": np.float32(1)}})
            x = self.problem.spec.layout.accept(self.problem.validation.x, self.shared["x"], check=False)
            t = self.members[self.posteriors[0]].scaled[1].t
            power, gain = likelihood_power(under_its_proposals(candidate), t, x)
            self.choice |= {"likelihood_power": power, "likelihood_gain": gain}
            if power:
                weights["likelihood"] = likelihood | {"power": np.float32(power)}
                words += f", corrected by the likelihood at power {power:g}, which gains about {gain:.2f} nats"
            else:
                words += "; the likelihood gains nothing clear"
        self.model["weights"] = weights
        log.info("validation has chosen: %s", words)


def trainer_for(problem: Problem, config: TrainConfig, evaluation: Evaluation | None = None) -> PosteriorTrainer:
    """Return the trainer of one model, or of an ensemble if the problem has one."""
    return (EnsembleTrainer if problem.model.ensemble else PosteriorTrainer)(problem, config, evaluation)

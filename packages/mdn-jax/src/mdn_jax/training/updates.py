"""The compiled work of one step: a scan of minibatches, and then the validation loss."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding

from mdn_jax.config import OptimizerConfig
from mdn_jax.distributions.copula import energy_score, log_copula_density, uniform_scores
from mdn_jax.models.networks import Network, Weights
from mdn_jax.runtime.compiling import compiled
from mdn_jax.training.hiding import hide_cells, shorten
from mdn_jax.training.problem import Batch, Problem
from trainkeel.errors import UserError

VALIDATION_BATCH = 1000


class Learner(NamedTuple):
    """One network in training: its parameters, their EMA, and the optimizer's state."""

    params: Any
    average: Any
    optimizer: Any


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Build the optimizer without a learning rate or weight decay. The step applies those, so they need no state."""

    def axes(params: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params)

    def label(path: Any, leaf: Array) -> str:
        inner = path[0].key.startswith("Dense_") and path[0].key != "Dense_0" and leaf.ndim == 2
        return "muon" if inner and config.name == "muon" else "adam"

    muon = optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=axes),
        # Muon's updates are scaled to the size of Adam's, so that one learning rate serves both (Liu et al., 2025).
        optax.stateless_with_tree_map(lambda update, _: 0.2 * max(update.shape) ** 0.5 * update),
    )
    parts = {"muon": muon, "adam": optax.scale_by_adam(b2=0.99)}
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        optax.partition(parts, lambda params: jax.tree.map_with_path(label, params)),
    )


class Updater:
    """Trains one `part` of the weights, `first` or `copula`, while the others stay as they are."""

    def __init__(self, problem: Problem, part: str, config: OptimizerConfig, batches: NamedSharding) -> None:
        self.problem, self.part, self.batches = problem, part, batches
        self.optimizer = build_optimizer(config)
        self._init_optimizer = compiled(self.optimizer.init)
        self._init = compiled(problem.networks.network(part).init)
        self.advance, self.validate = compiled(self._advance), compiled(self._validation_losses)

    def start(self, params: Any) -> Learner:
        return Learner(params, params, jax.device_get(self._init_optimizer(params)))

    def initial_params(self, seed: int) -> Any:
        """Return parameters whose mixture is close to its base: a standard normal with slightly spread components."""
        x = self.problem.networks.inputs(self.problem.example_input())
        variables = jax.device_get(self._init(jax.random.key(seed % 2**31, impl="rbg"), x))
        if others := set(variables) - {"params"}:
            raise UserError(f"the summary network has {min(others)} variables; only params are supported")
        params = variables["params"]
        if not isinstance(network := self.problem.networks.network(self.part), Network):
            return params
        K = network.components
        means = np.random.default_rng(seed).normal(0, 0.5, (len(params["means"]["bias"]) // K, K))
        params["means"]["bias"] = (means - means.mean(1, keepdims=True)).astype(np.float32).ravel()
        return params

    def losses(self, weights: Weights, batch: Batch, key: Array) -> Array:
        """Return each row's loss, [B]. Under the likelihood it is −log q(θ | x), in the user's units."""
        networks, x = self.problem.networks, batch.x
        rows_key, count_key, draw_key = jax.random.split(key, 3)
        if self.problem.shorten:
            x = shorten(x, rows_key, networks.config.min_rows or 1, networks.config.summary != "set")
        if self.problem.hidden_share:
            x = hide_cells(x, jax.random.fold_in(key, 3), self.problem.hidden_share)
        if self.part == "first":
            return jnp.asarray(-networks.first_log_prob(weights, x, batch.t) - batch.log_jacobian)
        marginals, g = networks.marginals(weights, x), networks.copula(weights, x)
        scores = uniform_scores(marginals, batch.t, count_key)
        if networks.config.copula.loss == "energy":
            return energy_score(g, scores, draw_key, networks.config.copula.draws)
        return jnp.asarray(-log_copula_density(g, scores) - marginals.log_prob(batch.t).sum(-1) - batch.log_jacobian)

    def _advance(
        self, learner: Learner, frozen: Weights, train: Batch, validation: Batch, plan: dict[str, Array]
    ) -> tuple[Learner, Array]:
        """Run the updates in `plan`, which gives each one its `rows` [batch], `lr`, `decay`, `ema` and `seed`.

        Returns:
            The new learner, and an array of the training loss, the validation loss and the number of skipped updates.
        """

        def update(learner: Learner, entry: dict[str, Array]) -> tuple[Learner, Array]:
            batch = jax.tree.map(lambda a: a[entry["rows"]], train)
            if self.batches.num_devices > 1:
                batch = jax.lax.with_sharding_constraint(batch, self.batches)

            def mean_loss(params: Any) -> Array:
                return self.losses(frozen | {self.part: params}, batch, jax.random.key(entry["seed"])).mean()

            loss, gradient = jax.value_and_grad(mean_loss)(learner.params)
            # One overflowing row must not end a run: its update keeps only the momentum, and is counted.
            finite = jnp.isfinite(loss + optax.tree.norm(gradient))
            gradient = jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), gradient)
            direction, optimizer = self.optimizer.update(gradient, learner.optimizer, learner.params)

            def move(path: Any, weight: Array, step: Array) -> Array:
                decays = weight.ndim > 1 and not path[-1].key.endswith("bias")
                return weight - entry["lr"] * (step + entry["decay"] * weight if decays else step)

            params = jax.tree.map_with_path(move, learner.params, direction)
            average = optax.incremental_update(params, learner.average, 1 - entry["ema"])
            return Learner(params, average, optimizer), jnp.where(finite, loss, jnp.nan)

        learner, losses = jax.lax.scan(update, learner, plan)
        held_out = self._validation_losses(frozen | {self.part: learner.average}, validation).mean()
        return learner, jnp.stack([jnp.nanmean(losses), held_out, jnp.isnan(losses).sum()])

    def _validation_losses(self, weights: Weights, validation: Batch) -> Array:
        """Return each validation row's loss. It uses the same noise every time, so that steps can be compared."""
        n = len(validation.log_jacobian)
        chunks = math.ceil(n / VALIDATION_BATCH)

        def chunk(rows: Array) -> Array:
            return self.losses(weights, jax.tree.map(lambda a: a[rows], validation), jax.random.key(rows[0]))

        rows = np.arange(chunks * math.ceil(n / chunks)).reshape(chunks, -1) % n
        return jnp.asarray(jax.lax.map(chunk, rows).ravel()[:n])

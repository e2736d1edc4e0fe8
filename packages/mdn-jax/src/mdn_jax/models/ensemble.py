"""Several networks behind one posterior: stacked posterior networks, perhaps corrected by a learned likelihood."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdn_jax.config import ModelConfig
from mdn_jax.data.supports import Support
from mdn_jax.distributions.density import Density, Stack
from mdn_jax.distributions.fitting import mixture_log_prob
from mdn_jax.distributions.tempering import Reweighted
from mdn_jax.models.flow import FlowNetworks
from mdn_jax.models.likelihood import LikelihoodNetworks, Observed, observe, unbend
from mdn_jax.models.networks import Networks, Weights
from mdn_jax.models.observations import Layout
from mdn_jax.models.regions import log_oversampling
from mdn_jax.models.scaling import Scaling


@dataclass(frozen=True)
class Ensemble:
    """The networks of `model.ensemble`. Its weights hold only those that validation has chosen.

    `members` has the posterior networks by name, each with its `share`. If there is a `likelihood`, it has `members`
    of its own, the statistics of its `inputs` and of the `observed` columns, the fitted `prior`, and its `power`.
    """

    config: ModelConfig
    families: tuple[str, ...]
    supports: tuple[Support, ...]
    layout: Layout
    module: nn.Module | None
    columns: tuple[int, ...]  # The columns that the likelihood models, and whether each holds whole numbers.
    whole: tuple[bool, ...]

    def __hash__(self) -> int:
        return hash((self.families, self.layout))  # The other fields may hold lists and dicts.

    @property
    def members(self) -> dict[str, Networks]:
        """All networks, by names such as `joint_1`."""
        kinds = self.config.ensemble
        numbered = [(kind, kinds[:i].count(kind)) for i, kind in enumerate(kinds)]
        return {f"{kind}_{number + 1}": self._member(kind, number) for kind, number in numbered}

    @property
    def has_log_prob(self) -> bool:
        return all(member.has_log_prob for member in self.members.values())

    def density(self, weights: Weights, x: Any) -> Density:
        """Return the stacked density of the posterior networks."""
        chosen = sorted(weights["members"].items())
        parts = tuple(self.members[name].density(own, x) for name, own in chosen)
        if len(parts) == 1:
            return parts[0]
        log_shares = jnp.log(jnp.stack([own["share"] for _, own in chosen]))
        return Stack(jnp.broadcast_to(log_shares, (len(x[0] if isinstance(x, tuple) else x), len(parts))), parts)

    def reweight(self, weights: Weights, density: Density, centred: Array) -> Reweighted:
        """Correct `density` by the prior times the likelihood of the centred observations."""
        likelihood = weights["likelihood"]
        observed = observe(likelihood["observed"], centred.reshape(-1, self.layout.width)[:, np.array(self.columns)])
        power = jnp.full(len(observed.value), likelihood["power"])
        return Reweighted(density, observed, power, partial(self._log_joint, weights))

    def _log_joint(self, weights: Weights, t: Array, observed: Observed) -> Array:
        """Return the log of the prior times the likelihood at scaled θ [..., d], up to a constant."""
        likelihood, scaling = weights["likelihood"], Scaling(**weights["theta"])
        shape = jnp.broadcast_shapes(t.shape[:-1], observed.value.shape[:-1])

        def flat(values: Array) -> Array:
            return jnp.broadcast_to(values, (*shape, values.shape[-1])).reshape(-1, values.shape[-1])

        linked, observed = flat(scaling.inverse(t)), Observed(*map(flat, observed))
        total = mixture_log_prob(likelihood["prior"], linked) - scaling.forward(linked)[1].sum(-1)
        if "proposal" in weights:
            total += log_oversampling(weights["proposal"], linked)
        inputs = Scaling(**likelihood["inputs"]).forward(unbend(self.supports, linked))[0]
        for name, own in sorted(likelihood["members"].items()):
            total += own["share"] * self.members[name].first_log_prob(own, inputs, observed)
        return total.reshape(shape)

    def _member(self, kind: Any, number: int) -> Networks:
        config = dataclasses.replace(self.config, ensemble=())
        if kind != "likelihood":
            return single_networks(dataclasses.replace(config, kind=kind), self.supports, self.layout, self.module)
        own = config.likelihood
        components = own.components[number % len(own.components)]
        config = ModelConfig(kind="joint", hidden=own.hidden, components=components, residual=True)
        return LikelihoodNetworks(config, self.families, self.layout, columns=self.columns, whole=self.whole)


def single_networks(
    config: ModelConfig, supports: tuple[Support, ...], layout: Layout, module: nn.Module | None
) -> Networks:
    """Return the networks of `config.kind`."""
    families = tuple(support.family(config.family == "native") for support in supports)
    classes = tuple(len(support.labels) for support in supports if support.discrete)
    return (FlowNetworks if config.kind == "flow" else Networks)(config, families, layout, module, classes)


def build_networks(
    config: ModelConfig,
    supports: tuple[Support, ...],
    layout: Layout,
    module: nn.Module | None,
    columns: tuple[int, ...] = (),
    whole: tuple[bool, ...] = (),
) -> Networks | Ensemble:
    """Return the model that a resolved config describes. `columns` and `whole` are those of its likelihood."""
    single = single_networks(config, supports, layout, module)
    return Ensemble(config, single.families, supports, layout, module, columns, whole) if config.ensemble else single

"""The original project's networks, as functions of its parameter trees. Every size follows from the shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mdn_jax.distributions.copula import Copula
from mdn_jax.distributions.density import Density
from mdn_jax.distributions.gaussian_mixture import GaussianMixture
from mdn_jax.distributions.marginals import Marginals

Tree = dict[str, Any]
HEADS = {
    "gaussian": ("g_logits", "g_mu", "g_log_sigma"),
    "gamma": ("ga_logits", "ga_log_alpha", "ga_log_beta"),
    "beta": ("b_logits", "b_log_a", "b_log_b"),
    "negative_binomial": ("nb_logits", "nb_log_r", "nb_logit_p"),
}


def numbered(tree: Tree, prefix: str = "Dense_") -> list[Any]:
    """Return the subtrees whose names are the prefix and a number, in the order of those numbers."""
    by_number = {int(name.removeprefix(prefix)): part for name, part in tree.items() if name.startswith(prefix)}
    return [by_number[number] for number in sorted(by_number)]


def _dense(layer: Tree, h: Array) -> Array:
    """Apply a dense layer, or a stack of d of them with a kernel [d, in, out]."""
    return jnp.asarray(jnp.tensordot(h, layer["kernel"], (-1, -2), precision="highest") + layer["bias"])


def _trunk(layers: list[Tree], h: Array, activation: Callable[[Array], Array] = jax.nn.relu) -> Array:
    for index, layer in enumerate(layers):
        h = _dense(layer, activation(h) if index else h)
    return h


def _parameters(family: str, a: Array, b: Array) -> tuple[Array, Array]:
    """Turn the outputs of a family's two heads into its parameters, as the original does."""
    if family == "gaussian":
        return a, jnp.exp(b)
    return jnp.exp(a) + 1e-4, b if family == "negative_binomial" else jnp.exp(b) + 1e-4


def _stack(families: tuple[str, ...], heads: list[list[Array]]) -> Marginals:
    """Join each coordinate's heads (logits, a, b), all [B, K]. Smaller mixtures get components without weight."""
    K = max(logits.shape[-1] for logits, _, _ in heads)
    columns = []
    for family, (logits, a, b) in zip(families, heads, strict=True):
        padding = (0, 0), (0, K - logits.shape[-1])
        log_weights = jnp.pad(jax.nn.log_softmax(logits), padding, constant_values=-1e4)
        columns.append([log_weights, *(jnp.pad(part, padding, "edge") for part in _parameters(family, a, b))])
    return Marginals(families, *(jnp.stack(parts, 1) for parts in zip(*columns, strict=True)))


def _separate(trees: Tree, x: Array) -> Marginals:
    """Run one Gaussian MDN for each coordinate."""
    networks = [numbered(tree) for tree in numbered(trees, "ckpt_")]
    heads = [[_dense(head, _trunk(layers[:-3], x)) for head in layers[-3:]] for layers in networks]
    return _stack(("gaussian",) * len(heads), heads)


def _shared(tree: Tree, x: Array) -> Marginals:
    """Run one trunk with a stack of Gaussian heads."""
    h = _trunk(numbered(tree), x)
    logits, means = _dense(tree["VmapDense_0"], h), _dense(tree["VmapDense_1"], h)
    log_scales = tree["log_scales"] if "log_scales" in tree else _dense(tree["VmapDense_2"], h)
    scales = jnp.broadcast_to(jnp.exp(log_scales), means.shape)
    return Marginals(("gaussian",) * means.shape[1], jax.nn.log_softmax(logits), means, scales)


def _named(families: tuple[str, ...], tree: Tree, x: Array) -> Marginals:
    """Run one trunk with heads that are named after their families."""
    h = jax.nn.relu(_trunk(numbered(tree), x))
    return _stack(families, [[_dense(tree[name], h) for name in HEADS[family]] for family in families])


def _mixture(tree: Tree, x: Array, d: int) -> GaussianMixture:
    """Run the network of a Gaussian-mixture copula."""
    layers = numbered(tree)
    logits, means, packed = (_dense(head, _trunk(layers[:-3], x)) for head in layers[-3:])
    B, K = logits.shape
    rows, columns = np.tril_indices(d)
    packed = packed.reshape(B, K, len(rows)).swapaxes(1, 2)
    packed = jnp.where((rows == columns)[:, None], jax.nn.softplus(packed) + 1e-5, packed)
    factor = jnp.zeros((B, d, d, K), packed.dtype).at[:, rows, columns].set(packed)
    return GaussianMixture.from_factor(logits, means.reshape(B, K, d).swapaxes(1, 2), factor)


class ImplicitCopula(struct.PyTreeNode):
    """A copula given by y = network(z, x). An MDN for each coordinate of y stands in for its true marginal."""

    marginals: Marginals
    y_marginals: Marginals
    embedded_x: Array  # [..., width]
    network: Callable[[Array, Array], Array] = struct.field(pytree_node=False)
    z_width: int = struct.field(pytree_node=False)

    def log_prob(self, t: Array) -> Array:
        raise NotImplementedError("an implicit copula has no joint density; use sample or marginal_log_prob")

    def sample(self, key: Array, n: int) -> Array:
        y = self.network(jax.random.normal(key, (n, self.z_width)), self.embedded_x)
        return self.marginals.invert(self.y_marginals.score(y))


@dataclass(frozen=True)
class OriginalNetworks:
    """A model of the original project. Its weights are `marginals`, and optionally `copula` and `y_marginals`."""

    kind: Literal["separate", "shared", "named"]
    families: tuple[str, ...]
    implicit: bool

    @property
    def has_log_prob(self) -> bool:
        return not self.implicit

    def density(self, weights: Tree, x: Array) -> Density:
        tree = weights["marginals"]
        if self.kind == "named":
            marginals = _named(self.families, tree, x)
        else:
            marginals = _shared(tree, x) if self.kind == "shared" else _separate(tree, x)
        if not self.implicit:
            g = _mixture(weights["copula"], x, len(self.families)) if "copula" in weights else None
            return Copula(marginals, g)
        z_layer, x_layer, *layers = numbered(weights["copula"])

        def network(z: Array, embedded_x: Array) -> Array:
            both = [_dense(z_layer, z), jnp.broadcast_to(embedded_x, (len(z), len(embedded_x)))]
            return _trunk(layers, jnp.concatenate(both, -1), jax.nn.silu)

        y_marginals = _separate(weights["y_marginals"], x)
        return ImplicitCopula(marginals, y_marginals, _dense(x_layer, x), network, len(z_layer["kernel"]))

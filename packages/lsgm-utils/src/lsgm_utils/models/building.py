"""Building networks from a config or from a user's code, and checking that they fit their data."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lsgm_utils.diffusion.config import SDEConfig
from lsgm_utils.diffusion.sde import SDE, make_sde
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.conditioning import ClassEmbedding, Embedding, VectorEmbedding
from lsgm_utils.models.config import PriorConfig, VAEConfig
from lsgm_utils.models.light import light_latent_shape, light_networks
from lsgm_utils.models.mlp import ScoreMLP
from lsgm_utils.models.ncsnpp import NCSNpp
from lsgm_utils.models.normalisation import synchronise
from lsgm_utils.models.nvae import NVAE
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE, PairVAE, described, is_pair, padded
from lsgm_utils.probability.distributions import output_channels
from lsgm_utils.probability.tensors import Shape, format_shape
from trainkeel.commands import PYTHON_OBJECT, call_factory
from trainkeel.errors import UserError
from trainkeel.torch import evaluating

MAX_MLP_SIZE = 2**16
Networks = Mapping[str, Any] | None  # A caller's own networks: {"vae": (encoder, decoder), "prior": module}.


def own_network(networks: Networks, part: str) -> Any:
    """Return the caller's own network for "vae" or "prior", or None."""
    if unknown := sorted(set(networks or ()) - {"vae", "prior"}):
        raise UserError(f"networks: expected the keys vae and prior, got {unknown[0]!r}")
    return (networks or {}).get(part)


def build_vae(config: VAEConfig, shape: Shape, own: Any = None) -> VAE:
    """Build a VAE for images of `shape`. `own` is an (encoder, decoder) pair that replaces the backbone."""
    if config.decoder_dist == "dml" and shape[0] != 3:
        raise UserError(f"model.decoder_dist=dml is for 3 channels, and the images have {shape[0]}; use dl")
    if own is None and config.backbone == "nvae":
        return NVAE(config, shape)
    if own is None and config.backbone == "light":
        outputs = output_channels(config.decoder_dist, shape[0])
        vae = PairVAE(config, shape, *light_networks(config.light, padded(shape, config.padding), outputs))
        vae.latent_shapes = [light_latent_shape(config.light, vae.input_shape)]
        return vae
    pair = made_by_user(own, config.backbone, config.kwargs, "model.backbone", "vae")
    if not is_pair(pair, nn.Module):
        raise UserError(f"model.backbone: expected an (encoder, decoder) pair of modules, got a {type(pair).__name__}")
    vae = PairVAE(config, shape, *pair).cpu()
    synchronise(vae)
    with _trial_run(vae, "model.backbone", vae.input_shape):
        vae.find_latent_shape()
    return vae


def build_autoencoder(networks: object, shape: Shape) -> Autoencoder:
    """Wrap an external autoencoder for images of `shape`."""
    autoencoder = Autoencoder(networks, shape).cpu()
    with _trial_run(autoencoder, "autoencoder.source", shape):
        autoencoder.find_latent_shape()
    return autoencoder


def build_sde(config: SDEConfig) -> SDE:
    """Build the SDE of a config. Keys that are `auto` take the defaults of `make_sde`."""
    values = {key: value for key, value in dataclasses.asdict(config).items() if value != "auto"}
    try:
        return make_sde(**values)
    except ValueError as error:
        raise UserError(f"sde: {error}") from error


def build_prior(
    config: PriorConfig, sde: SDE, shape: Shape, own: Any = None, classes: Sequence[str] = (), vector_size: int = 0
) -> ScorePrior:
    """Build a prior for latents of `shape`, which is conditioned on `classes` or on vectors if the config says so.

    `own` is a network that replaces the backbone.
    """
    network = _score_network(config, sde, shape, own)
    # The built-in networks add the condition to their time features, which are wider than the time's embedding.
    width = config.embedding_dim * ({"mlp": 2, "ncsnpp": 4}.get(config.backbone, 1) if own is None else 1)
    embedding: Embedding | None = None
    if config.conditioning == "class":
        embedding = ClassEmbedding(classes, width)
    elif config.conditioning == "vector":
        embedding = VectorEmbedding(vector_size, width)
    return ScorePrior(config, network, sde, shape, embedding)


def _score_network(config: PriorConfig, sde: SDE, shape: Shape, own: Any) -> nn.Module:
    got = format_shape(shape)
    if own is None and config.backbone == "mlp":
        if math.prod(shape) > MAX_MLP_SIZE:
            raise UserError(f"model.backbone=mlp is limited to {MAX_MLP_SIZE:,} latent elements, not {got}; use ncsnpp")
        return ScoreMLP(config, sde, math.prod(shape))
    if own is None and config.backbone == "ncsnpp":
        if len(shape) != 3:
            raise UserError(f"model.backbone=ncsnpp needs latents [C, H, W], not {got}; use mlp")
        halvings = len(config.channel_mult) - 1
        if math.gcd(*shape[1:]) % 2**halvings:
            raise UserError(f"model.channel_mult halves the latents {halvings} times, too often for {got}")
        return NCSNpp(config, shape[0], max(shape[1:]))
    network = made_by_user(own, config.backbone, config.kwargs, "model.backbone", "prior")
    if not isinstance(network, nn.Module):
        raise UserError(f"model.backbone: expected a torch.nn.Module, got a {type(network).__name__}")
    synchronise(network.cpu())
    z = torch.zeros(2, *shape)
    condition = [] if config.conditioning == "none" else [torch.zeros(2, config.embedding_dim)]
    key = "model.backbone, called with (z, t, condition)," if condition else "model.backbone"
    with _trial_run(network, key, shape):
        output = network(z, torch.ones(2), *condition)
    if getattr(output, "shape", None) != z.shape:
        raise UserError(f"model.backbone must give a tensor like its input, {described(z)}, not {described(output)}")
    return network


def made_by_user(own: Any, name: str, kwargs: Mapping[str, Any], key: str, part: str) -> Any:
    """Return the caller's object `own`, or else call the `module:factory` that the config names at `key`."""
    if own is None and name == PYTHON_OBJECT:
        raise UserError(f"{key} was a Python object; pass one like it again, as networks={{{part!r}: ...}}")
    return call_factory(name, kwargs, key) if own is None else own


@contextmanager
def _trial_run(network: nn.Module, key: str, shape: Shape) -> Iterator[None]:
    """Put a user's network in eval mode for a first call, and report its failure as a one-line `UserError`."""
    try:
        with evaluating(network):
            yield
    except (RuntimeError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{key} fails on inputs of {format_shape(shape)}: {cause}") from error

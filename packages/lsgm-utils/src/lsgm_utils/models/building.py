"""Building networks from a config or from a user's code, and checking that they fit their data."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lsgm_utils.diffusion.config import SDEConfig
from lsgm_utils.diffusion.sde import SDE, make_sde
from lsgm_utils.models.autoencoder import Autoencoder
from lsgm_utils.models.config import PriorConfig, VAEConfig
from lsgm_utils.models.light import light_networks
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
        vae.latent_shapes = [(config.light.latents,)]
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


def build_prior(config: PriorConfig, sde: SDE, shape: Shape, own: Any = None) -> ScorePrior:
    """Build a prior for latents of `shape`. `own` is a network of (z, t) that replaces the backbone."""
    got = format_shape(shape)
    if own is None and config.backbone == "mlp":
        if math.prod(shape) > MAX_MLP_SIZE:
            raise UserError(f"model.backbone=mlp is limited to {MAX_MLP_SIZE:,} latent elements, not {got}; use ncsnpp")
        return ScorePrior(config, ScoreMLP(config, sde, math.prod(shape)), sde, shape)
    if own is None and config.backbone == "ncsnpp":
        if len(shape) != 3:
            raise UserError(f"model.backbone=ncsnpp needs latents [C, H, W], not {got}; use mlp")
        halvings = len(config.channel_mult) - 1
        if math.gcd(*shape[1:]) % 2**halvings:
            raise UserError(f"model.channel_mult halves the latents {halvings} times, too often for {got}")
        return ScorePrior(config, NCSNpp(config, shape[0], max(shape[1:])), sde, shape)
    network = made_by_user(own, config.backbone, config.kwargs, "model.backbone", "prior")
    if not isinstance(network, nn.Module):
        raise UserError(f"model.backbone: expected a torch.nn.Module, got a {type(network).__name__}")
    synchronise(network.cpu())
    z = torch.zeros(2, *shape)
    with _trial_run(network, "model.backbone", shape):
        output = network(z, torch.ones(2))
    if getattr(output, "shape", None) != z.shape:
        raise UserError(f"model.backbone must give a tensor like its input, {described(z)}, not {described(output)}")
    return ScorePrior(config, network, sde, shape)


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

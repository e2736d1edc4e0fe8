"""From a config, or a user's own code, to networks that are known to fit their data."""

import dataclasses
import math
from collections.abc import Callable, Mapping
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
from lsgm_utils.models.vae import VAE, PairVAE, Shape, described, padded
from lsgm_utils.probability.distributions import output_channels
from trainkeel.commands import PYTHON_OBJECT, call_factory
from trainkeel.errors import UserError
from trainkeel.torch import evaluating

MAX_MLP_SIZE = 2**16
Networks = Mapping[str, Any] | None  # A caller's own: "vae", an (encoder, decoder) pair, and "prior", a module.


def own_network(networks: Networks, part: str) -> Any:
    if unknown := sorted(set(networks or ()) - {"vae", "prior"}):
        raise UserError(f"networks: expected the keys vae and prior, got {unknown[0]!r}")
    return (networks or {}).get(part)


def build_vae(config: VAEConfig, shape: Shape, own: Any = None) -> VAE:
    """For images of `shape`. `own` is an (encoder, decoder) pair in place of the backbone."""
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
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(x, nn.Module) for x in pair)):
        raise UserError(f"model.backbone: expected an (encoder, decoder) pair of modules, got a {type(pair).__name__}")
    vae = PairVAE(config, shape, *pair).cpu()
    synchronise(vae)
    _try(vae, vae.find_latent_shape, "model.backbone", vae.input_shape)
    return vae


def build_autoencoder(networks: object, shape: Shape) -> Autoencoder:
    autoencoder = Autoencoder(networks, shape).cpu()
    _try(autoencoder, autoencoder.find_latent_shape, "autoencoder.source", shape)
    return autoencoder


def build_sde(config: SDEConfig) -> SDE:
    values = {key: value for key, value in dataclasses.asdict(config).items() if value != "auto"}
    try:
        return make_sde(**values)
    except ValueError as error:
        raise UserError(f"sde: {error}") from error


def build_prior(config: PriorConfig, sde: SDE, shape: Shape, own: Any = None) -> ScorePrior:
    """For latents of `shape`. `own` is a network of (z, t) in place of `config.backbone`."""
    sizes = "×".join(map(str, shape))
    if own is None and config.backbone == "mlp":
        if math.prod(shape) > MAX_MLP_SIZE:
            raise UserError(
                f"model.backbone=mlp is limited to {MAX_MLP_SIZE:,} latent elements, not {sizes}; use ncsnpp"
            )
        return ScorePrior(config, ScoreMLP(config, sde, math.prod(shape)), sde, shape)
    if own is None and config.backbone == "ncsnpp":
        if len(shape) != 3:
            raise UserError(f"model.backbone=ncsnpp needs latents [C, H, W], not {sizes}; use mlp")
        if math.gcd(*shape[1:]) % 2 ** (halvings := len(config.channel_mult) - 1):
            raise UserError(f"model.channel_mult halves the latents {halvings} times, too often for {sizes}")
        return ScorePrior(config, NCSNpp(config, shape[0], max(shape[1:])), sde, shape)
    network = made_by_user(own, config.backbone, config.kwargs, "model.backbone", "prior")
    if not isinstance(network, nn.Module):
        raise UserError(f"model.backbone: expected a torch.nn.Module, got a {type(network).__name__}")
    synchronise(network.cpu())

    def check() -> None:
        z = torch.zeros(2, *shape)
        if getattr(output := network(z, torch.ones(2)), "shape", None) != z.shape:
            raise UserError(
                f"model.backbone must give a tensor like its input, {described(z)}, not {described(output)}"
            )

    _try(network, check, "model.backbone", shape)
    return ScorePrior(config, network, sde, shape)


def made_by_user(own: Any, name: str, kwargs: Mapping[str, Any], key: str, part: str) -> Any:
    if own is None and name == PYTHON_OBJECT:
        raise UserError(f"{key} was a Python object; pass one like it again, as networks={{{part!r}: ...}}")
    return call_factory(name, kwargs, key) if own is None else own


def _try(network: nn.Module, action: Callable[[], None], key: str, shape: Shape) -> None:
    try:
        with evaluating(network):
            action()
    except (RuntimeError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{key} fails on inputs of {'×'.join(map(str, shape))}: {cause}") from error

"""Frozen external autoencoders. Their decoders have no likelihood, so a prior on their latents gives no bound."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lsgm_utils.data.pixels import Pixels
from lsgm_utils.models.vae import described, is_pair
from lsgm_utils.probability.tensors import Shape, format_shape
from trainkeel.errors import UserError, import_extra
from trainkeel.io import hub_id, to_json

KEY = "autoencoder.source"
DIFFUSERS_PREFIXES = ("Autoencoder", "VQModel")


class Autoencoder(nn.Module):
    """Wraps a module with `encode` and `decode`, as in diffusers, or an (encoder, decoder) pair.

    The encoder maps images in [−1, 1] to latents [B, C, ...], to (μ, ln σ), or to an object with `latent_dist`.
    """

    latent_shape: Shape
    modelled_groups = 1
    pixels = Pixels()  # The images reach the encoder unchanged.

    def __init__(self, networks: Any, shape: Shape) -> None:
        super().__init__()
        if is_pair(networks, nn.Module):
            networks = nn.ModuleDict({"encode": networks[0], "decode": networks[1]})
        if not isinstance(networks, nn.Module) or not (hasattr(networks, "encode") and hasattr(networks, "decode")):
            expected = "a module with encode and decode, or an (encoder, decoder) pair of modules"
            raise UserError(f"{KEY}: expected {expected}, got a {type(networks).__name__}")
        self.networks: Any = networks.float()
        self.shape = shape
        self.requires_grad_(False).eval()

    def find_latent_shape(self) -> None:
        """Encode and decode once to set `latent_shape`, and refuse outputs of the wrong shape."""
        mean, _ = self.moments(torch.zeros(2, *self.shape))
        self.latent_shape = tuple(mean.shape[1:])
        images = self.decode(mean)
        if images.shape[1:] != self.shape:
            sizes = f"{described(images)} for images of {format_shape(self.shape)}"
            raise UserError(f"{KEY} decodes to {sizes}; set data.image_size to a size that it keeps")

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the posterior's μ and ln σ. The second is None if the encoder is deterministic."""
        output = self.networks.encode(x)
        if hasattr(output, "latent_dist"):
            return output.latent_dist.mean.float(), output.latent_dist.logvar.float() / 2
        if is_pair(output, Tensor):
            return output[0].float(), output[1].float()
        return _tensor(output, "encoder", "latents", "latent"), None

    def decode(self, z: Tensor) -> Tensor:
        return _tensor(self.networks.decode(z), "decoder", "sample")

    @property
    def diffusers_config(self) -> dict[str, Any] | None:
        """The config that rebuilds one of diffusers' own classes without the user's code, or None for other classes."""
        kind = type(self.networks)
        if not kind.__module__.startswith("diffusers."):
            return None
        settings = {key: value for key, value in self.networks.config.items() if not key.startswith("_")}
        return dict(json.loads(to_json(settings)), _class_name=kind.__name__)


def _tensor(output: object, half: str, *names: str) -> Tensor:
    """Return the tensor that the encoder or decoder gave, directly or as an attribute with one of these names."""
    value = next((getattr(output, name) for name in names if hasattr(output, name)), output)
    if not isinstance(value, Tensor) or value.ndim < 2:
        raise UserError(f"{KEY}: its {half} must give a tensor [B, C, ...], not {described(value)}")
    return value.float()


def is_diffusers_folder(path: Path) -> bool:
    """Say whether `path` holds a diffusers pipeline or a single diffusers model."""
    return path.is_dir() and ((path / "model_index.json").is_file() or any(path.glob("diffusion_pytorch_model*")))


def load_diffusers(name: str, kwargs: Mapping[str, Any]) -> Any:
    """Load an autoencoder, or that of a pipeline, from a folder or a hub id. Only safetensors files are read."""
    if named := hub_id(name):
        name = name.removeprefix(named[1] or "")
    elif not Path(name).is_dir():
        raise UserError(f"{KEY}={name}: expected a diffusers folder, a hub id or module:factory")
    if Path(name).is_dir() and not any(Path(name).rglob("*.safetensors")):
        raise UserError(f"{KEY}={name} holds no safetensors file, and pickled weights are never loaded")
    library = import_extra("diffusers", "lsgm-utils", "diffusers")
    options = ({"subfolder": "vae"} if (Path(name) / "model_index.json").is_file() else {}) | dict(kwargs)
    try:
        kind = _diffusers_class(library.AutoencoderKL.load_config(name, **options))
        model, report = kind.from_pretrained(name, **options | {"use_safetensors": True, "output_loading_info": True})
    except UserError:
        raise
    except Exception as error:  # Hubs and their clients raise many types of exception.
        raise UserError(f"{KEY}={name} could not be loaded: {str(error).strip().partition(chr(10))[0]}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{KEY}={name}: its files lack {len(missing)} of the model's weights, such as {missing[0]}")
    return model


def build_diffusers(config: Mapping[str, Any]) -> Any:
    """Build an autoencoder with random weights from a stored `diffusers_config`."""
    return _diffusers_class(config).from_config(dict(config))


def _diffusers_class(config: Mapping[str, Any]) -> Any:
    library = import_extra("diffusers", "lsgm-utils", "diffusers")
    name = str(config.get("_class_name"))
    if not name.startswith(DIFFUSERS_PREFIXES) or not hasattr(library, name):
        raise UserError(f"{KEY} is a {name}, not one of diffusers' autoencoders")
    return getattr(library, name)

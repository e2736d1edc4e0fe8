"""Frozen autoencoders from elsewhere. They have no likelihood, so a prior on their latents gives no bound."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lsgm_utils.data.pixels import Pixels
from lsgm_utils.models.vae import Shape, described
from trainkeel.errors import UserError, import_extra
from trainkeel.io import hub_id, to_json

KEY = "autoencoder.source"
DIFFUSERS_PREFIXES = ("Autoencoder", "VQModel")


class Autoencoder(nn.Module):
    """Wraps a module with `encode` and `decode`, as in diffusers, or an (encoder, decoder) pair.

    The encoder maps images in [−1, 1] to latents [B, C, ...], to (μ, ln σ), or to an object with `latent_dist`.
    """

    latent_shape: Shape
    pixels = Pixels()

    def __init__(self, networks: object, shape: Shape) -> None:
        super().__init__()
        if (
            isinstance(networks, tuple | list)
            and len(networks) == 2
            and all(isinstance(x, nn.Module) for x in networks)
        ):
            networks = nn.ModuleDict({"encode": networks[0], "decode": networks[1]})
        if not isinstance(networks, nn.Module) or not (hasattr(networks, "encode") and hasattr(networks, "decode")):
            expected = "a module with encode and decode, or an (encoder, decoder) pair of modules"
            raise UserError(f"{KEY}: expected {expected}, got a {type(networks).__name__}")
        self.networks: Any = networks.float()
        self.shape = shape
        self.requires_grad_(False).eval()

    def find_latent_shape(self) -> None:
        """Try both halves, and refuse outputs of the wrong shape."""
        mean, _ = self.moments(torch.zeros(2, *self.shape))
        self.latent_shape = tuple(mean.shape[1:])
        if (images := self.decode(mean)).shape[1:] != self.shape:
            sizes = f"{described(images)} for images of {'×'.join(map(str, self.shape))}"
            raise UserError(f"{KEY} decodes to {sizes}; set data.image_size to a size that it keeps")

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """μ, and ln σ unless the encoder is deterministic."""
        output = self.networks.encode(x)
        if hasattr(output, "latent_dist"):
            return output.latent_dist.mean.float(), output.latent_dist.logvar.float() / 2
        if isinstance(output, tuple | list) and len(output) == 2 and all(isinstance(x, Tensor) for x in output):
            return output[0].float(), output[1].float()
        return _tensor(output, "encoder", "latents", "latent"), None

    def decode(self, z: Tensor) -> Tensor:
        return _tensor(self.networks.decode(z), "decoder", "sample")

    @property
    def diffusers_config(self) -> dict[str, Any] | None:
        """What builds it again without the user's code, if it is one of diffusers' own classes."""
        kind = type(self.networks)
        if not kind.__module__.startswith("diffusers."):
            return None
        settings = {key: value for key, value in self.networks.config.items() if not key.startswith("_")}
        return dict(json.loads(to_json(settings)), _class_name=kind.__name__)


def _tensor(output: object, half: str, *names: str) -> Tensor:
    value = next((getattr(output, name) for name in names if hasattr(output, name)), output)
    if not isinstance(value, Tensor) or value.ndim < 2:
        raise UserError(f"{KEY}: its {half} must give a tensor [B, C, ...], not {described(value)}")
    return value.float()


def is_diffusers_folder(path: Path) -> bool:
    weights = (file.name for file in path.glob("diffusion_pytorch_model*"))
    return path.is_dir() and ((path / "model_index.json").is_file() or any(weights))


def load_diffusers(name: str, kwargs: Mapping[str, Any]) -> nn.Module:
    """From a folder or a hub id, of an autoencoder or of a pipeline that has one. Only safetensors are read."""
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
    except Exception as error:  # Hubs and their clients fail with many types.
        raise UserError(f"{KEY}={name} could not be loaded: {str(error).strip().partition(chr(10))[0]}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{KEY}={name}: its files lack {len(missing)} of the model's weights, such as {missing[0]}")
    loaded: nn.Module = model
    return loaded


def build_diffusers(config: Mapping[str, Any]) -> nn.Module:
    model: nn.Module = _diffusers_class(config).from_config(dict(config))
    return model


def _diffusers_class(config: Mapping[str, Any]) -> Any:
    library, name = import_extra("diffusers", "lsgm-utils", "diffusers"), str(config.get("_class_name"))
    if not name.startswith(DIFFUSERS_PREFIXES) or not hasattr(library, name):
        raise UserError(f"{KEY} is a {name}, not one of diffusers' autoencoders")
    return getattr(library, name)

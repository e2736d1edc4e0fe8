"""Loading and exporting the trained models in runs, checkpoints and exports."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lsgm_utils.config import PATH_KEYS, PriorTrainConfig, TrainConfig
from lsgm_utils.models import building
from lsgm_utils.models.autoencoder import Autoencoder, build_diffusers
from lsgm_utils.models.building import Networks, own_network
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE
from lsgm_utils.original.data_files import read_data
from lsgm_utils.probability.tensors import format_shape
from trainkeel.commands import PYTHON_OBJECT, Weights, untrusted_code
from trainkeel.config import load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import ImageModel
from trainkeel.vision.sources import Store

PACKAGE = "lsgm-utils"
PARTS = ("vae", "prior")
M = TypeVar("M", bound=nn.Module)


def describe(model: LSGM, **more: Any) -> dict[str, Any]:
    """Return what a checkpoint needs, besides its config and weights, to build the networks again."""
    info: dict[str, Any] = {"package": PACKAGE, "version": Stored.version, **more}
    info["stage"] = 1 if model.prior is None else 2
    if isinstance(model.vae, VAE):
        info["vae"] = {"shape": model.vae.shape, "config": to_dict(model.vae.config)}
    elif model.vae is not None:
        info["vae"] = {"shape": model.vae.shape, "diffusers": model.vae.diffusers_config}
    if model.prior is not None:
        info["prior"] = {"shape": model.prior.shape}
        if model.prior.embedding is not None:
            info["prior"] |= {"classes": model.prior.classes, "vector_size": model.prior.vector_size}
    return info


def require_shape(images: ImageSet, vae: VAE | Autoencoder | None) -> ImageSet:
    """Return the images, after checking that they have the shape that the autoencoder takes."""
    if vae is not None and images.shape != vae.shape:
        found, taken = format_shape(images.shape), format_shape(vae.shape)
        raise UserError(f"data.channels and data.image_size give images of {found}; the model takes {taken}")
    return images


class Stored(ImageModel[TrainConfig | PriorTrainConfig]):
    """A verified checkpoint or export of this package."""

    package = PACKAGE
    schemas = (TrainConfig, PriorTrainConfig)
    trained_parts = PARTS
    path_keys = PATH_KEYS

    def refuse_foreign(self) -> None:
        if self.path.is_file() and self.path.suffix.lower() in (".pt", ".pth"):
            raise UserError(f"{self.path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")

    def read_source(self, path: Path) -> Store | None:
        return read_data(path)

    def model(self, networks: Networks = None) -> LSGM:
        """Build the stored model, in eval mode on the CPU."""
        with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's random generator.
            vae = self.vae(own_network(networks, "vae"))
            prior = self.prior(own_network(networks, "prior"))
        return LSGM(vae, prior, self.config.sampling, self.config.likelihood).eval()

    def image_model(self, networks: Networks = None) -> LSGM:
        """Build the stored model for a command that needs its autoencoder."""
        if "vae" not in self.info:
            raise UserError(f"{self.path} is a prior on an array of latents, so it has no autoencoder")
        return self.model(networks)

    def vae(self, own: Any) -> VAE | Autoencoder | None:
        """Build the stored VAE or autoencoder, if there is one. `own` is the caller's networks for it, or None."""
        metadata = self.info.get("vae")
        if metadata is None:
            return None
        if "config" in metadata:
            config = load_config(VAEConfig, metadata["config"])
            self._refuse_code(config.backbone, own)
            return self._loaded(building.build_vae(config, tuple(metadata["shape"]), own), "vae")
        assert isinstance(self.config, PriorTrainConfig)
        if metadata["diffusers"]:
            networks = build_diffusers(metadata["diffusers"])
        else:
            source = str(self.config.autoencoder.source)
            self._refuse_code(source, own)
            networks = building.made_by_user(own, source, self.config.autoencoder.kwargs, "autoencoder.source", "vae")
        return self._loaded(building.build_autoencoder(networks, tuple(metadata["shape"])), "vae")

    def prior(self, own: Any) -> ScorePrior | None:
        """Build the stored prior, if there is one. `own` is the caller's network for it, or None."""
        if not isinstance(self.config, PriorTrainConfig):
            return None
        self._refuse_code(self.config.model.backbone, own)
        sde, metadata = building.build_sde(self.config.sde), self.info["prior"]
        conditions = metadata.get("classes", ()), metadata.get("vector_size", 0)
        return self._loaded(
            building.build_prior(self.config.model, sde, tuple(metadata["shape"]), own, *conditions), "prior"
        )

    def _refuse_code(self, name: str, own: object) -> None:
        """Refuse to import the factory that a stored config names, unless the caller has allowed it."""
        if own is None and not self.allow_code and name not in ("light", "nvae", "mlp", "ncsnpp", PYTHON_OBJECT):
            raise untrusted_code(self.path, name)

    def _loaded(self, model: M, part: str) -> M:
        try:
            model.load_state_dict(self.read(part))
        except RuntimeError as error:
            cause = str(error).partition("\n")[2].strip()[:200]
            raise UserError(f"the weights in {self.path} do not fit the {part} that was built: {cause}") from error
        return model.eval()


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    device: str | torch.device = "cpu",
    allow_code: bool = False,
    networks: Networks = None,
) -> LSGM:
    """Load the model of a run or an export.

    Args:
        path: A run folder, a checkpoint or an export.
        checkpoint: "best", "last" or a step. If the run ranks no checkpoints, "best" is the last.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.
        device: Where to put the model.
        allow_code: Whether to import a `module:factory` that the stored config names for a network.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        The model, in eval mode.

    Raises:
        UserError: If `path` holds no intact model of this package, or the model needs code that is not allowed.

    Example:
        >>> from lsgm_utils import train
        >>> _ = train("vae", preset="tiny", overrides=["run.steps=1", "eval.shown=0"])
        >>> load_model("vae").sample(2).shape
        torch.Size([2, 1, 28, 28])
    """
    return Stored(path, checkpoint, weights, allow_code=allow_code).model(networks).to(device)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's weights and config to a folder, without optimizers or history.

    Args:
        path: A run folder, a checkpoint or an export.
        out: The folder to write.
        checkpoint: "best", "last" or a step.
        weights: "ema", "raw", or "auto" for the EMA weights where there are any.

    Returns:
        The export's path.

    Raises:
        UserError: If `path` holds no intact model of this package, or `out` would replace one of its inputs.
    """
    stored = Stored(path, checkpoint, weights)
    return stored.export(out, [part for part in PARTS if part in stored.info])

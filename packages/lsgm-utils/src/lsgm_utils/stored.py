"""Trained models on disk: runs, checkpoints and exports."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lsgm_utils.config import PATH_KEYS, PriorTrainConfig, TrainConfig
from lsgm_utils.data.original_files import read_original_data
from lsgm_utils.models.autoencoder import Autoencoder, build_diffusers
from lsgm_utils.models.building import (
    Networks,
    build_autoencoder,
    build_prior,
    build_sde,
    build_vae,
    made_by_user,
    own_network,
)
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.prior import ScorePrior
from lsgm_utils.models.vae import VAE
from trainkeel.commands import PYTHON_OBJECT, Weights, untrusted_code
from trainkeel.config import load_config, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.vision import ImageSet
from trainkeel.vision.commands import ImageModel
from trainkeel.vision.sources import Store

PACKAGE = "lsgm-utils"
PARTS = ("vae", "prior")
NO_DATA = "<not set>"  # The data.source of an imported model or a published preset.
M = TypeVar("M", bound=nn.Module)


def describe(model: LSGM, **more: Any) -> dict[str, Any]:
    """What a checkpoint needs, besides its config and weights, to build the networks again."""
    info: dict[str, Any] = {"package": PACKAGE, "version": Stored.version, **more}
    info["stage"] = 1 if model.prior is None else 2
    if isinstance(model.vae, VAE):
        info["vae"] = {"shape": model.vae.shape, "config": to_dict(model.vae.config)}
    elif model.vae is not None:
        info["vae"] = {"shape": model.vae.shape, "diffusers": model.vae.diffusers_config}
    return info | ({} if model.prior is None else {"prior": {"shape": model.prior.shape}})


def require_shape(images: ImageSet, vae: VAE | Autoencoder | None) -> ImageSet:
    if vae is not None and images.shape != vae.shape:
        found, taken = ("×".join(map(str, shape)) for shape in (images.shape, vae.shape))
        raise UserError(f"data.channels and data.image_size give images of {found}; the model takes {taken}")
    return images


class Stored(ImageModel[TrainConfig | PriorTrainConfig]):
    """A verified checkpoint or export of this package."""

    package, schemas, trained_parts, path_keys = PACKAGE, (TrainConfig, PriorTrainConfig), PARTS, PATH_KEYS

    def refuse_foreign(self) -> None:
        if self.path.is_file() and self.path.suffix.lower() in (".pt", ".pth"):
            raise UserError(f"{self.path} looks like a checkpoint of the original; convert it with `{PACKAGE} import`")

    def read_source(self, path: Path) -> Store | None:
        return read_data(path)

    def model(self, networks: Networks = None) -> LSGM:
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            parts = self.vae(own_network(networks, "vae")), self._prior(networks)
        return LSGM(*parts, self.config.sampling, self.config.likelihood).eval()

    def vae(self, own: Any) -> VAE | Autoencoder | None:
        if (about := self.info.get("vae")) is None:
            return None
        if "config" in about:
            config = load_config(VAEConfig, about["config"])
            self._refuse_code(config.backbone, own)
            return self._loaded(build_vae(config, tuple(about["shape"]), own), "vae")
        assert isinstance(self.config, PriorTrainConfig)
        if about["diffusers"]:
            made = build_diffusers(about["diffusers"])
        else:
            source, kwargs = str(self.config.autoencoder.source), self.config.autoencoder.kwargs
            self._refuse_code(source, own)
            made = made_by_user(own, source, kwargs, "autoencoder.source", "vae")
        return self._loaded(build_autoencoder(made, tuple(about["shape"])), "vae")

    def _prior(self, networks: Networks) -> ScorePrior | None:
        if not isinstance(config := self.config, PriorTrainConfig):
            return None
        own, shape = own_network(networks, "prior"), tuple(self.info["prior"]["shape"])
        self._refuse_code(config.model.backbone, own)
        return self._loaded(build_prior(config.model, build_sde(config.sde), shape, own), "prior")

    def _refuse_code(self, name: str, own: object) -> None:
        if own is None and not self.allow_code and name not in ("light", "nvae", "mlp", "ncsnpp", PYTHON_OBJECT):
            raise untrusted_code(self.path, name)

    def _loaded(self, model: M, part: str) -> M:
        try:
            model.load_state_dict(self.read(part))
        except RuntimeError as error:
            cause = str(error).partition("\n")[2].strip()[:200]
            raise UserError(f"the weights in {self.path} do not fit the {part} that was built: {cause}") from error
        return model.eval()


def read_data(path: Path) -> Store | None:
    """This package's own kinds of `data.source`."""
    if str(path) == NO_DATA:
        raise UserError("data.source is not set: an imported model or a published preset names no images")
    return read_original_data(path)


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    device: str | torch.device = "cpu",
    allow_code: bool = False,
    networks: Networks = None,
) -> LSGM:
    """The model of a run or an export, in eval mode.

    Args:
        checkpoint: `best` (the last, if the run ranks none), `last`, or a step.
        weights: `auto` takes the EMA where there is one.
        allow_code: Import the `module:factory` that the model names for a network.
        networks: Your own networks, as for `train`, to load the weights into.
    """
    return Stored(path, checkpoint, weights, allow_code=allow_code).model(networks).to(device)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's weights and config, without optimizers or history, into the folder `out`."""
    stored = Stored(path, checkpoint, weights)
    return stored.export(out, [part for part in PARTS if part in stored.info])

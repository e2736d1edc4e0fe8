"""Load and export trained models: runs, checkpoints and exports."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from layered_flux.config import PATH_KEYS, TrainConfig, refuse_idle_for_codec
from layered_flux.formats.digests import digest_of
from layered_flux.posters.splitter import METHOD, PosterSplitter, networks_with
from trainkeel.checkpoints import MANIFEST
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike, sha256
from trainkeel.torch import Runtime
from trainkeel.vision.commands import ImageModel

# FLUX's libraries take seconds to import, and the poster splitter needs none of them.
if TYPE_CHECKING:
    from layered_flux.models.model import LayeredFlux
    from layered_flux.models.tuning import FineTuneWeights

log = logging.getLogger(__name__)
PACKAGE, PART = "layered-flux", "network"
INFO = {"package": PACKAGE, "version": ImageModel.version, "stage": 1}
# The keys that may be overridden when a model is loaded.
SAMPLING_KEYS = ("sampling.", *(f"base.{key}" for key in PATH_KEYS["base"]), "base.loras", "model.size")


def new_model(
    config: TrainConfig,
    device: torch.device,
    dtype: torch.dtype,
    tuning: "FineTuneWeights | None" = None,
    offload: bool = False,
    on_host: bool = False,
) -> "LayeredFlux":
    """Build a pixel model with random weights, or load a frozen FLUX in `dtype`. `flux_model` explains the options."""
    from layered_flux.models.codecs import PixelCodec
    from layered_flux.models.model import LayeredFlux
    from layered_flux.models.network import pixel_network
    from layered_flux.models.noise_schedule import PIXELS, Schedule

    if config.model.codec == "vae":
        from layered_flux.models.pretrained import flux_model

        return flux_model(config, tuning, device, dtype, offload, on_host)
    if offload:
        raise UserError("offloading is for FLUX models; this one has the pixel codec")
    network, codec = pixel_network(config.model), PixelCodec(config.model.grid)
    return LayeredFlux(config.model, config.sampling, network, codec, Schedule(PIXELS)).to(device).eval()


def dtype_of(runtime: Runtime) -> torch.dtype:
    """Return the dtype for frozen weights at the runtime's precision."""
    return torch.bfloat16 if runtime.config.precision == "bf16" else torch.float32


class Stored(ImageModel[Any]):
    """A verified checkpoint or export of this package."""

    config: TrainConfig
    package = PACKAGE
    schemas = (TrainConfig,)
    trained_parts = (PART,)
    path_keys = PATH_KEYS

    def refuse_foreign(self) -> None:
        if self.path.suffix.lower() in (".yaml", ".yml") or (self.path / "layer_pe.pth").exists():
            raise UserError(f"{self.path} looks like the original's; convert its infer.yaml with `{PACKAGE} import`")

    @property
    def fingerprint(self) -> str:
        """A digest of the weights and of the settings that affect a result."""
        config, weights = self.config, sha256(self.checkpoint.path / MANIFEST)
        if config.model.codec == "poster":
            return digest_of(weights, METHOD)
        return digest_of(weights, config.sampling, config.model.size, config.base.files)

    def tuning(self) -> "FineTuneWeights":
        """Read the trained weights of a FLUX fine-tune."""
        from layered_flux.models.tuning import FineTuneWeights

        return FineTuneWeights.from_tensors(self.read(PART), self.config.lora, self.path)

    def model(self, device: torch.device, dtype: torch.dtype, offload: bool = False) -> "LayeredFlux | PosterSplitter":
        """Build the model and load its weights. `dtype` and `offload` are for FLUX models."""
        if self.config.model.codec == "poster":
            refuse_idle_for_codec(self.changed, self.config)
            if offload:
                raise UserError("offloading is for FLUX models; this one is a poster splitter")
            return PosterSplitter(networks_with(self.read(PART)).to(device))
        with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's random generator.
            if self.config.model.codec == "vae":
                self._check_base()
                return new_model(self.config, device, dtype, self.tuning(), offload)
            refuse_idle_for_codec(self.changed, self.config)
            model = new_model(self.config, device, dtype, None, offload)
        model.network.load_state_dict(self.read(PART))
        return model.requires_grad_(False)

    def _check_base(self) -> None:
        """Refuse missing base weights, and warn about any that differ from those used in training."""
        from layered_flux.models.pretrained import base_identity, check_base

        check_base(self.config.base)
        known = self.checkpoint.about.get("identity", {})
        for key, fingerprint in base_identity(self.config.base).items():
            if known.get(key, fingerprint) != fingerprint:
                log.warning("%s holds other weights than those that %s was made with", key, self.path)


def load_model(
    path: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    offload: bool = False,
    overrides: Overrides = (),
) -> "LayeredFlux | PosterSplitter":
    """Load the model of a run, a checkpoint or an export.

    Args:
        path: The folder of the run, checkpoint or export.
        checkpoint: `best`, `last` or a step. `best` is the last one if the run ranks none.
        weights: `auto` or `raw`. This package keeps no EMA weights.
        device: The device to put the model on.
        dtype: The dtype of a FLUX model's frozen weights.
        offload: Keep a FLUX model's blocks and text encoders in CPU memory, and move each to `device` as it runs.
        overrides: Changes to `sampling.` keys, to `model.size`, or to `base.` paths that have moved.

    Returns:
        The model in eval mode: a `PosterSplitter` if `model.codec` is poster, and otherwise a `LayeredFlux`.

    Raises:
        UserError: If `path` holds no intact model of this package, or an option does not apply to it.
    """
    return Stored(path, checkpoint, weights, overrides, SAMPLING_KEYS).model(torch.device(device), dtype, offload)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's trained weights and config, without optimizers or history.

    Args:
        path: The folder of a run, a checkpoint or an export.
        out: The folder to write. An earlier export in it is replaced.
        checkpoint: `best`, `last` or a step.
        weights: `auto` or `raw`. This package keeps no EMA weights.

    Returns:
        The export's folder.

    Raises:
        UserError: If `path` holds no intact model, or `out` holds anything other than an export.
    """
    return Stored(path, checkpoint, weights).export(out, [PART])

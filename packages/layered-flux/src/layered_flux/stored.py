"""Trained models on disk: runs, checkpoints and exports."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from layered_flux.config import TrainConfig
from layered_flux.configure import PATH_KEYS, refuse_idle_for_codec
from layered_flux.formats.digests import digest_of
from layered_flux.posters.splitter import METHOD, PosterSplitter, networks_with
from trainkeel.checkpoints import MANIFEST, write_export
from trainkeel.commands import Weights
from trainkeel.config import Overrides, to_dict
from trainkeel.errors import UserError
from trainkeel.io import PathLike, sha256
from trainkeel.torch import Runtime
from trainkeel.vision.commands import ImageModel

# FLUX's libraries take seconds to import, and the poster splitter needs none of them.
if TYPE_CHECKING:
    from layered_flux.models.model import LayeredFlux
    from layered_flux.models.tuning import Tuning

log = logging.getLogger(__name__)
PACKAGE, PART = "layered-flux", "network"
INFO = {"package": PACKAGE, "version": ImageModel.version, "stage": 1}
SAMPLING_KEYS = (
    "sampling.",
    "base.flux",
    "base.transformer",
    "base.adapter",
    "base.decoder",
    "base.loras",
    "model.size",
)


def new_model(
    config: TrainConfig,
    device: torch.device,
    dtype: torch.dtype,
    tuning: "Tuning | None" = None,
    offload: bool = False,
    on_host: bool = False,
) -> "LayeredFlux":
    """A pixel model with random weights, or a frozen FLUX in `dtype`."""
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
    """Of frozen weights."""
    return torch.bfloat16 if runtime.config.precision == "bf16" else torch.float32


class Stored(ImageModel[Any]):
    """A verified checkpoint or export of this package."""

    config: TrainConfig
    package, schemas, trained_parts, path_keys = PACKAGE, (TrainConfig,), (PART,), PATH_KEYS

    def refuse_foreign(self) -> None:
        if self.path.suffix.lower() in (".yaml", ".yml") or (self.path / "layer_pe.pth").exists():
            raise UserError(f"{self.path} looks like the original's; convert its infer.yaml with `{PACKAGE} import`")

    @property
    def fingerprint(self) -> str:
        """Of the weights and of the settings that decide a result."""
        config = self.config
        if config.model.codec == "poster":
            return digest_of(sha256(self.checkpoint.path / MANIFEST), METHOD)
        return digest_of(sha256(self.checkpoint.path / MANIFEST), config.sampling, config.model.size, config.base.files)

    def tuning(self) -> "Tuning":
        from layered_flux.models.tuning import Tuning

        return Tuning.from_tensors(self.read(PART), self.config.lora, self.path)

    def model(self, device: torch.device, dtype: torch.dtype, offload: bool = False) -> "LayeredFlux | PosterSplitter":
        if self.config.model.codec == "poster":
            refuse_idle_for_codec(self.changed, self.config)
            if offload:
                raise UserError("offloading is for FLUX models; this one is a poster splitter")
            return PosterSplitter(networks_with(self.read(PART)).to(device))
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            if self.config.model.codec == "vae":
                self._check_base()
                return new_model(self.config, device, dtype, self.tuning(), offload)
            refuse_idle_for_codec(self.changed, self.config)
            model = new_model(self.config, device, dtype, None, offload)
        model.network.load_state_dict(self.read(PART))
        return model.requires_grad_(False)

    def _check_base(self) -> None:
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
    """The model of a run or an export, in eval mode. It is a `PosterSplitter` if its `model.codec` is poster.

    Args:
        checkpoint: `best` (the last, if the run ranks none), `last`, or a step.
        dtype, offload: For FLUX models, as for `load_original`.
        overrides: Of `sampling.` keys, `model.size`, or `base.` paths that have moved.
    """
    return Stored(path, checkpoint, weights, overrides, SAMPLING_KEYS).model(torch.device(device), dtype, offload)


def export(path: PathLike, out: PathLike, *, checkpoint: str | int = "best", weights: Weights = "auto") -> Path:
    """Write a model's trained weights and config, without optimizers or history, into the folder `out`."""
    return Stored(path, checkpoint, weights).export(out, [PART])


def import_original(path: PathLike, out: PathLike) -> Path:
    """Write the trained weights that an `infer.yaml` names as an export, which refers to the frozen ones."""
    from layered_flux.models.pretrained import base_identity, check_base, check_tuning
    from layered_flux.original.loading import translate

    settings, tuning = translate(path)
    check_base(settings.base)
    check_tuning(settings, tuning)
    about = {"step": 0, "metrics": {}, "identity": base_identity(settings.base), "info": INFO}
    return write_export(out, {PART: tuning.tensors(settings.lora)}, config=to_dict(settings), **about)

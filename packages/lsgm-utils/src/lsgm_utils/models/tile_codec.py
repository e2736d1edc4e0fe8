"""An autoencoder as the codec that the shared commands run over the tiles of a whole picture."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lsgm_utils.data.pixels import fixed_thresholds
from lsgm_utils.models.latents import decode_groups, encode_groups, latent_shapes
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.tensors import format_shape
from trainkeel.errors import UserError
from trainkeel.torch import Runtime, fingerprint
from trainkeel.vision.data import TileCodec

REFUSAL = "cannot take pictures at their own size"


class LatentCodec(TileCodec):
    """A cell is one position of the coarsest latents. Its codes are the latents of all groups that lie within it."""

    bits_per_cell = None

    def __init__(self, model: LSGM, runtime: Runtime) -> None:
        vae = model.vae
        assert vae is not None
        if vae.pixels.padding:
            raise UserError(f"a VAE with model.padding={vae.pixels.padding} {REFUSAL}, because it encodes its border")
        shapes, (channels, height, width) = latent_shapes(vae), vae.shape
        coarsest = shapes[0]
        self.stride = height // coarsest[1] if len(coarsest) == 3 else 0
        if isinstance(vae, VAE) and vae.config.backbone == "light":  # It rounds an odd side up when it halves it.
            self.stride = 2 ** len(vae.config.light.channels)
        if (
            len(coarsest) != 3
            or min(coarsest[1:]) < 2
            or [self.stride * side for side in coarsest[1:]] != [height, width]
        ):
            why = f"they are no grid over its {height}×{width} pixels; the preset cpu-photos has one"
            raise UserError(f"a model with latents of {format_shape(coarsest)} {REFUSAL}, because {why}")
        self.vae, self.runtime = vae.to(runtime.device), runtime
        self.shape, self.fingerprint = (channels, height, width), fingerprint(vae)
        self.factors = [shape[1] // coarsest[1] for shape in shapes]  # A finer group has factor² positions in a cell.
        self.depths = [shape[0] * factor**2 for shape, factor in zip(shapes, self.factors, strict=True)]
        self.thresholds = fixed_thresholds([0], self.shape).to(runtime.device)

    @torch.no_grad()
    def encode(self, tiles: Tensor) -> Tensor:
        with self.runtime.autocast():
            groups = encode_groups(self.vae, tiles.to(self.runtime.device), self.thresholds)
        return torch.cat(list(map(F.pixel_unshuffle, groups, self.factors)), 1).float().permute(0, 2, 3, 1)

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        groups = codes.to(self.runtime.device).permute(0, 3, 1, 2).split(self.depths, 1)
        with self.runtime.autocast():
            return decode_groups(self.vae, list(map(F.pixel_shuffle, groups, self.factors)))

    def check(self, codes: np.ndarray, name: str) -> None:
        if codes.dtype.kind != "f" or codes.shape[2] != sum(self.depths):
            expected = f"floats [rows, columns, {sum(self.depths)}]"
            raise UserError(f"{name}: the codes are {codes.dtype} {list(codes.shape)}; expected {expected}")
        if not np.isfinite(codes).all():
            raise UserError(f"{name}: the codes hold NaN or infinity")

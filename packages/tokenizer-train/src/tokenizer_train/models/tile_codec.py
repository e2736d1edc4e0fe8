"""A tokenizer as the codec that the shared commands run over the tiles of a whole picture."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.errors import UserError
from trainkeel.torch import Runtime, fingerprint
from trainkeel.vision.data import TileCodec


class TokenCodec(TileCodec):
    """A cell is a patch, and its codes are its visual tokens. A tokenizer that reads labels gets the null class."""

    def __init__(self, tokenizer: Tokenizer, runtime: Runtime) -> None:
        config = tokenizer.config
        if config.variant == "1d":
            why = "its tokens belong to no place in the picture"
            raise UserError(f"model.variant=1d cannot take pictures at their own size, because {why}; use tokenize")
        self.tokenizer, self.runtime = tokenizer.to(runtime.device), runtime
        self.shape, self.stride, self.fingerprint = tokenizer.shape, config.patch_size, fingerprint(tokenizer)
        self.bits_per_cell = config.codes_per_patch * math.log2(config.codebook_size)

    @torch.no_grad()
    def encode(self, tiles: Tensor) -> Tensor:
        with self.runtime.autocast():
            ids = self.tokenizer.quantize(tiles.to(self.runtime.device)).visual.ids
        return ids.view(len(tiles), *self.tokenizer.grid, -1)

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self.tokenizer.render(self.tokenizer.quantizer.lookup(codes.flatten(1).to(self.runtime.device)))

    def check(self, codes: np.ndarray, name: str) -> None:
        config = self.tokenizer.config
        if codes.dtype.kind not in "iu" or codes.shape[2] != config.codes_per_patch:
            expected = f"integers [rows, columns, {config.codes_per_patch}]"
            raise UserError(f"{name}: the codes are {codes.dtype} {list(codes.shape)}; expected {expected}")
        if len(outside := np.argwhere((codes < 0) | (codes >= config.codebook_size))):
            place = tuple(outside[0].tolist())
            raise UserError(
                f"{name}: id {codes[place]} at {place} is outside the codebook, 0..{config.codebook_size - 1}"
            )

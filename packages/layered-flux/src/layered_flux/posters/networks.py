"""The splitter's two networks: the finder proposes boxes, and the matting network separates the layer in a box.

Only the smaller feature maps are normalised. Normalising the large ones costs too much on a CPU. With no normalisation
at all, the deep features grow until they drown the skip connections and the attention.

The modules' attribute names are the names of stored weights, so they must not change.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layered_flux.designs.design import KINDS
from layered_flux.posters.network_inputs import CUES

CELL = 4  # The finder's stride: it votes once for each square of this many pixels a side.
# The guide, which the coarse stage hands to the fine one, has these channels: the picture's RGB, the nearby foreground
# RGB, the nearby background RGB, the log zoom, the coverage logits, and some learned features.
LOGITS = 10  # The index of the guide's coverage logits.
FEATURES = 7  # The number of the guide's learned features.
HEAD_DIM = 32


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> nn.Conv2d:
    """Return a padded convolution with He initialisation, scaled by `gain`."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2)
    nn.init.normal_(conv.weight, std=gain * (2 / (inputs * kernel**2)) ** 0.5)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


def _normed(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> nn.Sequential:
    """Return a convolution followed by a group norm whose scale starts at `gain`."""
    norm = nn.GroupNorm(outputs // 16, outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(_conv(inputs, outputs, kernel, stride), norm)


class Residual(nn.Module):
    """A residual block of two 3×3 convolutions."""

    def __init__(self, width: int, normalise: bool = True) -> None:
        super().__init__()
        self.first = _conv(width, width)
        self.second = (_normed if normalise else _conv)(width, width, gain=0.4)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x), True)), True)


class Attention(nn.Module):
    """A transformer block over all positions of a feature map [B, C, H, W]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(True), nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).mT  # [B, N, C]
        q, k, v = self.qkv(self.norms[0](tokens)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        # With so few tokens, plain attention is quicker than the fused kernel.
        weights = (q @ k.mT * HEAD_DIM**-0.5).softmax(-1)  # [B, heads, N, N]
        tokens = tokens + self.out((weights @ v).transpose(1, 2).flatten(2))
        tokens = tokens + self.mlp(self.norms[1](tokens))
        return torch.unflatten(tokens.mT, 2, x.shape[2:])


class UNet(nn.Module):
    """A U-Net of four levels, each half the size of the last, with `blocks` attention blocks on the smallest."""

    def __init__(self, widths: tuple[int, int, int, int], blocks: int) -> None:
        super().__init__()
        a, b, c, d = widths
        self.down = nn.ModuleList(
            [
                nn.Sequential(_conv(a, a), nn.ReLU(True)),
                nn.Sequential(_normed(a, b, stride=2), nn.ReLU(True), Residual(b)),
                nn.Sequential(_normed(b, c, stride=2), nn.ReLU(True), Residual(c)),
                nn.Sequential(_normed(c, d, stride=2), *(Attention(d) for _ in range(blocks))),
            ]
        )
        self.narrow = nn.ModuleList([_normed(wide, slim, 1) for wide, slim in ((d, c), (c, b), (b, a))])
        self.up = nn.ModuleList(
            [Residual(c), nn.Sequential(_conv(b, b), nn.ReLU(True)), nn.Sequential(_conv(a, a), nn.ReLU(True))]
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features at the input's size, and those of the smallest level."""
        skips = []
        for level in self.down:
            x = level(x)
            skips.append(x)
        bottom = skips.pop()
        for narrow, level in zip(self.narrow, self.up, strict=True):
            x = level(skips.pop() + F.interpolate(narrow(x), scale_factor=2))
        return x, bottom


class Votes(NamedTuple):
    """The finder's prediction, in each cell, for the topmost layer there."""

    kinds: Tensor  # Logits of KINDS and, last, of the background, [B, h, w, 5].
    distances: Tensor  # To the left, top, right and bottom edge of that layer's box, in cells, [B, h, w, 4].
    quality: Tensor  # The logit of the IoU that this box is expected to have, [B, h, w].
    height: Tensor  # Of two layers that overlap, the upper one has the larger mean, [B, h, w].


class Finder(nn.Module):
    """A dense detector after FCOS (Tian et al., 2019), in which a cell belongs to the layer that shows in it."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv(3, 16, 4, 2), nn.ReLU(True), _conv(16, 32, stride=2), nn.ReLU(True))
        self.place = _conv(2, 32, 1, gain=0.3)
        self.unet = UNet((32, 64, 96, 160), 3)
        self.head = nn.Sequential(_conv(32, 64, 1), nn.ReLU(True), _conv(64, len(KINDS) + 7, 1, gain=0.1))

    def forward(self, pages: Tensor) -> Votes:
        """Return the votes on pages uint8 [B, H, W, 3], whose sides are multiples of 32."""
        x = self.stem((pages / 64 - 2).permute(0, 3, 1, 2))
        axes = (torch.linspace(-1, 1, length, device=x.device) for length in x.shape[2:])
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None].permute(0, 3, 1, 2)  # [1, 2, h, w]
        features, _ = self.unet(x + self.place(coordinates))
        out = self.head(features).permute(0, 2, 3, 1).float()
        kinds, log_distances, rest = out.split([len(KINDS) + 1, 4, 2], -1)
        # A box's edge may pass through a cell, so a distance from the cell's centre can be as low as −0.5.
        distances = (log_distances + 2).clamp(max=6).exp() - 0.5
        return Votes(kinds, distances, quality=rest[..., 0], height=rest[..., 1])


class Coarse(NamedTuple):
    """The coarse stage's prediction for a whole crop. A layer's alpha is its opacity times its coverage."""

    coverage: Tensor  # Logits, hidden parts included, [B, h, w].
    shadow: Tensor  # Logits of the alpha of its drop shadow, [B, h, w].
    kinds: Tensor  # Logits of KINDS, [B, 4].
    opacity: Tensor  # Logits, [B].
    quality: Tensor  # The logit of the soft IoU that the coverage is expected to have, [B].
    guide: Tensor  # The fine stage's low-resolution input, [B, C, h, w].


class Matting(nn.Module):
    """The matting network: a coarse stage sees the whole crop, and a small fine stage sharpens the matte's edges."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv(CUES, 32, 4, 2), nn.ReLU(True))
        self.unet = UNet((32, 64, 96, 128), 3)
        self.maps = _conv(32, 4 * (2 + FEATURES), 1, gain=0.2)
        self.summary = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, len(KINDS) + 2))
        self.fine_in = nn.Sequential(_conv(17 + FEATURES, 32, 1), nn.ReLU(True), _conv(32, 16), nn.ReLU(True))
        # A tile's result must not depend on what else is in the tile, so the fine stage has no normalisation.
        self.fine_half = nn.Sequential(
            _conv(16, 32, stride=2), nn.ReLU(True), Residual(32, normalise=False), _conv(32, 16, 1, gain=0.5)
        )
        self.fine_out = nn.Sequential(_conv(16, 16), nn.ReLU(True), _conv(16, 1, 1, gain=0.1))

    def coarse(self, cues: Tensor) -> Coarse:
        """Return the coarse prediction for a batch of `cues_of`, [B, h, w, CUES]."""
        cues = cues.permute(0, 3, 1, 2)
        top, bottom = self.unet(self.stem(cues))
        maps = F.pixel_shuffle(self.maps(top), 2).float()
        summary = self.summary(bottom.mean((2, 3))).float()
        logits = 2 * maps[:, :1]
        colours, visible = cues[:, :3], cues[:, 3:4]
        with torch.no_grad():
            # The high powers keep mixed pixels out of the estimates of the foreground and background colours.
            coverage = logits.sigmoid()
            front = _nearby_mean(colours, visible * coverage.square().square())
            back = _nearby_mean(colours, visible * (1 - coverage).square().square().square())
        guide = torch.cat([colours, front, back, cues[:, -1:], logits, maps[:, 2:]], 1)
        # The offsets make an untrained network predict an opaque layer without a shadow.
        shadow, opacity = maps[:, 1] - 3, summary[:, -2] + 2
        return Coarse(logits[:, 0], shadow, summary[:, :-2], opacity, summary[:, -1], guide)

    def fine(self, detail: Tensor, guide: Tensor) -> Tensor:
        """Return the logits of the coverage, [B, H, W].

        Args:
            detail: Windows from `Crop.detail`, [B, H, W, 5], with even sides.
            guide: The coarse stage's guide, interpolated at the same pixels, [B, C, H, W].
        """
        logits, features = guide[:, LOGITS, None], guide[:, LOGITS + 1 :]
        with torch.no_grad():
            shown, visible, inside = detail.permute(0, 3, 1, 2).contiguous().split([3, 1, 1], 1)
            filled, front, back, zoom = guide[:, :LOGITS].split([3, 3, 3, 1], 1)
            colours = shown + (1 - visible) * filled
            from_back, from_front, contrast = colours - back, colours - front, front - back
            # Project each pixel onto the line from the background colour to the foreground colour. If both colours are
            # right, the result is its coverage.
            along = (from_back * contrast).sum(1, True) / (contrast.square().sum(1, True) + 1e-3)
            nearness = [(12 * x.abs().amax(1, True)).tanh() for x in (from_back, from_front)]
            cues = [2 * colours - 1, 3 * from_back, 3 * from_front, 2 * along.clamp(-0.5, 1.5) - 1, *nearness]
        x = torch.cat([*cues, 1 - visible, inside, zoom, logits.sigmoid(), logits / 8, features], 1)
        x = self.fine_in(x.contiguous(memory_format=torch.channels_last))
        change: Tensor = self.fine_out(x + F.interpolate(self.fine_half(x), scale_factor=2))
        return torch.add(logits, change.float(), alpha=2)[:, 0]


def _nearby_mean(colours: Tensor, weight: Tensor) -> Tensor:
    """Return a local weighted mean of colours [B, 3, h, w]. It reaches farther where the nearby weights are small."""
    levels = [torch.cat([colours * weight, weight], 1).contiguous(memory_format=torch.channels_last)]
    for _ in range(6):
        levels.append(F.avg_pool2d(levels[-1], 2))
    total: Tensor = levels.pop().mean((2, 3), True)
    for level in levels[:0:-1]:
        total = level + 0.1 * F.interpolate(total, level.shape[2:], mode="bilinear")
    total = F.interpolate(total, scale_factor=2, mode="bilinear")
    return total[:, :3] / (total[:, 3:] + 1e-20)


class PosterNetworks(nn.Module):
    """Both networks, as they are trained and stored together."""

    def __init__(self) -> None:
        super().__init__()
        self.finder, self.matting = Finder(), Matting()

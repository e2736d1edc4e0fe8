"""The splitter's two networks: the finder proposes boxes, and the matting network says what in a box is the layer.

Only the smaller feature maps are normalised. On a CPU that would cost too much on the large ones, and without any the
deep features grow until they drown the skip connections and the attention.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layered_flux.designs.design import KINDS
from layered_flux.posters.views import CUES

CELL = 4  # The finder votes once for each square of so many pixels.
LOGITS = 10  # The channel of the guide that holds the coverage, after three colours and the zoom.
FEATURES = 7  # What the coarse stage hands to the fine one, besides its coverage.


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2)
    nn.init.normal_(conv.weight, std=gain * (2 / (inputs * kernel**2)) ** 0.5)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


def _normed(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> nn.Sequential:
    norm = nn.GroupNorm(outputs // 16, outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(_conv(inputs, outputs, kernel, stride), norm)


class Residual(nn.Module):
    def __init__(self, width: int, normalise: bool = True) -> None:
        super().__init__()
        self.first, self.second = _conv(width, width), (_normed if normalise else _conv)(width, width, gain=0.4)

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
        q, k, v = self.qkv(self.norms[0](tokens)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * 32**-0.5).softmax(-1)  # With so few tokens, this is quicker than the fused kernel.
        tokens = tokens + self.out((weights @ v).transpose(1, 2).flatten(2))
        tokens = tokens + self.mlp(self.norms[1](tokens))
        return torch.unflatten(tokens.mT, 2, x.shape[2:])


class UNet(nn.Module):
    """Four levels, each half the size of the last, with attention on the smallest."""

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
            skips.append(x := level(x))
        bottom = skips.pop()
        for narrow, level in zip(self.narrow, self.up, strict=True):
            x = level(skips.pop() + F.interpolate(narrow(x), scale_factor=2))
        return x, bottom


class Votes(NamedTuple):
    """What each of the finder's cells says about the topmost layer at its place."""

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
        """Take uint8 [B, H, W, 3], whose sides are multiples of 32."""
        x = self.stem((pages / 64 - 2).permute(0, 3, 1, 2))
        axes = (torch.linspace(-1, 1, length, device=x.device) for length in x.shape[2:])
        place = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None].permute(0, 3, 1, 2)
        out = self.head(self.unet(x + self.place(place))[0]).permute(0, 2, 3, 1).float()
        kinds, distances, rest = out.split([len(KINDS) + 1, 4, 2], -1)
        return Votes(kinds, (distances + 2).clamp(max=6).exp() - 0.5, rest[..., 0], rest[..., 1])


class Coarse(NamedTuple):
    """What the matting network makes of a whole crop. A layer's alpha is its opacity times its coverage."""

    coverage: Tensor  # Logits, hidden parts included, [B, h, w].
    shadow: Tensor  # Logits of the alpha of its drop shadow, [B, h, w].
    kinds: Tensor  # Logits of KINDS, [B, 4].
    opacity: Tensor  # Logits, [B].
    quality: Tensor  # The logit of the soft IoU that the coverage is expected to have, [B].
    guide: Tensor  # All that the fine stage needs, [B, C, h, w].


class Matting(nn.Module):
    """A coarse stage that sees the whole crop, and a small fine one that sharpens it at the picture's resolution."""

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
        """Take what `cues_of` makes, [B, h, w, CUES]."""
        cues = cues.permute(0, 3, 1, 2)
        top, bottom = self.unet(self.stem(cues))
        maps = F.pixel_shuffle(self.maps(top), 2).float()
        summary = self.summary(bottom.mean((2, 3))).float()
        logits, colours, visible = 2 * maps[:, :1], cues[:, :3], cues[:, 3:4]
        with torch.no_grad():
            coverage = logits.sigmoid()
            front = _nearby_mean(colours, visible * coverage.square().square())
            back = _nearby_mean(colours, visible * (1 - coverage).square().square().square())
        guide = torch.cat([colours, front, back, cues[:, -1:], logits, maps[:, 2:]], 1)
        return Coarse(logits[:, 0], maps[:, 1] - 3, summary[:, :-2], summary[:, -2] + 2, summary[:, -1], guide)

    def fine(self, detail: Tensor, guide: Tensor) -> Tensor:
        """Return the logits of the coverage, [B, H, W].

        Args:
            detail: Windows from `Crop.detail`, [B, H, W, 5], with even sides.
            guide: The coarse stage's, interpolated at the same pixels, [B, C, H, W].
        """
        logits, features = guide[:, LOGITS, None], guide[:, LOGITS + 1 :]
        with torch.no_grad():
            shown, visible, inside = detail.permute(0, 3, 1, 2).contiguous().split([3, 1, 1], 1)
            filled, front, back, zoom = guide[:, :LOGITS].split([3, 3, 3, 1], 1)
            colours = shown + (1 - visible) * filled
            from_back, from_front, contrast = colours - back, colours - front, front - back
            # Where the pixel lies on the line from the colour behind to the layer's: its coverage, if both are right.
            along = (from_back * contrast).sum(1, True) / (contrast.square().sum(1, True) + 1e-3)
            nearness = [(12 * x.abs().amax(1, True)).tanh() for x in (from_back, from_front)]
            cues = [2 * colours - 1, 3 * from_back, 3 * from_front, 2 * along.clamp(-0.5, 1.5) - 1, *nearness]
        x = torch.cat([*cues, 1 - visible, inside, zoom, logits.sigmoid(), logits / 8, features], 1)
        x = self.fine_in(x.contiguous(memory_format=torch.channels_last))
        change: Tensor = self.fine_out(x + F.interpolate(self.fine_half(x), scale_factor=2))
        return torch.add(logits, change.float(), alpha=2)[:, 0]


def _nearby_mean(colours: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean of the nearest colours [B, 3, h, w], from ever farther away where the weights are small."""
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

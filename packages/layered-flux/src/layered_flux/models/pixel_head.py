"""How a model without a VAE sees the flat picture and draws single pixels.

B designs have N tokens of P pixels each, in L slots.
"""

import torch
from torch import Tensor, nn

from layered_flux.models.codecs import NEUTRAL, PixelCodec
from layered_flux.models.inputs import Inputs

MASKS = 3  # The slot's own box, and those above and below it.
EMBEDDED = PixelCodec.image_channels + MASKS
CUES = EMBEDDED + 3  # And the place in the box: across, down, and the squared distance from its centre.
FEATURES = 4  # That a token gives each of its pixels.


class PixelHead(nn.Module):
    """A small MLP, shared by all pixels, that finishes the backbone's output. It stands in for the decoder.

    For each pixel it gives alpha, a colour, and how far the flat picture shows through in place of that colour.
    """

    def __init__(self, dim: int, grid: int, width: int) -> None:
        super().__init__()
        self.grid, self.sizes = grid, [width, 6, FEATURES * grid**2]
        self.image_embedder = nn.Linear(EMBEDDED * grid**2, dim)
        self.box_embedder = nn.Linear(6, dim)
        self.from_token = nn.Linear(dim, sum(self.sizes))
        self.first = nn.Linear(CUES + 4 + FEATURES + 6, width, bias=False)
        self.second = nn.Linear(width, width // 2)
        self.last = nn.Linear(width // 2, 5)

    def observe(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """What is added to the backbone's input, [B, N, D], and each pixel's cues, [B, N, CUES, P]."""
        grid, slot, boxes = self.grid, inputs.ids[..., 0], inputs.boxes.float()
        steps = torch.arange(grid, device=slot.device) + 0.5
        xy = inputs.ids[..., 1:].flip(-1)[..., None] * grid + steps  # Pixel centres, [B, N, 2, grid].
        near, far = boxes[:, None, :, :2, None], boxes[:, None, :, 2:, None]
        within = ((xy[:, :, None] > near) & (xy[:, :, None] < far)).float()  # [B, N, L, 2, grid]
        inside = (within[..., 1, :, None] * within[..., 0, None, :]).flatten(3)  # [B, N, L, P]
        others, own = torch.arange(boxes.shape[1], device=slot.device), slot[..., None]
        groups = torch.stack([others == own, others > own, (others < own) & (others > 1)], 2)  # [B, N, MASKS, L]
        masks = (groups.float() @ inside).clamp(max=1).float()

        box = boxes.gather(1, own.expand(-1, -1, 4))
        centre, half = (box[..., :2] + box[..., 2:]) / 2, ((box[..., 2:] - box[..., :2]) / 2).clamp(min=0.5)
        place = ((xy - centre[..., None]) / half[..., None]).clamp(-2, 2)  # From -1 to 1 in the box.
        u, v = place[:, :, 0].repeat(1, 1, grid), place[:, :, 1].repeat_interleave(grid, -1)
        image = inputs.image.unflatten(-1, (-1, grid**2))
        cues = torch.cat([image, masks, torch.stack([u, v, u * u + v * v], 2)], 2)
        middle = place.mean(-1)
        geometry = torch.cat([middle, middle.abs(), (half / (2 * grid)).log()], -1)
        return self.image_embedder(cues[:, :, :EMBEDDED].flatten(2)) + self.box_embedder(geometry), cues

    def forward(self, coarse: Tensor, features: Tensor, cues: Tensor) -> Tensor:
        """The clean tokens [B, N, 4·P], from the backbone's output and features."""
        pixels = self.grid**2

        def planes(x: Tensor, each: int) -> Tensor:
            """[channels, B·N, each]: with so few channels, operations are only fast along the pixels."""
            return x.float().reshape(coarse.shape[0] * coarse.shape[1], -1, each).transpose(0, 1)

        bias, colours, own = self.from_token(features).split(self.sizes, -1)
        cues, rough, colours = (
            planes(cues, pixels).contiguous(),
            planes(coarse, pixels).contiguous(),
            planes(colours, 1),
        )
        image, (off_backdrop, in_box, below_another) = cues[:3], cues[PixelCodec.image_channels - 1 :][:3]
        unlike = (image - colours.contiguous().unflatten(0, (2, 3))).abs().flatten(0, 1)
        seen = torch.cat([cues, rough, planes(own, pixels), 4 * unlike])
        hidden = ((self.first.weight @ seen.flatten(1)).unflatten(1, (-1, pixels)) + planes(bias, 1)).relu_()
        hidden = torch.addmm(self.second.bias[:, None], self.second.weight, hidden.flatten(1)).relu_()
        out = torch.addmm(self.last.bias[:, None], self.last.weight, hidden).float().unflatten(1, (-1, pixels))
        (rough_colour, rough_alpha), (tint, edge, shown) = rough.split([3, 1]), out.split([3, 1, 1])
        # It starts shut where a layer above may cover the pixel. Else it opens everywhere, and no colour is learned.
        gate = torch.sigmoid(shown + 3 - 6 * below_another * off_backdrop)
        colour = torch.lerp(colours[:3] + 0.25 * (rough_colour + tint), image, gate)
        raw = 0.5 + 0.5 * rough_alpha + edge
        alpha = raw.clamp(0, 1) * in_box
        # An alpha past 0 or 1 costs nothing where that is right, and still has a gradient where it is wrong.
        lenient = alpha.detach() + (raw - raw.detach()) * in_box
        clean = torch.cat([NEUTRAL + alpha * (colour - NEUTRAL), 2 * lenient - 1])
        return clean.transpose(0, 1).reshape(coarse.shape)

"""The input and output layers of a model without a VAE, which sees and draws single pixels.

Shapes: a batch has B designs, each with N tokens of P pixels in L slots. The backbone is D wide.
"""

import torch
from torch import Tensor, nn

from layered_flux.models.codecs import NEUTRAL, PixelCodec
from layered_flux.models.inputs import Inputs

MASKS = 3  # The masks of the slot's own box, of the boxes above it, and of those below it.
EMBEDDED = PixelCodec.image_channels + MASKS  # The planes that are embedded into the backbone's input.
CUES = EMBEDDED + 3  # A pixel's cues add its position in the box: x, y, and the squared distance from the centre.
FEATURES = 4  # The number of features that a token passes to each of its pixels.


class PixelHead(nn.Module):
    """A small MLP, shared by all pixels, that refines the backbone's output in place of a decoder.

    For each pixel it predicts alpha, a colour, and a gate that blends this colour with the flat picture's.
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
        """Return what to add to the backbone's input, [B, N, D], and each pixel's cues, [B, N, CUES, P]."""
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
        """Return the clean tokens [B, N, 4·P], given the backbone's output, its features and the pixels' cues."""
        pixels = self.grid**2

        def planes(x: Tensor, each: int) -> Tensor:
            """Reshape to [channels, B·N, each]. With so few channels, operations are only fast along the pixels."""
            return x.float().reshape(coarse.shape[0] * coarse.shape[1], -1, each).transpose(0, 1)

        # Each token gives the MLP a bias, two candidate colours, and a few features for each pixel.
        bias, colours, own = self.from_token(features).split(self.sizes, -1)
        cues = planes(cues, pixels).contiguous()
        rough = planes(coarse, pixels).contiguous()
        colours = planes(colours, 1)
        image = cues[:3]
        off_backdrop, in_box, below_another = cues[PixelCodec.image_channels - 1 :][:3]
        colour_distance = (image - colours.contiguous().unflatten(0, (2, 3))).abs().flatten(0, 1)

        seen = torch.cat([cues, rough, planes(own, pixels), 4 * colour_distance])
        hidden = ((self.first.weight @ seen.flatten(1)).unflatten(1, (-1, pixels)) + planes(bias, 1)).relu_()
        hidden = torch.addmm(self.second.bias[:, None], self.second.weight, hidden.flatten(1)).relu_()
        out = torch.addmm(self.last.bias[:, None], self.last.weight, hidden).float().unflatten(1, (-1, pixels))

        rough_colour, rough_alpha = rough.split([3, 1])
        tint, edge, shown = out.split([3, 1, 1])
        # The gate starts closed where a higher layer may cover the pixel. Otherwise it would open everywhere, and the
        # model would never learn hidden colours.
        gate = torch.sigmoid(shown + 3 - 6 * below_another * off_backdrop)
        colour = torch.lerp(colours[:3] + 0.25 * (rough_colour + tint), image, gate)
        raw = 0.5 + 0.5 * rough_alpha + edge
        alpha = raw.clamp(0, 1) * in_box
        # A straight-through clamp: an alpha beyond 0 or 1 costs nothing where that is right, and still has a gradient
        # where it is wrong.
        lenient = alpha.detach() + (raw - raw.detach()) * in_box
        clean = torch.cat([NEUTRAL + alpha * (colour - NEUTRAL), 2 * lenient - 1])
        return clean.transpose(0, 1).reshape(coarse.shape)

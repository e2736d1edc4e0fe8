"""The denoiser: the backbone, with either an adapter or a pixel head that shows it the flat picture."""

import torch
from torch import Tensor, nn

from layered_flux.config import ModelConfig
from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone, Residuals
from layered_flux.models.inputs import Inputs
from layered_flux.models.pixel_head import PixelHead
from layered_flux.models.trunk import FluxShape


class Network(nn.Module):
    """With an adapter, the network predicts the velocity. With a pixel head, it predicts the clean tokens.

    Tokens are float32 [B, N, C], and σ is [B].
    """

    def __init__(self, backbone: Backbone, adapter: Adapter | None = None, head: PixelHead | None = None) -> None:
        super().__init__()
        self.backbone, self.adapter, self.head = backbone, adapter, head

    def residuals(self, tokens: Tensor, sigma: Tensor, inputs: Inputs) -> Residuals:
        """Run the adapter, if there is one."""
        if self.adapter is None:
            return {}
        found: Residuals = self.adapter(tokens, sigma, inputs, self.backbone.slot_embedding(inputs))
        return found

    def forward(self, tokens: Tensor, sigma: Tensor, inputs: Inputs, residuals: Residuals | None = None) -> Tensor:
        residuals = self.residuals(tokens, sigma, inputs) if residuals is None else residuals
        if self.head is None:
            velocity: Tensor = self.backbone(tokens, sigma, inputs, residuals)[0]
            return velocity.float()
        added, cues = self.head.observe(inputs)
        signal = tokens * (1 - sigma[:, None, None])  # Pure noise holds no information, so it is faded out.
        clean: Tensor = self.head(*self.backbone(signal, sigma, inputs, residuals, added), cues)
        return clean

    def velocity(self, tokens: Tensor, sigma: Tensor, inputs: Inputs, residuals: Residuals | None = None) -> Tensor:
        """Return the velocity, whichever quantity the network predicts."""
        output: Tensor = self(tokens, sigma, inputs, residuals)
        return output if self.head is None else (tokens - output) / sigma[:, None, None]

    def loss(self, clean: Tensor, noise: Tensor, sigma: Tensor, inputs: Inputs) -> Tensor:
        """Return each design's loss, [B]: the MSE of the velocity, or the mean absolute error of the clean tokens."""
        output: Tensor = self(torch.lerp(clean, noise, sigma[:, None, None]), sigma, inputs)
        errors = (output - (noise - clean)).square() if self.head is None else (output - clean).abs()
        errors = errors.mean(-1)  # [B, N]
        return errors.mean(1) if inputs.real is None else (errors * inputs.real).sum(1) / inputs.real.sum(1)


def pixel_network(config: ModelConfig) -> Network:
    """Build a randomly initialised network of single-stream blocks for the pixel codec."""
    shape = FluxShape(
        in_channels=4 * config.grid**2,
        num_layers=0,
        num_single_layers=config.layers,
        num_attention_heads=config.heads,
        attention_head_dim=32,
        joint_attention_dim=0,
        pooled_projection_dim=1,
        axes_dims_rope=(4, 14, 14),
        theta=config.theta,
        mlp_ratio=config.mlp_ratio,
    )
    backbone = Backbone(shape, config.slots)
    with torch.no_grad():
        backbone.layer_pe.mul_(10)
        for name, bias in backbone.named_parameters():
            if name.endswith(".norm.linear.bias"):
                bias[-shape.dim :] = 0.5  # The gates start open, since a short run has no time to open them.
    return Network(backbone, head=PixelHead(shape.dim, config.grid, config.pixel_dim))

"""Representation losses that need no decoder. Their N rows are all the steps of one process's batch."""

import copy
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.coders import Encoder
from rl_tools.models.config import ModelConfig, PrototypeConfig
from rl_tools.models.noise import Noise


def barlow(x: Tensor, y: Tensor, off_diagonal: float) -> Tensor:
    """Return R2-Dreamer's Barlow Twins loss: the distance of the cross-correlation of x and y [N, E] from identity."""
    x, y = ((v - v.mean(0)) / (v.std(0) + 1e-8) for v in (x, y))
    diagonal = (x * y).mean(0)
    squares = (x.T @ y).square().sum() / len(x) ** 2
    return (diagonal - 1).square().sum() + off_diagonal * (squares - diagonal.square().sum())


def infonce(x: Tensor, y: Tensor) -> Tensor:
    """Return the cross-entropy of matching each row of x [N, E] with the same row of y [N, E]."""
    return F.cross_entropy(x @ y.T, torch.arange(len(x), device=x.device))


def sinkhorn(scores: Tensor, eps: float, iterations: int) -> Tensor:
    """Return soft assignments [..., samples, prototypes] that sum to 1 per sample and use all prototypes equally."""
    log_q = scores / eps
    for _ in range(iterations):
        log_q = log_q.log_softmax(-2).log_softmax(-1)
    return log_q.exp()


def shift_images(images: Tensor, offsets: Tensor, pad: int) -> Tensor:
    """Pad images [B, T, H, W, C] by repeating their edges, and crop each sequence at its offset (x, y), [B, 2]."""
    B, T, H, W, C = images.shape
    rows = (torch.arange(H, device=images.device) + offsets[:, 1:] - pad).clamp(0, H - 1)
    columns = (torch.arange(W, device=images.device) + offsets[:, :1] - pad).clamp(0, W - 1)
    source = (rows[:, :, None] * W + columns[:, None]).view(B, 1, H * W, 1).expand(B, T, -1, C)
    return images.flatten(2, 3).gather(2, source).view_as(images)


class Prototypes(nn.Module):
    """DreamerPro (Deng et al., 2022): two shifted views of a sequence must be assigned to the same prototypes."""

    def __init__(self, config: ModelConfig, encoder: Encoder) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(config.prototypes, config.prototype_dim))
        self.obs_proj = nn.Linear(encoder.width, config.prototype_dim)
        self.feat_proj = nn.Linear(config.features, config.prototype_dim)
        self.slow_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.slow_obs_proj = copy.deepcopy(self.obs_proj).requires_grad_(False)

    def losses(
        self,
        batch: Mapping[str, Tensor],
        observe: Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensor]],
        config: PrototypeConfig,
        noise: Noise,
    ) -> dict[str, Tensor]:
        """Return `swav`, `temp` and `norm`. `observe` maps a batch of both views to its embeddings and features."""
        views = {name: torch.cat([x, x]) for name, x in batch.items()}
        offsets = noise.integers(2 * config.shift + 1, (len(views["is_first"]), 2))
        views |= {x.name: shift_images(views[x.name], offsets, config.shift) for x in self.slow_encoder.images}
        embedding, features = observe(views)
        prototypes = F.normalize(self.prototypes, dim=-1)

        def scores(projection: Tensor) -> Tensor:
            """Return the cosine similarities [view, samples, prototypes]."""
            rows = F.normalize(projection[:, config.skip :].float(), dim=-1).reshape(2, -1, projection.shape[-1])
            return (rows @ prototypes.T).float()

        def cross_entropy(projection: Tensor, targets: Tensor) -> Tensor:
            return -(targets * (scores(projection) / config.temperature).log_softmax(-1)).sum(-1).mean()

        with torch.no_grad():
            slow = scores(self.slow_obs_proj(self.slow_encoder(views)))
            q = sinkhorn(slow, config.sinkhorn_eps, config.sinkhorn_iters)
        of_obs, of_state = self.obs_proj(embedding).float(), self.feat_proj(features).float()
        norm = (of_obs.norm(dim=-1) - 1).square().mean() + (of_state.norm(dim=-1) - 1).square().mean()
        # An embedding predicts the other view's assignment, and a latent state that of its own view.
        return {"swav": cross_entropy(of_obs, q.flip(0)), "temp": cross_entropy(of_state, q), "norm": norm}

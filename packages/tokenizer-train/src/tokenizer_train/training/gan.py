"""The PatchGAN discriminator and its losses, with LeCam (Tseng et al., 2021) and R1 (Mescheder et al., 2018)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.config import DiscriminatorConfig
from trainkeel.errors import UserError
from trainkeel.torch import Runtime

LECAM_DECAY = 0.999


class DiscriminatorLoss(NamedTuple):
    """The discriminator's total loss, its terms, and its logits [batch, 1, rows, columns]."""

    total: Tensor
    adversarial: Tensor
    lecam: Tensor
    r1: Tensor | None  # Already multiplied by its weight. None in steps without the penalty.
    real_logits: Tensor
    fake_logits: Tensor


def _drop_running_statistics(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Remove BatchNorm's running statistics from a state dict, since the original project's checkpoints hold them."""
    for key in list(state):
        if key.startswith(prefix) and key.endswith(("running_mean", "running_var", "num_batches_tracked")):
            del state[key]


class PatchGAN(nn.Module):
    """A convolutional discriminator that gives one logit for each patch of an image (Isola et al., 2017)."""

    def __init__(self, config: DiscriminatorConfig, channels: int) -> None:
        super().__init__()
        widths = [config.dim * min(2**i, 8) for i in range(config.layers + 1)]
        layers: list[nn.Module] = [nn.Conv2d(channels, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for i, width in enumerate(widths[1:], 1):
            convolution = nn.Conv2d(widths[i - 1], width, 4, 2 if i < config.layers else 1, 1, bias=False)
            # The discriminator is never in eval mode, so running statistics would only make the ranks differ.
            layers += [convolution, nn.BatchNorm2d(width, track_running_stats=False), nn.LeakyReLU(0.2)]
        self.main = nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        for layer in self.main:
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.02)
        self.register_load_state_dict_pre_hook(_drop_running_statistics)  # type: ignore[no-untyped-call]

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.main(images)
        return logits.float()


class _LeCamMeans(nn.Module):
    """The moving averages of the logits on real and on generated images, under the original project's names."""

    def __init__(self) -> None:
        super().__init__()
        self.logits_real_ema, self.logits_fake_ema = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))


class Adversary(nn.Module):
    """A discriminator for images of `shape` (channels, height, width), with the losses of both players."""

    def __init__(
        self, config: DiscriminatorConfig, shape: tuple[int, int, int], runtime: Runtime | None = None
    ) -> None:
        super().__init__()
        if min(shape[1:]) >> config.layers < 3:
            needs = f"images of at least {3 << config.layers} pixels a side"
            raise UserError(f"discriminator.layers={config.layers} needs {needs}; these are {shape[1]}×{shape[2]}")
        self.config, self.runtime = config, runtime
        self.discriminator, self.lecam_ema = PatchGAN(config, shape[0]), _LeCamMeans()

    def generator_loss(self, fake: Tensor) -> Tensor:
        """Return the loss that rewards generated images for looking real."""
        logits: Tensor = self.discriminator(fake)
        return -logits.mean() if self.config.generator_loss == "hinge" else F.softplus(-logits).mean()

    def discriminator_loss(self, real: Tensor, fake: Tensor, with_r1: bool = False) -> DiscriminatorLoss:
        """Return the discriminator's loss on real and generated images, and update LeCam's moving averages."""
        config = self.config
        with_r1 = with_r1 and config.r1 > 0
        real = real.detach().requires_grad_(with_r1)
        on_real, on_fake = self.discriminator(real), self.discriminator(fake.detach())
        if config.loss == "hinge":
            adversarial = (F.relu(1 - on_real).mean() + F.relu(1 + on_fake).mean()) / 2
        else:
            adversarial = F.softplus(-on_real).mean() + F.softplus(on_fake).mean()

        means = torch.stack([on_real.mean(), on_fake.mean()]).detach()
        real_mean, fake_mean = self.runtime.sum(means) / self.runtime.size if self.runtime else means
        real_ema = self.lecam_ema.logits_real_ema.lerp_(real_mean, 1 - LECAM_DECAY)
        fake_ema = self.lecam_ema.logits_fake_ema.lerp_(fake_mean, 1 - LECAM_DECAY)
        lecam = F.relu(on_real - fake_ema).square().mean() + F.relu(real_ema - on_fake).square().mean()

        total = adversarial + config.lecam * lecam
        r1 = None
        if with_r1:
            (gradient,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
            r1 = config.r1 / 2 * gradient.flatten(1).square().sum(1).mean()
            total = total + r1
        return DiscriminatorLoss(total, adversarial, lecam, r1, on_real, on_fake)


def adaptive_weight(reconstruction_loss: Tensor, gan_loss: Tensor, last_layer: Tensor) -> Tensor:
    """Return the GAN weight that gives both losses equal gradient norms at `last_layer` (Esser et al., 2021)."""
    (from_reconstruction,) = torch.autograd.grad(reconstruction_loss, last_layer, retain_graph=True)
    (from_gan,) = torch.autograd.grad(gan_loss, last_layer, retain_graph=True)
    weight: Tensor = (from_reconstruction.norm() / (from_gan.norm() + 1e-4)).clamp(max=1e4)
    return weight

"""Perceptual losses: LPIPS-VGG (Zhang et al., 2018), and the distances between a classifier's features or logits."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.config import LossConfig
from trainkeel.errors import UserError, import_extra
from trainkeel.torch import read_torch

KEY = "loss.perceptual_network"
FEATURES = "timm-features/"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}


def _import_optional(module: str) -> Any:
    return import_extra(module, "tokenizer-train", "perceptual")


def _resize(images: Tensor, size: Sequence[int]) -> Tensor:
    if images.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return _resize_by_matmuls(images, size)  # Antialiasing has no deterministic gradient on a GPU.


def _resize_by_matmuls(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize each axis with a matrix [new, old], which is the resized identity."""

    def matrix(old: int, new: int) -> Tensor:
        identity = torch.eye(old, device=images.device)[None, None]
        weights: Tensor = F.interpolate(identity, (new, old), mode="bilinear", antialias=True)
        return weights[0, 0].to(images.dtype)

    return matrix(images.shape[-2], size[0]) @ images @ matrix(images.shape[-1], size[1]).T


class Lpips(nn.Module):
    """The LPIPS distance [batch] between two batches of RGB images in [-1, 1], on VGG features."""

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        library = _import_optional("lpips")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # lpips asks for torchvision's weights in a deprecated way.
            self.network = library.LPIPS(pretrained=False, net="vgg", pnet_rand=not pretrained, verbose=False)
        # The linear heads are loaded here, since newer releases of torch refuse the file's format when lpips loads it.
        heads = read_torch(Path(library.__file__).parent / "weights" / "v0.1" / "vgg.pth")
        self.network.load_state_dict(self.network.state_dict() | heads)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        distance: Tensor = self.network(a, b)
        return distance.flatten()


class LogitDistance(nn.Module):
    """The mean squared difference [batch] between an ImageNet classifier's logits for two batches of RGB images."""

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        if name == "convnext":
            weights = "IMAGENET1K_V1" if pretrained else None
            self.network = _import_optional("torchvision.models").convnext_small(weights=weights)
            settings: Any = IMAGENET
        else:
            self.network = _import_optional("timm").create_model(name.removeprefix("timm/"), pretrained=pretrained)
            settings = self.network.pretrained_cfg
        self.size = settings["input_size"][1:]
        self.mean, self.std = (nn.Buffer(torch.tensor(settings[key]).view(-1, 1, 1)) for key in ("mean", "std"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return (self._logits(a) - self._logits(b)).square().mean(1)

    def _logits(self, images: Tensor) -> Tensor:
        x = _resize(images / 2 + 0.5, self.size)
        logits: Tensor = self.network((x - self.mean) / self.std)
        return logits.float()


class FeatureDistance(nn.Module):
    """The distance [batch] between a timm network's early feature maps for two batches of RGB images.

    As in LPIPS, each position's features have unit length, but all channels count equally. The images keep their size,
    and only the first three stages run, so this costs a small part of `LogitDistance`.
    """

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        options = {"pretrained": pretrained, "features_only": True, "out_indices": (0, 1, 2)}
        self.network = _import_optional("timm").create_model(name.removeprefix(FEATURES), **options)
        settings = self.network.pretrained_cfg
        self.mean, self.std = (nn.Buffer(torch.tensor(settings[key]).view(-1, 1, 1)) for key in ("mean", "std"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(self._features(a), self._features(b), strict=True)
        return torch.stack([(x - y).square().sum(1).mean((1, 2)) for x, y in pairs]).mean(0)

    def _features(self, images: Tensor) -> list[Tensor]:
        return [
            F.normalize(x.float(), dim=1, eps=1e-6) for x in self.network((images / 2 + 0.5 - self.mean) / self.std)
        ]


def _distance(name: str, pretrained: bool) -> nn.Module:
    if name == "vgg":
        return Lpips(pretrained)
    return FeatureDistance(name, pretrained) if name.startswith(FEATURES) else LogitDistance(name, pretrained)


class PerceptualLoss(nn.Module):
    """The frozen networks that `loss.perceptual_network` names, for images of `shape` (channels, height, width)."""

    def __init__(self, config: LossConfig, shape: tuple[int, int, int], pretrained: bool = True) -> None:
        super().__init__()
        names = config.perceptual_network.split("+")
        if len(names) > 2:
            raise UserError(f"{KEY}={config.perceptual_network}: expected one network, or two joined by +")
        if "vgg" in names and min(shape[1:]) < 16:
            raise UserError(f"{KEY}=vgg needs images of at least 16 pixels a side; these are {shape[1]}×{shape[2]}")
        self.weights = [1.0, config.second_network][: len(names)]
        try:
            self.networks = nn.ModuleList(_distance(name, pretrained) for name in names)
        except (OSError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"{KEY}={config.perceptual_network} could not be loaded: {cause}") from error
        self.requires_grad_(False).eval()

    def forward(self, fake: Tensor, real: Tensor) -> Tensor:
        """Return the mean distance of images in [-1, 1]. Unless they are RGB, each channel counts as a grey image."""
        if fake.shape[1] != 3:
            fake, real = (x.flatten(0, 1)[:, None].expand(-1, 3, -1, -1) for x in (fake, real))
        pairs = zip(self.weights, self.networks, strict=True)
        return torch.stack([weight * network(fake, real).mean() for weight, network in pairs]).sum()

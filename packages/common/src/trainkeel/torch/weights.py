"""Starting from another model's weights, and telling weights apart."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def load_matching(model: nn.Module, weights: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load the tensors whose name and shape fit.

    Returns:
        The names in the model that keep their initial values, and those in `weights` that it has no place for.
    """
    own = model.state_dict()
    fitting = {name: x for name, x in weights.items() if name in own and own[name].shape == x.shape}
    model.load_state_dict(fitting, strict=False)
    return [name for name in own if name not in fitting], [name for name in weights if name not in own]


def fingerprint(model: nn.Module | Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted((model.state_dict() if isinstance(model, nn.Module) else model).items()):
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]

"""Starting a model from stored weights (`run.init_from`), and fingerprinting weights."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from trainkeel.errors import UserError
from trainkeel.torch.distributed.fsdp import split_like

log = logging.getLogger(__name__)
MIN_FITTING_SHARE = 0.25


def load_matching(model: nn.Module, weights: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load the tensors whose name and shape match the model's, and leave the rest of the model as it is.

    Args:
        model: The model to load into. It may be sharded.
        weights: Whole tensors by name, as in a state dict.

    Returns:
        The names in the model that keep their values, and the names in `weights` that the model lacks.

    Example:
        >>> load_matching(nn.Linear(2, 3), {"weight": torch.ones(3, 2), "scale": torch.ones(3)})
        (['bias'], ['scale'])
    """
    own = model.state_dict()
    fitting = {name: x for name, x in weights.items() if name in own and own[name].shape == x.shape}
    model.load_state_dict({name: split_like(own[name], x) for name, x in fitting.items()}, strict=False)
    return [name for name in own if name not in fitting], [name for name in weights if name not in own]


def start_from(
    model: nn.Module, weights: Mapping[str, Tensor], part: str, source: object, partly_new: Sequence[str] = ()
) -> list[str]:
    """Load what fits of the weights that `run.init_from` names, and log what does not.

    At least a quarter of the smaller of the two models must fit, counted in elements. So a model may grow or gain a
    part, but weights of another architecture are refused even if a few biases happen to match.

    Args:
        model: The model to load into. It may be sharded.
        weights: The stored network's whole tensors, by name.
        part: The network's name, for messages.
        source: The value of `run.init_from`, for messages.
        partly_new: Descriptions of tensors in `weights` that the caller has filled in part with initial values.

    Returns:
        `partly_new`, followed by the names of the tensors that keep their initial values.

    Raises:
        UserError: If too little fits.
    """
    missing, unused = load_matching(model, weights)
    sizes = {name: x.numel() for name, x in model.state_dict().items()}
    loaded = sum(sizes.values()) - sum(sizes[name] for name in missing)
    smaller_model = min(sum(sizes.values()), sum(x.numel() for x in weights.values()))
    if loaded < MIN_FITTING_SHARE * smaller_model:
        raise UserError(
            f"run.init_from={source}: its {part} has other sizes, such as at {missing[0]}; "
            "use the preset or the model keys that it was trained with"
        )
    anew = [*partly_new, *missing]
    level = logging.WARNING if anew else logging.INFO
    log.log(level, "%s starts from %s; initialised anew: %s", part, source, ", ".join(anew) or "nothing")
    if unused:
        log.warning("not used from the %s of %s: %s", part, source, ", ".join(unused))
    return anew


def fingerprint(model: nn.Module | Mapping[str, Tensor]) -> str:
    """Hash a model's weights and buffers, to tell whether two models are the same.

    Args:
        model: A module or its state dict. The tensors' bytes are hashed in the order of their names.

    Returns:
        The first 32 hexadecimal digits of the SHA-256 hash.
    """
    tensors = model.state_dict() if isinstance(model, nn.Module) else model
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]

"""`run.init_from`: starting from the weights of another run or an export."""

import logging
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from tokenizer_train.data.images import match_classes
from tokenizer_train.original.checkpoints import is_original, original_parts
from tokenizer_train.stored import Stored
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import load_matching

log = logging.getLogger(__name__)
CLASS_AXES = {"bos_emb.weight": 0, "cond_proj.0.weight": 1}


def read_networks(
    path: PathLike, names: Iterable[str]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, tuple[str, ...]]]:
    """Those of the named networks that a run, an export or one of the original's folders holds, and their classes."""
    if is_original(path):
        parts, classes = original_parts(path)
        return {name: parts[name] for name in names if name in parts}, classes
    stored = Stored(path)
    parts = {name: stored.read(name) for name in names if name in stored.checkpoint}
    return parts, {name: stored.classes(name) for name in parts if name in stored.info}


def start_from(
    model: nn.Module, classes: Sequence[str], part: str, path: object, weights: dict[str, Tensor], old: Sequence[str]
) -> list[str]:
    """Load what fits of the `weights` of a `part` from `path`; returns, and logs, what stays newly initialised.

    Classes are matched by name with the `old` ones, so a known class and the null class keep their weights.
    """
    own, anew = model.state_dict(), []
    pairs = [(new, known) for new, known in enumerate(match_classes(classes, old)) if known is not None]
    pairs.append((len(classes), len(old)))
    to, source = map(list, zip(*pairs, strict=True))
    for name in sorted(own.keys() & weights.keys()):
        axis = next((axis for suffix, axis in CLASS_AXES.items() if name.endswith(suffix)), None)
        if axis is None:
            continue
        new, given = own[name].detach().cpu().clone().movedim(axis, 0), weights[name].movedim(axis, 0)
        if (len(new), len(given), new.shape[1]) == (len(classes) + 1, len(old) + 1, given.shape[1]):
            new[to] = given[source]
            weights[name] = new.movedim(0, axis)
            if unknown := len(classes) + 1 - len(to):
                anew.append(f"{name} ({unknown} of {len(classes)} classes)")
    missing, unused = load_matching(model, weights)
    # Against the smaller model, so that growing one, or adding a prologue, is still a fine-tune.
    sizes = [sum(x.numel() for x in tensors.values()) for tensors in (own, weights)]
    if sum(x.numel() for name, x in own.items() if name not in missing) < min(sizes) / 4:
        raise UserError(
            f"run.init_from={path}: its {part} has other sizes, such as at {missing[0]}; "
            "use the preset or the model keys that it was trained with"
        )
    anew += missing
    log.info("%s starts from %s; initialised anew: %s", part, path, ", ".join(anew) or "nothing")
    if unused:
        log.warning("not used from the %s of %s: %s", part, path, ", ".join(unused))
    return anew

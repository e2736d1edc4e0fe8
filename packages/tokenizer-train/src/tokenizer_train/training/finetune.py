"""Starting from the weights that `run.init_from` names, with classes matched by name."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from tokenizer_train.original.checkpoints import is_original, original_parts
from tokenizer_train.stored import Stored
from trainkeel.io import PathLike
from trainkeel.torch import start_from
from trainkeel.vision.commands import match_classes

# The weights that have one entry for each class, by the end of their names, and the axis of those entries.
CLASS_AXES = {"bos_emb.weight": 0, "cond_proj.0.weight": 1}


def read_networks(
    path: PathLike, names: Iterable[str]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, tuple[str, ...]]]:
    """Read the named networks from a run, an export or a checkpoint folder of the original project.

    Returns:
        The weights and the class names, each by network. Networks that the folder lacks are left out.
    """
    if is_original(path):
        parts, classes = original_parts(path)
        return {name: parts[name] for name in names if name in parts}, classes
    stored = Stored(path)
    parts = {name: stored.read(name) for name in names if name in stored.checkpoint}
    return parts, {name: stored.classes(name) for name in parts if name in stored.info}


def start_with_classes(
    model: nn.Module,
    classes: Sequence[str],
    part: str,
    path: object,
    weights: dict[str, Tensor],
    old_classes: Sequence[str],
) -> list[str]:
    """Load what fits of a stored network whose classes may differ, and return what stays newly initialised.

    Classes are matched by name, so the known classes and the null class, which comes last, keep their weights.
    """
    matches = {new: old for new, old in enumerate(match_classes(classes, old_classes)) if old is not None}
    matches[len(classes)] = len(old_classes)
    unknown = len(classes) + 1 - len(matches)
    own, partly_new = model.state_dict(), []
    for name in sorted(own.keys() & weights.keys()):
        axis = next((axis for suffix, axis in CLASS_AXES.items() if name.endswith(suffix)), None)
        if axis is None:
            continue
        table = own[name].detach().cpu().clone().movedim(axis, 0)  # [classes + 1, width]
        stored = weights[name].movedim(axis, 0)
        if len(table) == len(classes) + 1 and stored.shape == (len(old_classes) + 1, table.shape[1]):
            table[list(matches)] = stored[list(matches.values())]
            weights[name] = table.movedim(0, axis)
            if unknown:
                partly_new.append(f"{name} ({unknown} of {len(classes)} classes)")
    return start_from(model, weights, part, path, partly_new)

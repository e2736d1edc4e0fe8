"""Tables of a model's parameters."""

from typing import TypedDict

from torch import nn

from rl_tools.original.helpers.tensors import compute_global_norm, compute_rms


class ModuleTree(TypedDict):
    name: str
    params: dict[str, int]
    children: dict[str, "ModuleTree"]
    total: int


def build_module_tree(module: nn.Module, module_name: str = "") -> ModuleTree:
    """Count a model's parameters by submodule. A tied parameter counts only where it first appears.

    Args:
        module: The model.
        module_name: The name of the tree's root.

    Returns:
        A dict with the module's `name`, the sizes of its own `params`, the trees of its `children`, and the `total`.

    Example:
        >>> build_module_tree(nn.Linear(3, 2))["total"]
        8
    """
    return _tree(module, module_name, set())


def _tree(module: nn.Module, name: str, seen: set[int]) -> ModuleTree:
    own = {key: p for key, p in module.named_parameters(recurse=False) if id(p) not in seen}
    seen.update(map(id, own.values()))
    params = {key: p.numel() for key, p in own.items()}
    children = {key: _tree(child, key, seen) for key, child in module.named_children()}
    total = sum(params.values()) + sum(child["total"] for child in children.values())
    return {"name": name, "params": params, "children": children, "total": total}


def print_module_tree(info: ModuleTree, parent_path: str = "", indent: int = 0) -> None:
    """Print parameter counts, with the largest parts of each module first.

    Args:
        info: A result of `build_module_tree`.
        parent_path: A prefix for the printed paths.
        indent: The number of spaces before the root's line.
    """
    path = "/".join(filter(None, (parent_path, info["name"])))
    print(f"{' ' * indent}{info['total']:11,d} {path}")
    leaves = [ModuleTree(name=name, params={}, children={}, total=count) for name, count in info["params"].items()]
    for part in sorted([*leaves, *info["children"].values()], key=lambda part: -part["total"]):
        print_module_tree(part, path, indent + 2)


def print_param_stats(model: nn.Module) -> None:
    """Print the mean, population standard deviation, L2 norm and RMS of each trainable parameter.

    Args:
        model: The model.
    """
    print(f"{'Parameter':60} {'Mean':>15} {'Std':>15} {'L2 norm':>15} {'RMS':>15}")
    print("-" * 121)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            x = parameter.detach().float()
            stats = x.mean(), compute_rms([x - x.mean()]), compute_global_norm([x]), compute_rms([x])
            print(name.replace(".", "/").ljust(60), *(f"{float(stat):15.3e}" for stat in stats))

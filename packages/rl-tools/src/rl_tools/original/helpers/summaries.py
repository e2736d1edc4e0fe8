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
    """Parameter counts by submodule. A tied parameter is listed where it first appears, and only there."""
    return _tree(module, module_name, set())


def _tree(module: nn.Module, name: str, seen: set[int]) -> ModuleTree:
    own = {key: p for key, p in module.named_parameters(recurse=False) if id(p) not in seen}
    seen.update(map(id, own.values()))
    params = {key: p.numel() for key, p in own.items()}
    children = {key: _tree(child, key, seen) for key, child in module.named_children()}
    total = sum(params.values()) + sum(child["total"] for child in children.values())
    return {"name": name, "params": params, "children": children, "total": total}


def print_module_tree(info: ModuleTree, parent_path: str = "", indent: int = 0) -> None:
    """Print the result of `build_module_tree`, with the largest parts of each module first."""
    path = "/".join(filter(None, (parent_path, info["name"])))
    print(f"{' ' * indent}{info['total']:11,d} {path}")
    leaves = [ModuleTree(name=name, params={}, children={}, total=count) for name, count in info["params"].items()]
    for part in sorted([*leaves, *info["children"].values()], key=lambda part: -part["total"]):
        print_module_tree(part, path, indent + 2)


def print_param_stats(model: nn.Module) -> None:
    """Print the mean, population standard deviation, L2 norm and RMS of each trainable parameter."""
    print(_row("Parameter", ["Mean", "Std", "L2 norm", "RMS"]))
    print("-" * 121)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            x = parameter.detach().float()
            stats = x.mean(), compute_rms([x - x.mean()]), compute_global_norm([x]), compute_rms([x])
            print(_row(name.replace(".", "/"), [f"{float(stat):.3e}" for stat in stats]))


def _row(name: str, cells: list[str]) -> str:
    return " ".join([name.ljust(60), *(cell.rjust(15) for cell in cells)])

"""The operations that make up each kind of NVAE cell."""

from typing import Any, get_args

from lsgm_utils.models.config import Arch

STRIDES = {"normal": 1, "combiner": 1, "down": 2, "up": -1}


def get_arch_cells(arch_type: str, use_se: bool) -> dict[str, Any]:
    """Describe the cells of an NVAE architecture.

    Args:
        arch_type: The architecture, as in `model.nvae.arch_instance`.
        use_se: Whether the cells have squeeze and excitation.

    Returns:
        A recipe for each cell type, such as "normal_enc". It lists the operations as `conv_branch`, and has `se`. Some
        recipes also have an `attn_type`, which has no effect.

    Raises:
        NotImplementedError: If the architecture is unknown.
    """
    if arch_type not in get_args(Arch):
        raise NotImplementedError(f"unknown architecture {arch_type!r}; known: {', '.join(get_args(Arch))}")
    attending = {"res_mbconv_attn": ("enc", "dec"), "res_mbconv_attn_half": ("dec",)}.get(arch_type, ())
    cells: dict[str, Any] = {}
    for place, resize in (("enc", "down"), ("dec", "up"), ("pre", "down"), ("post", "up")):
        branch = ["res_bnswish_x2"] if arch_type == "res_bnswish2" else ["res_bnswish"] * 2
        if arch_type.startswith("res_mbconv") and resize == "up":
            branch = ["mconv_e6k5g0" if place == "dec" else "mconv_e3k5g0"]
        attention = {"attn_type": "attn"} if place in attending else {}
        for kind in ("normal", resize):
            cells[f"{kind}_{place}"] = {"conv_branch": list(branch), "se": use_se, **attention}
    return cells | {"ar_nn": [""]}


def get_stride_for_cell_type(cell_type: str) -> int:
    """Look up how a cell resizes the image.

    Args:
        cell_type: The cell's type, such as "down_enc".

    Returns:
        2 for a cell that halves the image's side, −1 for one that doubles it, and 1 for the others.

    Raises:
        NotImplementedError: If the type is unknown.
    """
    for prefix, stride in STRIDES.items():
        if cell_type.startswith(prefix):
            return stride
    raise NotImplementedError(f"unknown cell type {cell_type!r}; it must start with one of {', '.join(STRIDES)}")


def groups_per_scale(num_scales: int, num_groups_per_scale: int) -> list[int]:
    """List the number of latent groups at each scale.

    Args:
        num_scales: The number of scales.
        num_groups_per_scale: The number of groups, which is the same at every scale.

    Returns:
        One count for each scale.

    Raises:
        ValueError: If `num_scales` is negative, or a scale would have no group.
    """
    if num_scales < 0 or num_groups_per_scale < 1:
        raise ValueError(f"expected scales with at least one group, got {num_scales} with {num_groups_per_scale}")
    return [num_groups_per_scale] * num_scales

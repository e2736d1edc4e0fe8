"""The starting weights of Dreamer's networks."""

import math

from torch import Tensor, nn

NORMS = (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
CUT_GAIN = 1.1368  # A normal cut at ±2σ keeps a standard deviation of σ / 1.1368.


def weight_init_(m: nn.Module, fan_type: str = "in") -> None:
    """For `Module.apply`: weights from a normal cut at ±2σ with variance 1 / fan, norms' weights 1, biases 0.

    Args:
        m: One module; its children are not visited. It is left alone unless it is a norm or has a weight matrix.
        fan_type: `in`, `out` or `avg`. For a weight [rows, columns, *rest] these are columns · rest, rows · rest and
            their mean.
    """
    if fan_type not in ("in", "out", "avg"):
        raise ValueError(f"fan_type must be in, out or avg, got {fan_type!r}")
    weight = getattr(m, "weight", None)
    if not isinstance(weight, Tensor) or not weight.numel():
        return
    if isinstance(m, NORMS):
        nn.init.ones_(weight)
    elif weight.ndim >= 2:
        fan_in, fan_out = weight.numel() / weight.shape[0], weight.numel() / weight.shape[1]
        std = CUT_GAIN / math.sqrt({"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[fan_type])
        nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
    else:
        return
    if isinstance(bias := getattr(m, "bias", None), Tensor):
        nn.init.zeros_(bias)

"""The initial weights of Dreamer's networks."""

import math

from torch import Tensor, nn

NORMS = (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
TRUNCATION_GAIN = 1.1368  # Truncating a normal distribution at ±2σ leaves a standard deviation of σ / 1.1368.


def weight_init_(m: nn.Module, fan_type: str = "in") -> None:
    """Initialise one module in place. Pass this function to `Module.apply` to initialise a whole model.

    A weight matrix is drawn from a normal distribution that is truncated at ±2σ and has the variance 1 / fan. A norm's
    weight becomes 1, and the biases of both become 0. Any other module is left alone.

    Args:
        m: The module. Its children are not visited.
        fan_type: `in`, `out` or `avg`. For a weight [rows, columns, *rest], the fan is then columns · rest,
            rows · rest, or the mean of the two.

    Raises:
        ValueError: If `fan_type` is unknown.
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
        std = TRUNCATION_GAIN / math.sqrt({"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[fan_type])
        nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
    else:
        return
    if isinstance(bias := getattr(m, "bias", None), Tensor):
        nn.init.zeros_(bias)

"""The `fid` command, which compares two sets of images."""

from typing import Any

from torch import nn

from trainkeel.config import RunConfig
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings
from trainkeel.torch import command_runtime
from trainkeel.vision.fidelity import (
    INCEPTION,
    INCEPTIONS,
    Scorer,
    cached_statistics,
    compare,
    network_name,
    open_pair,
    write_statistics,
)
from trainkeel.vision.metrics import frechet_distance
from trainkeel.vision.sources import without_built_in

__all__ = ["fid", "frechet_distance"]


@restores_settings
def fid(
    a: object,
    b: object,
    *,
    features: str | nn.Module = INCEPTION,
    feature_weights: PathLike | None = None,
    batch_size: int = 64,
    device: str = "auto",
    image_size: int | None = None,
    save_statistics: PathLike | None = None,
) -> dict[str, Any]:
    """Score samples against a reference, by FID, precision, recall and IS. Under `torchrun`, the ranks share the work.

    Args:
        a: The samples: a folder or any other source of `open_images`, a sample .npz, an array, or cached statistics.
        b: The reference, in any of the same forms.
        features: The feature network: "inception", "inception-pytorch-fid", `timm/NAME`, or a hub id or folder for
            transformers. It can also be your own module or `module:factory`, which maps float images [B, 3, H, W]
            in [-1, 1] to features [B, D] or to a pair (features, logits).
        feature_weights: A file with the network's state dict, in place of a download.
        batch_size: The number of images that each rank passes through the network at once.
        device: The device that runs the network.
        image_size: Centre-crop both sets to this size. Without it, a set of mixed sizes takes the other's size.
        save_statistics: An .npz file in which to cache the statistics of `b`.

    Returns:
        `fid`, `precision`, `recall`, the network's name as `features`, and the names and counts of the `samples` and
        the `reference`. If the network has logits, there is also the `inception_score` of `a`.

    Raises:
        UserError: If a set or the network cannot be read, or cached statistics come from another network.
    """
    if save_statistics is not None:
        network = None if features in INCEPTIONS else features  # Any other name may be a folder, which is an input.
        check_output(save_statistics, ".npz", inputs=without_built_in([a, b, network, feature_weights]))
    try:
        runtime = command_runtime(RunConfig(device=device, precision="fp32"))
    except UserError as error:  # Here the device is a flag, not the config key run.device.
        raise UserError(str(error).removeprefix("run.")) from error
    source_a, source_b = open_pair(a, b, network_name(features), image_size)
    has_images = source_a.batches or source_b.batches  # Two sets of cached statistics need no network.
    statistics_of = (
        Scorer(features, runtime, feature_weights, batch_size).of_source if has_images else cached_statistics
    )
    # Cached statistics are checked first, so that a refusal comes before the long work on the other set.
    if source_a.statistics is not None:
        samples, reference = statistics_of(source_a), statistics_of(source_b)
    else:
        reference, samples = statistics_of(source_b), statistics_of(source_a)
    scores = compare(samples, reference, runtime.device)
    if save_statistics is not None:
        runtime.on_main(lambda: write_statistics(save_statistics, reference))
    return scores

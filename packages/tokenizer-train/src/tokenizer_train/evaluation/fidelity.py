"""`fid`, and the original's helper for it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkeel.config import RunConfig
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output
from trainkeel.torch import Runtime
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

__all__ = ["adm_fid_evaluator", "fid", "frechet_distance"]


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
    """Score the samples `a` against the reference `b`. Under `torchrun` the ranks share the work.

    Args:
        a, b: A folder or any other source of `open_images`, a sample .npz, an array, or cached statistics.
        features: inception, inception-pytorch-fid, timm/NAME, a hub id or folder for transformers, or the caller's
            own: a module or a `module:factory` that maps float [B, 3, H, W] in [-1, 1] to features [B, D] or to
            (features, logits).
        feature_weights: A state dict for the network, in place of a download.
        image_size: Centre-crop both sides to this. Without it, a side of mixed sizes takes the other's size.
        save_statistics: An .npz file in which to cache `b`.

    Returns:
        fid, precision, recall, inception_score (of `a`, where the network has logits), the network's name as
        features, and the names and counts of the samples and the reference.
    """
    if save_statistics is not None:
        network = None if features in INCEPTIONS else features  # It may be a folder.
        check_output(save_statistics, ".npz", inputs=without_built_in([a, b, network, feature_weights]))
    try:
        runtime = Runtime(RunConfig(device=device, precision="fp32"))
    except UserError as error:
        raise UserError(str(error).removeprefix("run.")) from error
    first, second = open_pair(a, b, network_name(features), image_size)
    has_images = first.batches or second.batches
    side_of = Scorer(features, runtime, feature_weights, batch_size).of_source if has_images else cached_statistics
    if first.statistics is not None:  # A refusal should come before the long work on the other side.
        samples, reference = side_of(first), side_of(second)
    else:
        reference, samples = side_of(second), side_of(first)
    scores = compare(samples, reference, runtime.device)
    if save_statistics is not None:
        runtime.on_main(lambda: write_statistics(save_statistics, reference))
    return scores


class _Alone(Runtime):
    """One process of a job, which joins no group: the others may not be making the same call."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.config = device, RunConfig(device=str(device), precision="fp32")


def adm_fid_evaluator(
    sample_cached_path: PathLike, gt_cache_path: PathLike, config: Any, accelerator: Any, compute_is: bool = False
) -> float | tuple[float, float]:
    """FID, or (FID, IS), of a sample .npz against a reference .npz. A failure raises. One rank may call it alone.

    Args:
        config: Has `eval_batch_size`, and may have `fid_features` and `fid_weights`, as in `fid`.
        accelerator: Gives the device; None is the CPU.
    """
    for path in (gt_cache_path, sample_cached_path):
        if not Path(path).exists():
            raise FileNotFoundError(f"{path} does not exist")
    features = getattr(config, "fid_features", None) or INCEPTION
    first, second = open_pair(sample_cached_path, gt_cache_path, network_name(features), None)
    if second.statistics is not None:  # Its images would serve only precision and recall.
        second = replace(second, batches=None)
    runtime = _Alone(torch.device(getattr(accelerator, "device", "cpu")))
    scorer = Scorer(features, runtime, getattr(config, "fid_weights", None), int(config.eval_batch_size))
    reference, samples = scorer.of_source(second), scorer.of_source(first)
    if not compute_is:
        return scorer.distance(samples, reference)
    if samples.inception_score is None:
        raise UserError(f"{sample_cached_path}: IS needs images, and a network with logits")
    return scorer.distance(samples, reference), samples.inception_score

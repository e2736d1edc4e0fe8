"""The original project's FID evaluator, without TensorFlow."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainkeel.config import RunConfig
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import Runtime
from trainkeel.vision.fidelity import INCEPTION, Scorer, network_name, open_pair


class _SingleProcess(Runtime):
    """A runtime that joins no process group, because the job's other ranks may not be making the same call."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.config = device, RunConfig(device=str(device), precision="fp32")


def adm_fid_evaluator(
    sample_cached_path: PathLike, gt_cache_path: PathLike, config: Any, accelerator: Any, compute_is: bool = False
) -> float | tuple[float, float]:
    """Compute the FID of a sample file against a reference file. One rank may call this alone.

    Args:
        sample_cached_path: An .npz with the samples.
        gt_cache_path: An .npz with the reference images or their statistics.
        config: An object with `eval_batch_size`. It may also have `fid_features` and `fid_weights`, which mean the
            same as `features` and `feature_weights` of `fid`.
        accelerator: Its device is used. None means the CPU.
        compute_is: Whether to compute the Inception Score (IS) too.

    Returns:
        The FID or, with `compute_is`, the pair (FID, IS).

    Raises:
        FileNotFoundError: If either file is missing.
        UserError: If a file or the network cannot be used.
    """
    for path in (gt_cache_path, sample_cached_path):
        if not Path(path).exists():
            raise FileNotFoundError(f"{path} does not exist")
    features = getattr(config, "fid_features", None) or INCEPTION
    sample_source, reference_source = open_pair(sample_cached_path, gt_cache_path, network_name(features), None)
    if reference_source.statistics is not None:  # Its images would be needed only for precision and recall.
        reference_source = replace(reference_source, batches=None)
    runtime = _SingleProcess(torch.device(getattr(accelerator, "device", "cpu")))
    scorer = Scorer(features, runtime, getattr(config, "fid_weights", None), int(config.eval_batch_size))
    reference, samples = scorer.of_source(reference_source), scorer.of_source(sample_source)
    if not compute_is:
        return scorer.distance(samples, reference)
    if samples.inception_score is None:
        raise UserError(f"{sample_cached_path}: IS needs images, and a network with logits")
    return scorer.distance(samples, reference), samples.inception_score

"""Passes over data that leave a model as it was, and their results across chunks and ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.logs.progress import Progress
from trainkeel.torch.runtime import Runtime


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}  # Frozen parts differ.
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Without autocast, and without the TF32 that cuDNN takes by default: for solvers, and for scores."""
    backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul] if device.type == "cuda" else []
    allowed = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, before in zip(backends, allowed, strict=True):
            backend.allow_tf32 = before


def mean_of(chunks: list[dict[str, Tensor]]) -> dict[str, Any]:
    """The values of a step from those of its accumulation chunks."""
    if len(chunks) == 1:
        return dict(chunks[0])
    return {name: torch.stack([chunk[name].detach() for chunk in chunks]).mean() for name in chunks[0]}


def in_turns(batches: Iterator[Tensor], count: int, runtime: Runtime, title: str | None = None) -> Iterator[np.ndarray]:
    """The `count` rows, one for each image, that the ranks compute in turns: in order, and on every rank."""

    def turn() -> np.ndarray | None:
        mine = next(batches, None)
        return None if mine is None else mine.cpu().numpy()

    done = 0
    with Progress(title or "", count, unit="images", show=runtime.is_main and title is not None) as progress:
        while done < count:
            for part in runtime.on_all(turn):  # An error on one rank is raised on all, so none is left waiting.
                if part is not None:
                    done += len(part)
                    yield part
            progress.update(done)

"""Evaluation mode, and combining results across accumulation chunks and ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkeel.logs.progress import Progress
from trainkeel.torch.backend_flags import tf32
from trainkeel.torch.runtime import Runtime


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Run a block of code in eval mode and without gradients, and then restore each submodule's mode.

    Args:
        *models: The models to switch.

    Yields:
        Nothing. Use it in a `with` statement.

    Example:
        >>> model = nn.Dropout()
        >>> with evaluating(model):
        ...     model(torch.ones(2))
        tensor([1., 1.])
        >>> model.training
        True
    """
    # The mode is saved for each submodule, since frozen parts stay in eval mode during training.
    modes = {module: module.training for model in models for module in model.modules()}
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
    """Turn off autocast and TF32, which cuDNN uses by default. ODE solvers and scores need full float32."""
    with tf32(False) if device.type == "cuda" else nullcontext(), torch.autocast(device.type, enabled=False):
        yield


def mean_of(chunks: list[dict[str, Tensor]]) -> dict[str, Any]:
    """Average the values of a step's accumulation chunks.

    Args:
        chunks: For each chunk, scalars by name. All chunks have the same names.

    Returns:
        The mean for each name.

    Example:
        >>> mean_of([{"loss": torch.tensor(1.0)}, {"loss": torch.tensor(3.0)}])
        {'loss': tensor(2.)}
    """
    if len(chunks) == 1:
        return dict(chunks[0])
    return {name: torch.stack([chunk[name].detach() for chunk in chunks]).mean() for name in chunks[0]}


def in_turns(batches: Iterator[Tensor], count: int, runtime: Runtime, title: str | None = None) -> Iterator[np.ndarray]:
    """Gather, in order, the batches that the ranks compute in turn. Every rank must call this.

    Args:
        batches: This rank's results, such as one for each batch of `Batches.in_order`. Each is [rows, ...].
        count: The number of rows over all ranks.
        runtime: The ranks.
        title: The title of a progress bar. Without one, no bar is shown.

    Yields:
        Every rank's batches as NumPy arrays, in the order of the rows, on every rank.
    """

    def next_batch() -> np.ndarray | None:
        mine = next(batches, None)
        return None if mine is None else mine.cpu().numpy()

    done = 0
    with Progress(title or "", count, unit="images", show=runtime.is_main and title is not None) as progress:
        while done < count:
            # An error on one rank is raised on all of them, so that none is left waiting.
            for part in runtime.on_all(next_batch):
                if part is not None:
                    done += len(part)
                    yield part
            progress.update(done)

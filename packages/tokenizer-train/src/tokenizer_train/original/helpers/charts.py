"""Writing entropy and codebook charts to files, and logging them to an accelerator's trackers."""

import importlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from accelerate import Accelerator
from numpy.typing import ArrayLike
from torch import Tensor

from tokenizer_train.analysis.entropy import nats_per_unit
from tokenizer_train.analysis.plots import bar_figure
from trainkeel.io import PathLike, atomic_file

Series = Tensor | ArrayLike | None
UNITS = {2.0: "bits", math.e: "nats"}


def _save_bars(path: PathLike, series: Mapping[str, Series], title: str, ylabel: str, limit: float | None) -> bool:
    """Write a bar chart of the series that have values. Return False if none has, or matplotlib is missing."""
    lists = {name: y.tolist() if isinstance(y, Tensor) else y for name, y in series.items()}
    present = {name: y for name, y in lists.items() if y is not None and np.size(y)}
    if not present:
        return False
    try:
        figure = bar_figure(present, title, ylabel, limit)
    except ImportError:
        return False
    with atomic_file(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:] or "png")
    return True


def _save_entropies(path: PathLike, series: Mapping[str, Series], title: str, base: float, codes: int | None) -> bool:
    unit = nats_per_unit(base)
    limit = math.log(codes) / unit if codes and codes > 0 else None
    return _save_bars(path, series, title, UNITS.get(base, f"entropy, base {base:g}"), limit)


def step_folder(save_dir: PathLike, kind: str, global_step: int, rFID: float, gFID: float) -> Path:
    """Return the folder for a step's charts. `kind` is `ae` for the tokenizer and `ar` for the prior."""
    return Path(save_dir, f"analysis_{kind}", f"Step={global_step + 1}-rFID={rFID:.4f}-gFID={gFID:.4f}")


def log_value(accelerator: Accelerator, name: str, value: Any, global_step: int) -> None:
    accelerator.log({f"analysis/{name}": value, "global_step": global_step + 1}, step=global_step + 1)


def log_chart(accelerator: Accelerator, name: str, path: Path, global_step: int) -> None:
    """Log a chart as an image to wandb and TensorBoard. Without wandb, `accelerator.log` gets the file's path."""
    trackers = {tracker.name: tracker for tracker in getattr(accelerator, "trackers", ())}
    is_png = path.suffix.lower() in ("", ".png")
    value = importlib.import_module("wandb").Image(str(path)) if is_png and "wandb" in trackers else str(path)
    log_value(accelerator, name, value, global_step)
    if is_png and "tensorboard" in trackers:
        with PIL.Image.open(path) as image:
            images = {f"analysis/{name}": np.array(image.convert("RGB"))[None]}
        trackers["tensorboard"].log_images(images, step=global_step + 1, dataformats="NHWC")


def plot_data_conditional_entropy(
    out_path: PathLike,
    H_cond: Series,
    log_base: float = 2.0,
    codebook_size: int | None = None,
    title_prefix: str = "Data conditional entropy",
) -> bool:
    """Write a bar chart of the data's entropy at each position, given the tokens before it.

    Args:
        out_path: The file to write. Its suffix gives the format.
        H_cond: The entropies, [L].
        log_base: The base that they were computed with.
        codebook_size: The number of codes K, for a reference line at log K.
        title_prefix: The chart's title.

    Returns:
        Whether the chart was written. It is not if there are no values, or matplotlib is missing.
    """
    return _save_entropies(out_path, {"data": H_cond}, title_prefix, log_base, codebook_size)


def plot_ar_prefix_conditional_entropy(
    out_path: PathLike,
    H: Series,
    log_base: float = 2.0,
    codebook_size: int | None = None,
    title_prefix: str = "AR predictive conditional entropy",
) -> bool:
    """Write a bar chart of the entropy of a prior's predictions at each position.

    Args:
        out_path: The file to write. Its suffix gives the format.
        H: The entropies, [L].
        log_base: The base that they were computed with.
        codebook_size: The number of codes K, for a reference line at log K.
        title_prefix: The chart's title.

    Returns:
        Whether the chart was written. It is not if there are no values, or matplotlib is missing.
    """
    return _save_entropies(out_path, {"prior": H}, title_prefix, log_base, codebook_size)


def plot_posterior_entropy(
    sample_entropy: Series,
    aggregated_entropy: Series,
    *,
    accelerator: Accelerator,
    save_dir: PathLike,
    global_step: int,
    rFID: float = 0.0,
    gFID: float = 0.0,
    log_base: float = 2.0,
    codebook_size: int | None = None,
    out_name: str = "ae_pos_posterior_entropy.png",
) -> None:
    """Chart and log the entropy of the code at each position, on the main process.

    The original project computes the two series from different distributions, so either may be the higher.

    Args:
        sample_entropy: The mean entropy of one image's softmax, [L], or None.
        aggregated_entropy: The entropy of the chosen codes' counts over all images, [L], or None.
        accelerator: The accelerator, whose trackers receive the chart.
        save_dir: The chart is written to a folder for this step under `save_dir/analysis_ae`.
        global_step: The step, counted from 0.
        rFID: The reconstruction FID, for that folder's name.
        gFID: The generation FID, for that folder's name.
        log_base: The base that the entropies were computed with.
        codebook_size: The number of codes K, for a reference line at log K.
        out_name: The file's name.
    """
    path = step_folder(save_dir, "ae", global_step, rFID, gFID) / out_name
    series = {"one image's softmax": sample_entropy, "all images' counts": aggregated_entropy}
    if accelerator.is_main_process and _save_entropies(path, series, "Entropy of the code", log_base, codebook_size):
        log_chart(accelerator, "ae_pos_posterior_entropy", path, global_step)


def plot_codebook_usage(
    codebook_usage: Tensor | None,
    *,
    accelerator: Accelerator,
    save_dir: PathLike,
    global_step: int,
    rFID: float = 0.0,
    gFID: float = 0.0,
    out_name: str = "ae_pos_code_usage_rate.png",
) -> None:
    """Chart and log the fraction of the codes that each position uses, on the main process.

    Args:
        codebook_usage: How often each position chose each code, [L, K]. With None, nothing happens.
        accelerator: The accelerator, whose trackers receive the chart.
        save_dir: The chart is written to a folder for this step under `save_dir/analysis_ae`.
        global_step: The step, counted from 0.
        rFID: The reconstruction FID, for that folder's name.
        gFID: The generation FID, for that folder's name.
        out_name: The file's name.
    """
    if accelerator.is_main_process and codebook_usage is not None and codebook_usage.ndim == 2:
        path = step_folder(save_dir, "ae", global_step, rFID, gFID) / out_name
        used = (codebook_usage > 0).float().mean(1)
        if _save_bars(path, {"used": used}, "Codes in use", "share of the codebook", None):
            log_chart(accelerator, "ae_pos_code_usage_rate", path, global_step)

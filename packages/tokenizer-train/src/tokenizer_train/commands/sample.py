"""The `sample` command, which generates new images with a prior."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.data.loader import Loader
from tokenizer_train.evaluation.images import sample_batches
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.seeding import derive_seed
from trainkeel.vision.commands import check_image_file, check_sample_count, cycle_classes, write_samples


@restores_settings
def sample(
    path: PathLike,
    n: int = 64,
    out: PathLike | None = None,
    *,
    classes: int | str | Sequence[int | str] | None = None,
    seed: int = 0,
    setting: str | None = None,
    variations: int = 1,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Generate images with a trained prior.

    Args:
        path: A run, a checkpoint or an export that holds a prior.
        n: The number of images.
        out: A .png for a grid, or an .npz with `arr_0` and `labels`.
        classes: The names or numbers of the classes to cycle through. The default is all. "null" is the null class.
        seed: The random seed. The images also depend on `eval.batch_size`.
        setting: A shorthand such as `sc:0.7:3.75:0.2`, or `unguided`, in place of the `sampling.` keys.
        variations: The number of consecutive images that share a prologue and differ only in their visual tokens.
        overrides: Values for `sampling.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a quantizer that the model's config names as `module:factory`.

    Returns:
        `n`, `seed` and the number of `classes`. Without `out`, there are also the `images` [n, H, W, C] and their
        `labels`.

    Raises:
        UserError: If `path` holds no prior, a class or setting is unknown, or `out` would replace an input.
    """
    check_sample_count(n)
    if variations < 1:
        raise UserError(f"--variations must be at least 1, got {variations}")
    stored = Stored(path, checkpoint, weights, overrides, ["sampling."], allow_code)
    runtime = stored.runtime()
    generator = stored.generator(setting).to(runtime.device)
    out = check_image_file(out, n, generator.tokenizer.shape, stored.inputs)
    loader = Loader.of(stored.config, runtime)

    null = generator.prior.num_classes
    labels = torch.from_numpy(cycle_classes(classes, generator.classes, null, math.ceil(n / variations)))
    prefix = None
    if variations > 1:
        prefix = _sample_prologues(generator, labels, seed, loader).repeat_interleave(variations, 0)[:n]
        labels = labels.repeat_interleave(variations)[:n]
    images = sample_batches(generator, labels, seed, loader, prefix)

    class_count = len(labels.unique())
    if variations > 1:
        columns = variations
    elif 4 <= class_count <= 16:  # Each class gets a column, if that fits on a page.
        columns = class_count
    else:
        columns = round(n**0.5)
    results = {"n": n, "seed": seed, "classes": class_count}
    return write_samples(images, n, out, runtime, stored.intensity_range, columns, results, labels=labels.numpy())


def _sample_prologues(generator: ImageGenerator, labels: Tensor, seed: int, loader: Loader) -> Tensor:
    """Sample one prologue for each label, [len(labels), Z]. Every rank gets the same ones."""
    length, variant = generator.tokenizer.layout.prologue_length, generator.tokenizer.config.variant
    if not length:
        raise UserError(f"--variations keeps a prologue fixed; a {variant} tokenizer has none")
    noise = torch.Generator().manual_seed(derive_seed(seed, "prologue"))
    with loader.runtime.autocast():
        rows = [generator.sample_tokens(part, generator=noise) for part in labels.split(loader.batch_size)]
    return torch.cat(rows)[:, :length]

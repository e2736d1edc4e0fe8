"""New images from a prior."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.errors import UserError, suggestion
from trainkeel.io import PathLike
from trainkeel.seeding import derive_seed
from trainkeel.torch import Runtime
from trainkeel.vision.commands import check_image_file, check_sample_count, seeded_batches, write_samples


def balanced_labels(generator: ImageGenerator, count: int) -> Tensor:
    """The classes in turn; the null class if there are none."""
    return (
        torch.arange(count) % len(generator.classes)
        if generator.classes
        else torch.full((count,), generator.prior.num_classes)
    )


def draw_images(
    generator: ImageGenerator,
    labels: Tensor,
    seed: int,
    batch_size: int,
    runtime: Runtime,
    prefix: Tensor | None = None,
) -> Iterator[Tensor]:
    """This rank's batches of images for `labels`: every `runtime.size`-th, each with a seed of its own."""
    for rows, noise in seeded_batches(len(labels), seed, batch_size, runtime):
        with runtime.autocast():
            images = generator.sample(labels[rows], generator=noise, prefix=None if prefix is None else prefix[rows])
        yield images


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
) -> dict[str, Any]:
    """Draw `n` images into `out`, a .png grid or an .npz (`arr_0`, `labels`); without `out`, return them as `images`.

    Args:
        classes: Names or numbers, taken in turn; by default all. "null" is the null class.
        setting: A shorthand such as `sc:0.7:3.75:0.2`, or `unguided`, in place of the `sampling.` keys.
        variations: So many images in a row share one prologue and differ in their visual tokens.
    """
    check_sample_count(n)
    if variations < 1:
        raise UserError(f"--variations must be at least 1, got {variations}")
    stored = Stored(path, checkpoint, weights, overrides, ["sampling."])
    runtime, config = stored.runtime(), stored.config
    generator = stored.generator(setting).to(runtime.device)
    out, groups = check_image_file(out, n, generator.tokenizer.shape, stored.inputs), -(-n // variations)
    labels = balanced_labels(generator, groups)
    if classes is not None:
        asked = torch.tensor(
            [_label(name, generator) for name in ([classes] if isinstance(classes, int | str) else classes)]
        )
        labels = asked[torch.arange(groups) % len(asked)]
    prefix = None
    if variations > 1:
        prefix = _prologues(generator, labels, seed, config.eval.batch_size, runtime).repeat_interleave(variations, 0)[
            :n
        ]
        labels = labels.repeat_interleave(variations)[:n]
    drawn = draw_images(generator, labels, seed, config.eval.batch_size, runtime, prefix)
    results: dict[str, Any] = {"n": n, "seed": seed, "classes": len(labels.unique())}
    # A column per class where that fits a page.
    columns = variations if variations > 1 else results["classes"] if 4 <= results["classes"] <= 16 else round(n**0.5)
    return results | write_samples(drawn, n, out, runtime, stored.intensity_range, columns, labels=labels.numpy())


def _label(name: int | str, generator: ImageGenerator) -> int:
    """A class by its name or, if no class has that name, by its number."""
    known, text = generator.classes, str(name)
    for spelling in (text, *(other for other in known if other.casefold() == text.casefold())):
        if isinstance(name, str) and spelling in known:
            return known.index(spelling)
    if text == "null":
        return generator.prior.num_classes
    if text.isdecimal() and int(text) < len(known):
        return int(text)
    if not known:
        raise UserError(f"--class {name}: this prior was trained without labels")
    raise UserError(
        f"--class {name}: expected a name or a number from 0 to {len(known) - 1}; {suggestion(text, known)}"
    )


def _prologues(generator: ImageGenerator, labels: Tensor, seed: int, batch_size: int, runtime: Runtime) -> Tensor:
    length = generator.tokenizer.layout.prologue_length
    if not length:
        raise UserError(
            f"--variations keeps a prologue fixed; a {generator.tokenizer.config.variant} tokenizer has none"
        )
    noise = torch.Generator().manual_seed(derive_seed(seed, "prologue"))
    with runtime.autocast():
        return torch.cat(
            [generator.sample_tokens(part, generator=noise)[:, :length] for part in labels.split(batch_size)]
        )

"""The `score` command, which says how unusual each image is to a model."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenizer_train.data.images import check_shape
from tokenizer_train.data.loader import Loader
from tokenizer_train.models.prior import Prior
from tokenizer_train.stored import Stored
from trainkeel.commands import Weights
from trainkeel.config import Overrides
from trainkeel.io import PathLike
from trainkeel.scopes import restores_settings
from trainkeel.vision.commands import Measurements, score_images, squared_error
from trainkeel.vision.data import Subset


@restores_settings
def score(
    path: PathLike,
    out: PathLike | None = None,
    *,
    source: object | None = None,
    split: str | None = None,
    reference: object | None = None,
    overrides: Overrides = (),
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    allow_code: bool = False,
) -> dict[str, Any]:
    """Give each image its reconstruction error, its likelihood and the p-value of how unusual it is.

    Args:
        path: A run, a checkpoint or an export. Without a prior, there is no likelihood.
        out: A .csv with a row for each image. A sheet of the most unusual ones is written beside it.
        source: The images, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "test".
        reference: Ordinary images that the model was not trained on. By default, they are its held-out images.
        overrides: Values for `data.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.

    Returns:
        The number of images `n`, how many are `unusual` at p < 0.05, and the names of the `most_unusual`, among other
        details. Without `out`, `scores` holds the table's columns, such as `name`, `mse`, `nll` and `p_value`.

    Raises:
        UserError: If the model or the images cannot be read, none is held out, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data."], allow_code)
    runtime = stored.runtime()
    if stored.has_prior:
        model = stored.generator().to(runtime.device)
        stored.require_null_class(bool(model.classes))
        tokenizer, prior = model.tokenizer, model.prior
    else:
        tokenizer, prior = stored.unlabelled_tokenizer().to(runtime.device), None

    @torch.no_grad()
    def measure(images: Subset) -> Iterator[tuple[Tensor, list[Tensor]]]:
        for batch in Loader.of(stored.config, runtime, check_shape(images.dataset, stored)).batches(images):
            x = batch["images"]
            with runtime.autocast():
                output = tokenizer(x)
                row = [squared_error(output.reconstruction, x)]
                if prior is not None:
                    nll, predicted = _predict(prior, output.tokens)
                    # No prior can foresee fine texture, so the two are compared after a blur.
                    blurred = (F.avg_pool2d(y, 3, 1, 1) for y in (tokenizer.decode(predicted).clamp(-1, 1), x))
                    row += [nll, squared_error(*blurred)]
            yield x, row

    columns = ["mse"] if prior is None else ["mse", "nll", "prediction_mse"]
    return score_images(stored, runtime, out, source, split, reference, Measurements(columns, columns[-1:], measure))


def _predict(prior: Prior, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's −ln p [B], and the likeliest visual token at each place, given the true ones before it [B, L].

    The likelihood punishes a code that looks like the expected one as hard as one that does not. The image that the
    predicted tokens decode to tells the two apart.
    """
    logits, layout = prior(tokens, None), prior.layout
    nll = F.cross_entropy(logits.flatten(0, 1), prior.to_sequence(tokens).flatten(), reduction="none")
    visual = logits[:, -layout.visual_length :, : layout.visual_codes].argmax(-1)
    return nll.view(len(tokens), -1).sum(1), torch.cat([tokens[:, : layout.prologue_length], visual], 1)

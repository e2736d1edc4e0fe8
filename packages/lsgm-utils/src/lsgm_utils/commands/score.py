"""The `score` command, which says how unusual each image is to a model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lsgm_utils.config import refuse_idle_keys
from lsgm_utils.evaluation.reader import Reader
from lsgm_utils.models.building import Networks
from lsgm_utils.models.latents import decode_groups, encode_groups
from lsgm_utils.models.lsgm import LSGM
from lsgm_utils.models.vae import VAE
from lsgm_utils.probability.tensors import normal_log_p, sum_rows
from lsgm_utils.stored import Stored, require_shape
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
    networks: Networks = None,
) -> dict[str, Any]:
    """Give each image its reconstruction error, its likelihood and the p-value of how unusual it is.

    Args:
        path: A run, a checkpoint or an export.
        out: A .csv with a row for each image. A sheet of the most unusual ones is written beside it.
        source: The images, as a path or in memory. By default, they are the model's own data.
        split: "train", "validation", "test" or "all". The default is "all" with a `source`, and otherwise "test".
        reference: Ordinary images that the model was not trained on. By default, they are its held-out images.
        overrides: Values for `data.` and `likelihood.` keys, `run.device`, `run.precision` or `eval.batch_size`.
        checkpoint: "best" (the last, if the run ranks none), "last", or a step.
        weights: "ema" or "raw". "auto" takes the EMA weights where there are any.
        allow_code: Whether to import a `module:factory` that the model's config names.
        networks: Your own networks, as for `train` and `train_prior`, to load the weights into.

    Returns:
        The number of images `n`, how many are `unusual` at p < 0.05, and the names of the `most_unusual`, among other
        details. Without `out`, `scores` holds the table's columns, such as `name`, `mse`, `nll` and `p_value`.

    Raises:
        UserError: If the model or the images cannot be read, none is held out, or `out` would replace an input.
    """
    stored = Stored(path, checkpoint, weights, overrides, ["data.", "likelihood."], allow_code)
    refuse_idle_keys(stored.changed, stored.config)
    runtime = stored.runtime()
    model = stored.image_model(networks).to(runtime.device)
    stored.require_null_class(model.prior is not None and model.prior.embedding is not None)

    vae = model.vae
    assert vae is not None

    @torch.no_grad()
    def measure(images: Subset) -> Iterator[tuple[Tensor, list[Tensor]]]:
        require_shape(images.dataset, vae)
        for x, thresholds, generator in Reader(images, stored.config, runtime).batches(vae):
            with runtime.autocast():
                groups = encode_groups(vae, x, thresholds)
                error = squared_error(decode_groups(vae, groups), x)
            bound = [model.bound(x, None, generator, thresholds).nelbo] if isinstance(vae, VAE) else []
            z = torch.cat(groups[: vae.modelled_groups], 1).float()
            yield x, [error, *bound, _latent_nll(model, z, generator)]

    # The bound is no evidence: it mostly measures how much fine detail an image has.
    columns = ["mse", "nll", "latent_nll"] if isinstance(vae, VAE) else ["mse", "latent_nll"]
    measurements = Measurements(columns, ["mse", "latent_nll"], measure)
    return score_images(stored, runtime, out, source, split, reference, measurements)


def _latent_nll(model: LSGM, z: Tensor, generator: torch.Generator) -> Tensor:
    """Return −ln p(z) [B] under the score-based prior, or under N(0, 1) for a VAE alone."""
    if model.prior is None:
        return -sum_rows(normal_log_p(z))
    return model.prior.nll(z, model.likelihood, model.prior.probes(len(z), model.likelihood, generator)).nll

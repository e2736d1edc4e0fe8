"""How well a tokenizer reconstructs, and how it uses its codebooks."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from tokenizer_train.analysis.entropy import (
    compute_aggregated_entropy_from_counts,
    compute_posterior_entropy_from_logits,
    conditional_entropy,
)
from tokenizer_train.analysis.plots import bar_figure
from tokenizer_train.data.loader import Loader
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.logs import Image
from trainkeel.vision import psnr, ssim
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
COLLAPSED = 0.1  # A codebook has collapsed if it uses less than this fraction of the codes that it could have used.


@dataclass(frozen=True)
class Encoded:
    """The tokens and scores of a set of images. The rows are in no particular order."""

    layout: TokenLayout
    scores: dict[str, float]  # The means over the images.
    rows: np.ndarray  # The tokens and labels [n, L + 1], as in a token file.
    prologue_bits: np.ndarray  # The mean entropy, in bits, of the softmax that the prologue is trained with, [Z].
    prologue_mean: np.ndarray  # The mean of that softmax over the images, [Z, codes].

    def codebooks(self) -> dict[str, torch.Tensor]:
        """Return each codebook's counts [positions, codes], in row order, keyed by the prefix of its scores' names."""
        layout = self.layout
        tokens = torch.from_numpy(self.rows[:, :-1].astype(np.int64)).T  # [L, n]
        z = layout.prologue_length
        books = {"prologue_": (tokens[:z], layout.prologue_codes), "": (tokens[z:], layout.visual_codes)}
        return {
            name: torch.zeros(len(ids), size, dtype=torch.long).scatter_add_(1, ids, torch.ones_like(ids))
            for name, (ids, size) in books.items()
            if size
        }

    def usage(self) -> dict[str, float]:
        """Return each codebook's usage and perplexity, and warn if it has collapsed."""
        scores = {}
        for prefix, counts in self.codebooks().items():
            totals = counts.sum(0)
            used, size = int(totals.count_nonzero()), len(totals)
            scores[f"{prefix}codebook_usage"] = used / size
            scores[f"{prefix}codebook_perplexity"] = 2 ** float(compute_aggregated_entropy_from_counts(totals[None]))
            possible = min(size, int(totals.sum()))  # There cannot be more codes in use than tokens.
            if used < max(COLLAPSED * possible, min(2, possible)):
                message = "the %scodebook has collapsed: %d of %d codes are in use; restart.every revives dead codes"
                log.warning(message, prefix.replace("_", " "), used, size)
        return scores

    def entropies(self) -> dict[str, np.ndarray]:
        """Return the bits of each position's code, [L]: over all images and, with a prologue, given one image.

        Both are of one distribution, so the second is never the larger, and their difference is what the code tells
        about the image. A visual code is the nearest one, which leaves it no entropy given the image.
        """
        visual = compute_aggregated_entropy_from_counts(self.codebooks()[""]).numpy()
        if not self.layout.prologue_length:
            return {"over all images": visual}
        prologue = compute_aggregated_entropy_from_counts(torch.from_numpy(self.prologue_mean)).numpy()
        return {
            "over all images": np.concatenate([prologue, visual]),
            "given one image": np.concatenate([self.prologue_bits, np.zeros_like(visual)]),
        }

    def plots(self) -> dict[str, Image]:
        """Chart the codebook usage and the entropies of each position."""
        counts = list(self.codebooks().values())
        limit = np.concatenate([np.full(len(book), np.log2(book.shape[1])) for book in counts])
        used = torch.cat([book.count_nonzero(1) / book.shape[1] for book in counts])
        n = len(self.rows)
        prefix_title = f"Entropy given the prefix; {n} rows allow {np.log2(n):.1f} bits in all"
        prefix_bits, _ = conditional_entropy(self.rows[:, :-1])
        return {
            "codebook/usage": Image(bar_figure({"used": used.numpy()}, "Codes in use", "share of the codebook")),
            "entropy/posterior": Image(bar_figure(self.entropies(), "Entropy of the code", "bits", limit)),
            "entropy/prefix": Image(bar_figure({"data": prefix_bits}, prefix_title, "bits", limit)),
        }


@torch.no_grad()
def encode_and_score(tokenizer: Tokenizer, images: Subset, loader: Loader) -> Encoded:
    """Encode and decode the images. The ranks share the work, and each gets the whole result."""
    runtime, layout = loader.runtime, tokenizer.layout
    scores, rows = [], []
    bits = np.zeros(layout.prologue_length)
    probabilities = np.zeros((layout.prologue_length, layout.prologue_codes))
    for batch in loader.batches(images):
        with runtime.autocast():
            encoding = tokenizer.quantize(batch["images"], batch["labels"])
            fake = tokenizer.render(encoding.visual.codes, batch["labels"]).clamp(-1, 1).cpu().numpy()
        real = batch["images"].cpu().numpy()
        mse = np.square(real - fake).mean((1, 2, 3)) / 4  # On a scale of 0 to 1, not of −1 to 1.
        scores.append(np.stack([psnr(real, fake), ssim(real + 1, fake + 1), mse], 1))
        rows.append(torch.cat([encoding.tokens, batch["labels"][:, None]], 1).int().cpu().numpy())
        if encoding.prologue is not None:
            logits = tokenizer.semantic_quantizer.logits(encoding.prologue.latents)
            bits += compute_posterior_entropy_from_logits(logits).sum(0).cpu().numpy()
            probabilities += logits.softmax(-1).sum(0).cpu().numpy()

    def from_all_ranks(chunks: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([chunk for of_rank in runtime.gather(chunks) for chunk in of_rank])

    means = dict(zip(("psnr", "ssim", "mse"), from_all_ranks(scores).mean(0).tolist(), strict=True))
    mean_bits = np.sum(runtime.gather(bits), 0) / len(images)
    mean_probabilities = np.sum(runtime.gather(probabilities), 0) / len(images)
    return Encoded(layout, means, from_all_ranks(rows), mean_bits, mean_probabilities)

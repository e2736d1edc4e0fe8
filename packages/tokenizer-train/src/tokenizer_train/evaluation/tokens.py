"""How well a tokenizer reconstructs, and how it uses its codebooks."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from tokenizer_train.evaluation.entropy import (
    compute_aggregated_entropy_from_counts,
    compute_posterior_entropy_from_logits,
    conditional_entropy,
)
from tokenizer_train.evaluation.plots import bar_figure
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.tokenizer import Tokenizer
from trainkeel.logs import Image
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import psnr, ssim
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
COLLAPSED = 0.1  # Of the codes that so many tokens could have used.


@dataclass(frozen=True)
class Encoded:
    """What a pass over images leaves. Rows are in no particular order."""

    layout: TokenLayout
    scores: dict[str, float]  # Means over images.
    rows: np.ndarray  # [n, L + 1], as in a token file.
    # Of the softmax that the prologue is trained with: its mean entropy in bits [Z], and its mean [Z, codes].
    prologue_bits: np.ndarray
    prologue_mean: np.ndarray

    def codebooks(self) -> dict[str, torch.Tensor]:
        """Counts [positions, codes] for each codebook, by the prefix of its scores, in the order of a row."""
        layout, tokens = self.layout, torch.from_numpy(self.rows[:, :-1].astype(np.int64)).T
        z = layout.prologue_length
        books = {"prologue_": (tokens[:z], layout.prologue_codes), "": (tokens[z:], layout.visual_codes)}
        return {
            name: torch.zeros(len(ids), size, dtype=torch.long).scatter_add_(1, ids, torch.ones_like(ids))
            for name, (ids, size) in books.items()
            if size
        }

    def usage(self) -> dict[str, float]:
        found = {}
        for name, counts in self.codebooks().items():
            totals = counts.sum(0)
            used, possible = int(totals.count_nonzero()), min(len(totals), int(totals.sum()))
            found[f"{name}codebook_usage"] = used / len(totals)
            found[f"{name}codebook_perplexity"] = 2 ** float(compute_aggregated_entropy_from_counts(totals[None], 2.0))
            if used < max(COLLAPSED * possible, min(2, possible)):
                advice = "; restart.every brings dead codes back"
                log.warning(
                    "the %scodebook has collapsed: %d of %d codes are in use%s",
                    name.replace("_", " "),
                    used,
                    len(totals),
                    advice,
                )
        return found

    def entropies(self) -> dict[str, np.ndarray]:
        """Return the bits of each position's code, [L]: over all images and, with a prologue, given one image.

        Both are of one distribution, so the second is never the larger, and their difference is what the code tells
        about the image. A visual code is the nearest one, which leaves it no entropy given the image.
        """
        visual = compute_aggregated_entropy_from_counts(self.codebooks()[""], 2.0).numpy()
        if not self.layout.prologue_length:
            return {"over all images": visual}
        prologue = compute_aggregated_entropy_from_counts(torch.from_numpy(self.prologue_mean), 2.0).numpy()
        return {
            "over all images": np.concatenate([prologue, visual]),
            "given one image": np.concatenate([self.prologue_bits, np.zeros_like(visual)]),
        }

    def plots(self) -> dict[str, Image]:
        counts = list(self.codebooks().values())
        limit = np.concatenate([np.full(len(book), np.log2(book.shape[1])) for book in counts])
        used = torch.cat([book.count_nonzero(1) / book.shape[1] for book in counts])
        prefix_title = (
            f"Entropy given the prefix; {len(self.rows)} rows allow {np.log2(len(self.rows)):.1f} bits in all"
        )
        return {
            "codebook/usage": Image(bar_figure({"used": used.numpy()}, "Codes in use", "share of the codebook")),
            "entropy/posterior": Image(bar_figure(self.entropies(), "Entropy of the code", "bits", limit)),
            "entropy/prefix": Image(
                bar_figure({"data": conditional_entropy(self.rows[:, :-1])[0]}, prefix_title, "bits", limit)
            ),
        }


@torch.no_grad()
def encode_and_score(tokenizer: Tokenizer, images: Subset, runtime: Runtime, batch_size: int, workers: int) -> Encoded:
    batches = Batches(images, batch_size * runtime.size, workers=workers, device=runtime.device, ranks=runtime)
    scores, rows, layout = [], [], tokenizer.layout
    bits, mass = np.zeros(layout.prologue_length), np.zeros((layout.prologue_length, layout.prologue_codes))
    for batch in batches.in_order():
        with runtime.autocast():
            encoding = tokenizer.quantize(batch["images"], batch["labels"])
            fake = tokenizer.render(encoding.visual.codes, batch["labels"]).clamp(-1, 1).cpu().numpy()
        real = batch["images"].cpu().numpy()
        scores.append(
            np.stack([psnr(real, fake), ssim(real + 1, fake + 1), np.square(real - fake).mean((1, 2, 3)) / 4], 1)
        )
        rows.append(torch.cat([encoding.tokens, batch["labels"][:, None]], 1).int().cpu().numpy())
        if encoding.prologue is not None:
            logits = tokenizer.semantic_quantizer.logits(encoding.prologue.latents)
            bits += compute_posterior_entropy_from_logits(logits, 2.0).sum(0).cpu().numpy()
            mass += logits.softmax(-1).sum(0).cpu().numpy()
    all_scores, all_rows, all_bits, all_mass = zip(*runtime.gather((scores, rows, bits, mass)), strict=True)
    means = np.concatenate([chunk for part in all_scores for chunk in part]).mean(0).tolist()
    return Encoded(
        layout,
        dict(zip(("psnr", "ssim", "mse"), means, strict=True)),
        np.concatenate([chunk for part in all_rows for chunk in part]),
        np.sum(all_bits, 0) / len(images),
        np.sum(all_mass, 0) / len(images),
    )

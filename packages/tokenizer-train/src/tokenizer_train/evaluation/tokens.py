"""How well a tokenizer reconstructs, and how it uses its codebooks."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from tokenizer_train.entropy import (
    compute_aggregated_entropy_from_counts,
    compute_posterior_entropy_from_logits,
    conditional_entropy,
)
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.tokenizer import Encoding, Tokenizer
from tokenizer_train.plots import bar_figure
from trainkeel.media import Image
from trainkeel.torch import Batches, Runtime
from trainkeel.vision import psnr, ssim
from trainkeel.vision.subsets import Subset

log = logging.getLogger(__name__)
COLLAPSED = 0.1  # Of the codes that so many tokens could have used.


@dataclass(frozen=True)
class Encoded:
    """What a pass over images leaves. Rows are in no particular order."""

    layout: TokenLayout
    scores: dict[str, float]  # Means over images.
    rows: np.ndarray  # [n, L + 1], as in a token file.
    posterior_bits: np.ndarray  # [L]: the entropy of the softmax over code similarities, on the first images.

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

    def plots(self) -> dict[str, Image]:
        counts = list(self.codebooks().values())
        limit = np.concatenate([np.full(len(book), np.log2(book.shape[1])) for book in counts])
        used = torch.cat([book.count_nonzero(1) / book.shape[1] for book in counts])
        over_images = torch.cat([compute_aggregated_entropy_from_counts(book, 2.0) for book in counts])
        entropies = {"of one image": self.posterior_bits, "over all images": over_images.numpy()}
        prefix_title = (
            f"Entropy given the prefix; {len(self.rows)} rows allow {np.log2(len(self.rows)):.1f} bits in all"
        )
        return {
            "codebook/usage": Image(bar_figure({"used": used.numpy()}, "Codes in use", "share of the codebook")),
            "entropy/posterior": Image(bar_figure(entropies, "Entropy of the code", "bits", limit)),
            "entropy/prefix": Image(
                bar_figure({"data": conditional_entropy(self.rows[:, :-1])[0]}, prefix_title, "bits", limit)
            ),
        }


@torch.no_grad()
def encode_and_score(tokenizer: Tokenizer, images: Subset, runtime: Runtime, batch_size: int, workers: int) -> Encoded:
    batches = Batches(images, batch_size * runtime.size, workers=workers, device=runtime.device, ranks=runtime)
    scores, rows, posterior = [], [], None
    for batch in batches.in_order():
        with runtime.autocast():
            encoding = tokenizer.quantize(batch["images"], batch["labels"])
            fake = tokenizer.render(encoding.visual.codes, batch["labels"]).clamp(-1, 1).cpu().numpy()
        real = batch["images"].cpu().numpy()
        scores.append(
            np.stack([psnr(real, fake), ssim(real + 1, fake + 1), np.square(real - fake).mean((1, 2, 3)) / 4], 1)
        )
        rows.append(torch.cat([encoding.tokens, batch["labels"][:, None]], 1).int().cpu().numpy())
        posterior = _posterior_bits(tokenizer, encoding) if posterior is None else posterior
    parts = runtime.gather((scores, rows, posterior))
    means = np.concatenate([chunk for part in parts for chunk in part[0]]).mean(0).tolist()
    all_rows = np.concatenate([chunk for part in parts for chunk in part[1]])
    return Encoded(
        tokenizer.layout, dict(zip(("psnr", "ssim", "mse"), means, strict=True)), all_rows, np.asarray(parts[0][2])
    )


def _posterior_bits(tokenizer: Tokenizer, encoding: Encoding, images: int = 8) -> np.ndarray:
    books = [(tokenizer.quantizer, encoding.visual)]
    if encoding.prologue is not None:
        books.insert(0, (tokenizer.semantic_quantizer, encoding.prologue))
    logits = (book.logits(found.latents[:images]) for book, found in books)
    return torch.cat([compute_posterior_entropy_from_logits(x, 2.0).mean(0) for x in logits]).cpu().numpy()

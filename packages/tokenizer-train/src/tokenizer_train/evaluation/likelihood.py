"""What tokens cost under a prior, and under the counting baselines that it should beat."""

import logging
import math

import numpy as np
import torch

from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.prior import Prior
from trainkeel.torch import Batches, Runtime
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
ADDED_COUNT = 0.1  # To each id of a position's unigram.
UNIGRAM_COUNTS = 30  # The weight of the unigram in each of a bigram's rows.


@torch.no_grad()
def bits_by_step(
    prior: Prior, tokens: Subset | TokenSet, runtime: Runtime, batch_size: int, labelled: bool = True
) -> np.ndarray:
    """The mean cross-entropy of each step of the sequence, [T]."""
    total = torch.zeros(prior.steps, device=runtime.device)
    for batch in Batches(tokens, batch_size * runtime.size, device=runtime.device, ranks=runtime).in_order():
        labels = batch["labels"].masked_fill(batch["labels"] < 0, prior.num_classes) if labelled else None
        with runtime.autocast():
            total += prior.nats(batch["tokens"], labels).sum(0)
    return (runtime.sum(total).cpu().double() / (len(tokens) * math.log(2))).numpy()


def bit_scores(bits: np.ndarray, layout: TokenLayout) -> dict[str, float]:
    """The separator is no token, but the little that it costs is counted."""
    scores = {"bits_per_token": bits.sum() / layout.length, "bits_per_image": bits.sum()}
    if layout.prologue_length:
        visual = bits[-layout.visual_length :].sum()
        scores |= {"prologue_bits_per_image": bits.sum() - visual, "visual_bits_per_image": visual}
    return {name: float(value) for name, value in scores.items()}


def with_other_prologues(tokens: TokenSet, layout: TokenLayout) -> TokenSet:
    """Each row with the prologue of another image of its class, so that the label explains none of the difference."""
    batch = tokens.load_batch(np.arange(len(tokens)))
    rows, z = np.column_stack([batch["tokens"], batch["labels"]]), layout.prologue_length
    if alone := int((np.unique(batch["labels"], return_counts=True)[1] == 1).sum()):
        log.warning(
            "%d of %d images are alone in their class and keep their own prologue, which lowers"
            " visual_bits_with_another_prologue",
            *(alone, len(rows)),
        )
    order = np.random.default_rng(0).permutation(len(rows))
    for label in np.unique(batch["labels"]):
        members = order[batch["labels"][order] == label]
        rows[members, :z] = rows[np.roll(members, 1), :z]
    return TokenSet(tokens.name, rows, tokens.length)


def baseline_bits(train: np.ndarray, test: np.ndarray, layout: TokenLayout, columns: int | None) -> dict[str, float]:
    """Bits per token of `test` [m, L] under per-position counts from `train` [n, L].

    The bigram is the better of two: given the token before, and on a grid of `columns` given the token above.
    A token that has no such neighbour is scored by its unigram.
    """
    z, contexts = layout.prologue_length, max(layout.prologue_codes, layout.visual_codes)
    bits = {"unigram": 0.0, "before": 0.0, "above": 0.0}
    for position in range(layout.length):
        size = layout.prologue_codes if position < z else layout.visual_codes
        seen, asked = train[:, position], test[:, position]
        unigram = (np.bincount(seen, minlength=size)[asked] + ADDED_COUNT) / (len(seen) + ADDED_COUNT * size)
        above = position - columns if columns and position - columns >= z else -1
        for name, context in {"unigram": -1, "before": position - 1, "above": above}.items():
            p = unigram
            if context >= 0:
                # Sorted pairs in place of a table, which would have 16384² cells.
                pairs, wanted = np.sort(train[:, context] * size + seen), test[:, context] * size + asked
                both = pairs.searchsorted(wanted, "right") - pairs.searchsorted(wanted)
                given = np.bincount(train[:, context], minlength=contexts)[test[:, context]]
                p = (both + UNIGRAM_COUNTS * unigram) / (given + UNIGRAM_COUNTS)
            bits[name] -= float(np.log2(p).mean()) / layout.length
    return {"unigram_bits_per_token": bits["unigram"], "bigram_bits_per_token": min(bits["before"], bits["above"])}

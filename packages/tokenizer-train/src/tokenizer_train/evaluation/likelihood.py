"""The cross-entropy of tokens under a prior, and under the n-gram baselines that the prior should beat."""

import logging
import math

import numpy as np
import torch

from tokenizer_train.data.loader import Loader
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.layout import TokenLayout
from trainkeel.vision.data import Subset

log = logging.getLogger(__name__)
ADDED_COUNT = 0.1  # The pseudo-count that smooths each position's unigram.
UNIGRAM_COUNTS = 30  # The weight, in counts, with which the unigram smooths the bigram.


@torch.no_grad()
def bits_by_step(generator: ImageGenerator, tokens: Subset | TokenSet, loader: Loader) -> np.ndarray:
    """Return the prior's mean cross-entropy at each step of the sequence, in bits, [T]."""
    prior, runtime = generator.prior, loader.runtime
    total = torch.zeros(prior.steps, device=runtime.device)
    for batch in loader.batches(tokens):
        labels = batch["labels"].masked_fill(batch["labels"] < 0, prior.num_classes) if generator.classes else None
        with runtime.autocast():
            total += prior.nats(batch["tokens"], labels).sum(0)
    return (runtime.sum(total).cpu().double() / (len(tokens) * math.log(2))).numpy()


def bit_scores(bits: np.ndarray, layout: TokenLayout) -> dict[str, float]:
    """Summarise the bits of each step, [T]. The separator is not counted as a token, but its small cost is included."""
    scores = {"bits_per_token": bits.sum() / layout.length, "bits_per_image": bits.sum()}
    if layout.prologue_length:
        visual = bits[-layout.visual_length :].sum()
        scores |= {"prologue_bits_per_image": bits.sum() - visual, "visual_bits_per_image": visual}
    return {name: float(value) for name, value in scores.items()}


def with_other_prologues(tokens: TokenSet, layout: TokenLayout) -> TokenSet:
    """Give each row the prologue of another image of its class, so that the label explains none of the change."""
    batch = tokens.load_batch(np.arange(len(tokens)))
    rows = np.column_stack([batch["tokens"], batch["labels"]])
    z = layout.prologue_length
    classes, sizes = np.unique(batch["labels"], return_counts=True)
    if alone := int((sizes == 1).sum()):
        effect = "and keep their own prologue, which lowers visual_bits_with_another_prologue"
        log.warning("%d of %d images are alone in their class %s", alone, len(rows), effect)
    order = np.random.default_rng(0).permutation(len(rows))
    for label in classes:
        members = order[batch["labels"][order] == label]
        rows[members, :z] = rows[np.roll(members, 1), :z]
    return TokenSet(tokens.name, rows, tokens.length)


def baseline_bits(train: np.ndarray, test: np.ndarray, layout: TokenLayout, columns: int | None) -> dict[str, float]:
    """Return the bits per token of `test` [m, L] under a unigram and a bigram counted per position in `train` [n, L].

    The bigram is the better of two. One conditions on the token before, and the other on the token above in a grid of
    `columns`. A token that has no such neighbour is scored by the unigram.
    """
    z, contexts = layout.prologue_length, max(layout.prologue_codes, layout.visual_codes)
    bits = {"unigram": 0.0, "before": 0.0, "above": 0.0}
    for position in range(layout.length):
        size = layout.prologue_codes if position < z else layout.visual_codes
        fitted, scored = train[:, position], test[:, position]
        unigram = (np.bincount(fitted, minlength=size)[scored] + ADDED_COUNT) / (len(fitted) + ADDED_COUNT * size)
        above = position - columns if columns and position - columns >= z else -1
        for name, context in {"unigram": -1, "before": position - 1, "above": above}.items():
            p = unigram
            if context >= 0:
                # The pairs are counted by sorting, because a table could have 16384² cells.
                pairs = np.sort(train[:, context] * size + fitted)
                wanted = test[:, context] * size + scored
                pair_counts = pairs.searchsorted(wanted, "right") - pairs.searchsorted(wanted)
                context_counts = np.bincount(train[:, context], minlength=contexts)[test[:, context]]
                p = (pair_counts + UNIGRAM_COUNTS * unigram) / (context_counts + UNIGRAM_COUNTS)
            bits[name] -= float(np.log2(p).mean()) / layout.length
    return {"unigram_bits_per_token": bits["unigram"], "bigram_bits_per_token": min(bits["before"], bits["above"])}

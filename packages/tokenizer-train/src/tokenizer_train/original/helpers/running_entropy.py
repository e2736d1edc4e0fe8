"""Collecting each position's entropy from all ranks, batch by batch, and then charting it."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import pad

from tokenizer_train.analysis.entropy import compute_posterior_entropy_from_logits
from tokenizer_train.original.helpers import charts, trie
from tokenizer_train.original.helpers.processes import AcceleratorRanks
from trainkeel.io import PathLike


def _grow(acc: dict[str, Any], length: int, device: torch.device) -> None:
    """Pad the running sums and counts with zeros to at least `length` positions."""
    for key, dtype in ("ent_sum", torch.float32), ("ent_cnt", torch.int64):
        held = torch.zeros(0, dtype=dtype, device=device) if acc.get(key) is None else acc[key]
        acc[key] = pad(held, (0, max(length - len(held), 0)))


@torch.no_grad()
def draw_conditional_entropy(
    acc: dict[str, Any],
    *,
    logits: Tensor | None = None,
    accelerator: Accelerator,
    save_dir: PathLike,
    global_step: int,
    log_base: float = 2.0,
    finalize: bool = False,
    rFID: float = 0.0,
    gFID: float = 0.0,
    codebook_size: int | None = None,
) -> None:
    """Collect the entropy of a prior's predictions over batches, and chart and log its means in a last call.

    Every rank must make the last call, even a rank that had no batch.

    Args:
        acc: The running sums, which are updated in place. Start with `{}`.
        logits: One batch's logits [B, L, K]. L may vary between calls.
        accelerator: The accelerator, whose trackers receive the chart.
        save_dir: The chart is written to a folder for this step under `save_dir/analysis_ar`.
        global_step: The step, counted from 0.
        log_base: The base of the logarithm. 2 gives bits.
        finalize: Whether this is the last call, which takes no logits.
        rFID: The reconstruction FID, for that folder's name.
        gFID: The generation FID, for that folder's name.
        codebook_size: The number of codes K, for a reference line at log K.

    Raises:
        ValueError: If the logits do not have three axes.
    """
    if not finalize:
        if logits is not None:
            if logits.ndim != 3:
                raise ValueError(f"expected logits [B, L, K], got the shape {list(logits.shape)}")
            batch, length, _ = logits.shape
            _grow(acc, length, accelerator.device)
            sums = compute_posterior_entropy_from_logits(logits, log_base).sum(0)
            acc["ent_sum"][:length] += sums.to(acc["ent_sum"].device)
            acc["ent_cnt"][:length] += batch
        return
    own = 0 if acc.get("ent_sum") is None else len(acc["ent_sum"])
    length = max(AcceleratorRanks(accelerator).gather(own))
    if not length:
        return
    _grow(acc, length, accelerator.device)
    acc.update({key: accelerator.reduce(acc[key], reduction="sum") for key in ("ent_sum", "ent_cnt")})
    if accelerator.is_main_process and acc["ent_cnt"].any():
        means = (acc["ent_sum"] / acc["ent_cnt"]).tolist()
        path = charts.step_folder(save_dir, "ar", global_step, rFID, gFID) / "ar_prefix_conditional_entropy.png"
        if charts.plot_ar_prefix_conditional_entropy(path, means, log_base, codebook_size):
            charts.log_chart(accelerator, path.stem, path, global_step)
        charts.log_value(accelerator, "ar_entropy_mean_per_pos", float(np.nanmean(means)), global_step)


def draw_data_conditional_entropy(
    trie_root: trie.TrieNode | None,
    *,
    idx: Tensor | None = None,
    accelerator: Accelerator,
    save_dir: PathLike,
    global_step: int,
    log_base: float = 2.0,
    finalize: bool = False,
    rFID: float = 0.0,
    gFID: float = 0.0,
    max_depth: int = 0,
    codebook_size: int | None = None,
) -> trie.TrieNode | None:
    """Collect tokens over batches, and chart and log their entropy given the prefix in a last call.

    Every rank must make every call.

    Args:
        trie_root: The result of the previous call. Start with None.
        idx: This rank's tokens [B, L], or None if it has none. B may differ between ranks.
        accelerator: The accelerator, whose trackers receive the chart.
        save_dir: The chart is written to a folder for this step under `save_dir/analysis_ae`.
        global_step: The step, counted from 0.
        log_base: The base of the logarithm. 2 gives bits.
        finalize: Whether this is the last call, which takes no tokens.
        rFID: The reconstruction FID, for that folder's name.
        gFID: The generation FID, for that folder's name.
        max_depth: The number of positions to look at. 0 means all.
        codebook_size: The number of codes K, for a reference line at log K.

    Returns:
        The trie with all ranks' tokens on the main process. Other ranks get `trie_root` back.

    Raises:
        ValueError: If the tokens do not have two axes.
    """
    if not finalize:
        if idx is not None and idx.ndim != 2:
            raise ValueError(f"expected tokens [B, L], got the shape {list(idx.shape)}")
        batches = AcceleratorRanks(accelerator).gather([] if idx is None else idx.tolist())
        if accelerator.is_main_process:
            for row in chain.from_iterable(batches):
                trie_root = trie_root or trie.TrieNode()
                trie.trie_insert(trie_root, row, max_depth if max_depth > 0 else len(row))
    elif accelerator.is_main_process and trie_root is not None and trie_root.children:
        depth = max_depth if max_depth > 0 else trie.trie_depth(trie_root)
        entropies, _ = trie.trie_conditional_entropy_all_positions(trie_root, depth, log_base)
        path = charts.step_folder(save_dir, "ae", global_step, rFID, gFID) / "ae_data_conditional_entropy.png"
        if charts.plot_data_conditional_entropy(path, entropies, log_base, codebook_size):
            charts.log_chart(accelerator, path.stem, path, global_step)
        charts.log_value(accelerator, "ae_data_cond_entropy_mean", float(np.nanmean(entropies)), global_step)
    return trie_root

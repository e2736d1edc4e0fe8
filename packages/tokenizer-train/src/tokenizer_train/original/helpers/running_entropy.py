"""Entropies per position, collected batch by batch from all ranks and then charted."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenizer_train.evaluation.entropy import compute_posterior_entropy_from_logits
from tokenizer_train.original.helpers import charts
from tokenizer_train.original.helpers.processes import AcceleratorRanks
from tokenizer_train.original.helpers.trie import (
    TrieNode,
    trie_conditional_entropy_all_positions,
    trie_depth,
    trie_insert,
)
from trainkeel.io import PathLike

if TYPE_CHECKING:
    from accelerate import Accelerator


def _grow(acc: dict[str, Any], length: int, device: torch.device) -> None:
    for key, dtype in ("ent_sum", torch.float32), ("ent_cnt", torch.int64):
        held = torch.zeros(0, dtype=dtype, device=device) if acc.get(key) is None else acc[key]
        acc[key] = pad(held, (0, max(length - len(held), 0)))


@torch.no_grad()
def draw_conditional_entropy(
    acc: dict[str, Any],
    *,
    logits: Tensor | None = None,
    accelerator: "Accelerator",
    save_dir: PathLike,
    global_step: int,
    log_base: float = 2.0,
    finalize: bool = False,
    rFID: float = 0.0,
    gFID: float = 0.0,
    codebook_size: int | None = None,
) -> None:
    """Add the entropies of a prior's logits [B, L, K] to `acc`, which starts as `{}`; L may vary.

    The last call has `finalize` on and takes no logits. Every rank makes it, also one that had no batch: it sums
    `acc` over the ranks, and charts and logs the means.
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
    if not (length := max(AcceleratorRanks(accelerator).gather(own))):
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
    trie_root: TrieNode | None,
    *,
    idx: Tensor | None = None,
    accelerator: "Accelerator",
    save_dir: PathLike,
    global_step: int,
    log_base: float = 2.0,
    finalize: bool = False,
    rFID: float = 0.0,
    gFID: float = 0.0,
    max_depth: int = 0,
    codebook_size: int | None = None,
) -> TrieNode | None:
    """Add all ranks' tokens [B, L] to the main process's trie, which starts as None, and return it.

    Every rank makes every call; their batches may differ in size, or be None. The last call has `finalize` on and
    takes no tokens: it charts and logs H(X_d | X_<d).

    Args:
        max_depth: The positions to look at; 0 means all.
    """
    if not finalize:
        if idx is not None and idx.ndim != 2:
            raise ValueError(f"expected tokens [B, L], got the shape {list(idx.shape)}")
        batches = AcceleratorRanks(accelerator).gather([] if idx is None else idx.tolist())
        if accelerator.is_main_process:
            for row in (row for batch in batches for row in batch):
                trie_root = trie_root or TrieNode()
                trie_insert(trie_root, row, max_depth if max_depth > 0 else len(row))
    elif accelerator.is_main_process and trie_root is not None and trie_root.children:
        depth = max_depth if max_depth > 0 else trie_depth(trie_root)
        entropies, _ = trie_conditional_entropy_all_positions(trie_root, depth, log_base)
        path = charts.step_folder(save_dir, "ae", global_step, rFID, gFID) / "ae_data_conditional_entropy.png"
        if charts.plot_data_conditional_entropy(path, entropies, log_base, codebook_size):
            charts.log_chart(accelerator, path.stem, path, global_step)
        charts.log_value(accelerator, "ae_data_cond_entropy_mean", float(np.nanmean(entropies)), global_step)
    return trie_root

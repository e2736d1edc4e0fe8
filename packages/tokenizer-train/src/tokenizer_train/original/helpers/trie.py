"""Prefix counts that grow a sequence at a time. For a whole table, `conditional_entropy` is far quicker."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tokenizer_train.evaluation.entropy import entropy_from_counts, nats_per_unit


@dataclass(slots=True)
class TrieNode:
    """A prefix: how many sequences begin with it, and its continuations by token."""

    count: int = 0
    children: dict[int, "TrieNode"] = field(default_factory=dict)


def trie_insert(root: TrieNode, seq: Sequence[int], max_depth: int) -> None:
    """Count every prefix of `seq` of 1 to `max_depth` tokens. The root's own count stays as it is."""
    # A tensor's elements hash by identity, so that equal tokens would never meet.
    for token in map(int, islice(seq, max(max_depth, 0))):
        if token not in root.children:
            root.children[token] = TrieNode()
        root = root.children[token]
        root.count += 1


def _levels(root: TrieNode) -> Iterator[list[TrieNode]]:
    """For each length from 0, the prefixes that some sequence continues."""
    level = [root]
    while level := [node for node in level if node.children]:
        yield level
        level = [child for node in level for child in node.children.values()]


def trie_depth(root: TrieNode) -> int:
    """The length of the longest prefix."""
    return sum(1 for _ in _levels(root))


def trie_conditional_entropy_all_positions(
    root: TrieNode, max_depth: int, log_base: float = 2.0
) -> tuple[list[float], list[int]]:
    """For each d below `max_depth`: H(X_d | X_<d) over the sequences that reach d, and their number of prefixes.

    Beyond the data these are NaN and 0, but the empty prefix always counts.
    """
    nats_per_unit(log_base)  # Refuses a bad base for an empty trie too.
    entropies, prefixes = [math.nan] * max_depth, [int(d == 0) for d in range(max_depth)]
    for d, level in zip(range(max_depth), _levels(root), strict=False):
        branches = [counts for node in level if any(counts := [child.count for child in node.children.values()])]
        if branches:
            weighted = sum(sum(counts) * entropy_from_counts(counts, log_base) for counts in branches if counts[1:])
            entropies[d], prefixes[d] = weighted / sum(map(sum, branches)), len(branches)
    return entropies, prefixes

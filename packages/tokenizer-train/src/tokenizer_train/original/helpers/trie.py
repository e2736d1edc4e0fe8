"""Counting prefixes one sequence at a time. For a whole table of tokens, `conditional_entropy` is far faster."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tokenizer_train.analysis.entropy import entropy_from_counts, nats_per_unit


@dataclass(slots=True)
class TrieNode:
    """One prefix in a trie of token sequences.

    Args:
        count: The number of sequences that begin with this prefix.
        children: The longer prefixes, by their next token.
    """

    count: int = 0
    children: dict[int, "TrieNode"] = field(default_factory=dict)


def trie_insert(root: TrieNode, seq: Sequence[int], max_depth: int) -> None:
    """Count every prefix of a sequence. The root's own count does not change.

    Args:
        root: The trie, which is updated in place.
        seq: The tokens.
        max_depth: The length of the longest prefix to count.
    """
    # Tokens become ints, because a tensor's elements hash by identity and equal ones would never match.
    for token in map(int, islice(seq, max(max_depth, 0))):
        if token not in root.children:
            root.children[token] = TrieNode()
        root = root.children[token]
        root.count += 1


def _levels(root: TrieNode) -> Iterator[list[TrieNode]]:
    """Yield, for each length from 0, the prefixes that some sequence continues."""
    level = [root]
    while level := [node for node in level if node.children]:
        yield level
        level = [child for node in level for child in node.children.values()]


def trie_depth(root: TrieNode) -> int:
    """Return the length of the longest prefix."""
    return sum(1 for _ in _levels(root))


def trie_conditional_entropy_all_positions(
    root: TrieNode, max_depth: int, log_base: float = 2.0
) -> tuple[list[float], list[int]]:
    """Estimate H(X_d | X_<d) for each position d, over the sequences that reach it.

    Args:
        root: A trie that `trie_insert` has filled.
        max_depth: The number of positions.
        log_base: The base of the logarithm. 2 gives bits.

    Returns:
        Two lists of that length: the entropies, and the number of distinct prefixes before each position. Beyond
        the data these are NaN and 0, except that the empty prefix always counts.

    Raises:
        ValueError: If the base is 1 or not positive.
    """
    nats_per_unit(log_base)  # This refuses a bad base even if the trie is empty.
    entropies, prefixes = [math.nan] * max_depth, [int(d == 0) for d in range(max_depth)]
    for d, level in zip(range(max_depth), _levels(root), strict=False):
        child_counts = ([child.count for child in node.children.values()] for node in level)
        branches = [counts for counts in child_counts if any(counts)]
        if branches:
            weighted = sum(sum(counts) * entropy_from_counts(counts, log_base) for counts in branches if counts[1:])
            entropies[d], prefixes[d] = weighted / sum(map(sum, branches)), len(branches)
    return entropies, prefixes

import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from tokenizer_train import (
    TrieNode,
    compute_aggregated_entropy_from_counts,
    compute_posterior_entropy_from_logits,
    conditional_entropy,
    entropy_from_counts,
    trie_conditional_entropy_all_positions,
    trie_insert,
)


def by_chain_rule(rows, depth, base=2.0):
    """H(X_≤d) − H(X_<d) over the rows that reach d, and their distinct prefixes."""
    entropies, prefixes = [], []
    for d in range(depth):
        longer, shorter = (Counter(tuple(row[:end]) for row in rows if len(row) > d) for end in (d + 1, d))
        joint, marginal = (scipy.stats.entropy(list(counts.values()), base=base) for counts in (longer, shorter))
        entropies.append(joint - marginal)
        prefixes.append(len(shorter))
    return pytest.approx(entropies, abs=1e-10), prefixes


def trie_of(rows, depth):
    root = TrieNode()
    for row in rows:
        trie_insert(root, row, depth)
    return root


TABLES = {
    "varied": lambda rng, n, length: rng.integers(0, 16384, (n, length)),
    "binary": lambda rng, n, length: rng.integers(0, 2, (n, length), np.uint8),
    "twins": lambda rng, n, length: rng.permutation(np.tile(rng.integers(0, 9, (n // 2, length)), (2, 1))),
    "nearly constant": lambda rng, n, length: rng.choice(3, (n, length), p=[0.99, 0.005, 0.005]),
    "constant": lambda rng, n, length: np.full((n, length), 7, np.uint16),
    "extreme ids": lambda rng, n, length: rng.choice([-(2**63), -1, 2**63 - 2, 2**63 - 1], (n, length)),
    "one row": lambda rng, n, length: rng.integers(0, 9, (1, length)),
}


@pytest.mark.parametrize("kind", TABLES)
def test_table_and_trie_follow_the_chain_rule(kind):
    tokens = TABLES[kind](np.random.default_rng(0), 300, 70)
    expected = by_chain_rule(tokens.tolist(), 70, 3.0)
    assert conditional_entropy(tokens, 3.0) == expected
    assert conditional_entropy(torch.from_numpy(tokens), 3.0) == expected
    assert trie_conditional_entropy_all_positions(trie_of(tokens.tolist(), 70), 70, 3.0) == expected


@pytest.mark.parametrize("kind", ["twins", "nearly constant"])
def test_a_full_size_table_takes_less_memory_than_itself(kind):
    tokens = TABLES[kind](np.random.default_rng(0), 50_000, 256).astype(np.int16)
    tracemalloc.start()
    try:
        entropies, _ = conditional_entropy(tokens)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < tokens.nbytes
    assert sum(entropies) == pytest.approx(scipy.stats.entropy(list(Counter(map(bytes, tokens)).values()), base=2))


def test_tables_without_rows_or_columns():
    np.testing.assert_equal(conditional_entropy(np.zeros((0, 2), int)), ([math.nan] * 2, [1, 0]))
    assert conditional_entropy(np.zeros((3, 0), int)) == ([], [])
    with pytest.raises(ValueError, match=r"\[n, L\]"):
        conditional_entropy([1, 2])


def test_a_sequence_that_has_ended_does_not_weigh_on_later_positions():
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 2, length).tolist() for length in rng.integers(0, 6, 200)]
    entropies, prefixes = trie_conditional_entropy_all_positions(trie_of(rows, 9), 7)
    assert (entropies[:5], prefixes[:5]) == by_chain_rule(rows, 5)
    np.testing.assert_equal((entropies[5:], prefixes[5:]), ([math.nan] * 2, [0, 0]))


def test_insertion_stops_at_the_depth_and_takes_tensors():
    root = trie_of(torch.tensor([[1, 2, 3], [1, 4, 3]]), 2)
    assert root == TrieNode(0, {1: TrieNode(2, {2: TrieNode(1), 4: TrieNode(1)})})


def test_entropies_of_counts_and_weights_against_scipy():
    weights = torch.rand(4, 6) * torch.tensor([[1e-20], [0.01], [1], [1e6]]) * (torch.arange(6) > 0)
    expected = scipy.stats.entropy(weights.double().numpy(), base=2, axis=1)
    assert compute_aggregated_entropy_from_counts(weights).numpy() == pytest.approx(expected, rel=1e-5)
    assert [entropy_from_counts(row) for row in weights] == pytest.approx(expected)


def test_masked_logits_have_an_entropy_and_a_finite_gradient():
    logits = torch.randn(2, 3, 5).index_fill(2, torch.tensor([1]), -math.inf).requires_grad_()
    found = compute_posterior_entropy_from_logits(logits, math.e)
    expected = scipy.stats.entropy(scipy.special.softmax(logits.detach().numpy(), -1), axis=-1)
    assert found.detach().numpy() == pytest.approx(expected, rel=1e-5)
    assert torch.autograd.grad(found.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("base", [0, -2, 1, math.nan])
def test_no_logarithm_has_such_a_base(base):
    for function in conditional_entropy, compute_aggregated_entropy_from_counts, compute_posterior_entropy_from_logits:
        with pytest.raises(ValueError, match="log_base"):
            function(torch.ones(2, 2), base)
    with pytest.raises(ValueError, match="log_base"):
        trie_conditional_entropy_all_positions(TrieNode(), 2, base)

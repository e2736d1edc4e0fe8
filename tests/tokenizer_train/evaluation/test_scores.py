from collections import Counter

import numpy as np
import pytest

import tokenizer_train as tt
from tokenizer_train.data.token_files import TokenSet
from tokenizer_train.evaluation.likelihood import baseline_bits, with_other_prologues
from trainkeel.vision.commands import LabelledPixels, class_scores
from trainkeel.vision.metrics import principal_distance


def counted_bits(train, test, context_of):
    total = 0.0
    for position in range(6):
        ids, context = Counter(train[:, position]), context_of(position)
        given, pairs = Counter(train[:, context]), Counter(zip(train[:, context], train[:, position], strict=True))
        for row in test:
            p = (ids[row[position]] + 0.1) / (len(train) + 0.5)
            if context >= 0:
                p = (pairs[row[context], row[position]] + 30 * p) / (given[row[context]] + 30)
            total -= np.log2(p)
    return total / test.size


@pytest.mark.parametrize("better", ["before", "above"])
def test_baselines_against_counting_by_hand(better):
    rows = np.random.default_rng(0).integers(5, size=(300, 3))
    rows = np.tile(rows, 2) if better == "above" else rows.repeat(2, 1)
    found = baseline_bits(rows[:250], rows[250:], tt.TokenLayout(6, 5), columns=3)
    context = {"before": lambda p: p - 1, "above": lambda p: p - 3}[better]
    assert found["bigram_bits_per_token"] == pytest.approx(counted_bits(rows[:250], rows[250:], context))
    assert found["unigram_bits_per_token"] == pytest.approx(counted_bits(rows[:250], rows[250:], lambda p: -1))


def test_every_row_gets_the_prologue_of_another_of_its_class():
    rows = np.column_stack([np.arange(12), np.arange(12), np.arange(12) % 3])
    swapped = with_other_prologues(TokenSet("", rows, 2), tt.TokenLayout(1, 12, 1, 12)).source
    assert (swapped[:, 1:] == rows[:, 1:]).all() and (swapped[:, 0] != rows[:, 0]).all()
    assert (swapped[:, 0] % 3 == rows[:, 2]).all()


def test_sample_scores_on_gaussians():
    rng, labels = np.random.default_rng(0), np.arange(6000) % 2

    def draw(spread=1.0, shift=0.0):
        return (spread * rng.normal(size=(6000, 3)) + [0, shift, 0] + 20 * np.eye(3)[0] * labels[:, None]).astype("f4")

    train, test = LabelledPixels(draw(), labels), LabelledPixels(draw(), labels)
    narrow = class_scores(train, test, draw(spread=0.5), labels)
    assert narrow["class_accuracy"] == 1 and narrow["class_spread_min"] == pytest.approx(0.5, abs=0.02)
    samples = draw(shift=2)
    shifted = class_scores(train, test, samples, 1 - labels) | principal_distance(train.pixels, test.pixels, samples)
    assert shifted["class_accuracy"] == 0 and shifted["frechet_distance"] == pytest.approx(4, abs=0.2)

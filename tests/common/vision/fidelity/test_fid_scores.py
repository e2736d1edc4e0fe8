import json

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy

from tests.common.vision.fidelity.scoring import fid
from trainkeel import UserError
from trainkeel.vision.fidelity import extraction
from trainkeel.vision.fidelity.scores import inception_score, precision_recall

CPU = torch.device("cpu")


def quarters(images):
    return (images / 127.5 - 1).reshape(-1, 2, 4, 2, 4, 3).mean((2, 4)).transpose(0, 3, 1, 2).reshape(-1, 12)


def brute_force(samples, reference):
    def inside(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(1).mean()

    return inside(samples, reference), inside(reference, samples)


def score_of_one_split(logits):
    probabilities = softmax(logits, 1)
    return np.exp(np.mean([entropy(row, probabilities.mean(0)) for row in probabilities]))


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_every_score_agrees_with_scipy(network, a, b, batch_size, monkeypatch):
    monkeypatch.setattr(extraction, "MOMENT_ROWS", 16)
    scores = fid(a, b, features=network, batch_size=batch_size)
    x, y = quarters(a), quarters(b)
    c, d = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(c + d - 2 * sqrtm(c @ d).real)
    assert scores["fid"] == pytest.approx(expected, rel=1e-5)
    assert (scores["precision"], scores["recall"]) == brute_force(x, y)
    assert scores["inception_score"] == pytest.approx(score_of_one_split(x @ network.head.cpu().numpy()), rel=1e-5)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


@pytest.mark.parametrize(("block", "offset"), [(1, 0), (7, 1000), (2048, 0)])
def test_precision_and_recall_in_blocks_equal_brute_force(block, offset):
    random = np.random.default_rng(0)
    samples = (random.normal(0.7, 0.6, (41, 4)) + offset).astype(np.float32)
    reference = (random.normal(0, 1, (60, 4)) + offset).astype(np.float32)
    expected = brute_force(samples, reference)
    assert 0 < expected[1] < expected[0] < 1
    assert precision_recall(samples, reference, CPU, block) == expected


def test_copies_are_inside_a_ball_of_radius_zero():
    points = np.random.default_rng(0).normal(size=(30, 300)).astype(np.float32).repeat(5, 0)
    assert precision_recall(points[::-1], points, CPU, 37) == (1, 1)


def test_inception_score_is_a_mean_over_splits_of_5000():
    certain = np.where(np.eye(4), 0, -1e4)
    assert inception_score(certain) == pytest.approx(4)
    assert inception_score(np.zeros((9, 4))) == pytest.approx(1)
    assert inception_score(certain[np.r_[np.arange(5000) % 4, np.arange(5000) % 2]]) == pytest.approx(3)


def test_fewer_images_than_features_is_finite_with_a_warning(network, a, b, caplog):
    scores = fid(a[:3], b[:5], features=network)
    assert 0 < scores["fid"] < np.inf
    assert "only 3 images is singular" in caplog.text
    assert scores["precision"] is scores["recall"] is None
    assert "at least 4 images" in scores["precision_recall_skipped"]
    assert 0 <= fid(a[:3], a[:3], features=network)["fid"] < 1e-9


def test_a_large_source_keeps_every_kth_feature_but_all_moments(network, a, b, monkeypatch):
    whole = fid(a, b, features=network)
    monkeypatch.setattr(extraction, "MAX_KEPT", 20)
    scores = fid(a, b, features=network, batch_size=7)
    assert scores["fid"] == pytest.approx(whole["fid"])
    assert (scores["precision"], scores["recall"]) == brute_force(quarters(a)[::2], quarters(b)[::3])
    assert (scores["reference"]["count"], scores["reference"]["precision_recall_count"]) == (50, 17)


def test_non_finite_features_are_an_error(network, a, b):
    network.register_forward_hook(lambda module, inputs, output: output[0].log())
    with pytest.raises(UserError, match="Pooled gives NaN or infinity"):
        fid(a, b, features=network)

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.common.vision.fidelity.scoring import fid
from trainkeel import RunError, UserError
from trainkeel.torch import Runtime
from trainkeel.vision import to_pixels
from trainkeel.vision.fidelity import Scorer


def on_three_ranks(network, action):
    """What `action(scorer)` returns or raises on each rank; threads stand in for processes."""
    barrier, slots = threading.Barrier(3, timeout=60), [None] * 3

    class Rank(Runtime):
        def gather(self, value):
            slots[self.rank] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

    scorers = [Scorer(network, Rank(), batch_size=6) for _ in range(3)]
    for rank, scorer in enumerate(scorers):
        scorer.runtime.rank, scorer.runtime.size = rank, 3
    with ThreadPoolExecutor(3) as pool:
        return [job.exception() or job.result() for job in [pool.submit(action, scorer) for scorer in scorers]]


@pytest.fixture
def floats():
    return torch.randn(20, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def test_batches_score_as_their_saved_samples_would(network, floats, b):
    scorer = Scorer(network, Runtime())
    with torch.autocast("cpu", torch.bfloat16):
        scores = scorer.compare(
            scorer.of_batches("ndarray", [floats[:0], floats.requires_grad_()]), scorer.of_source(b)
        )
    assert scores == fid(to_pixels(floats.detach()), b, features=network)


@pytest.mark.parametrize("kind", ["array", "npz", "few"])
def test_ranks_split_a_source_and_agree_with_one_process(network, a, kind, tmp_path):
    np.savez(tmp_path / "a.npz", a)
    source = {"array": a, "npz": tmp_path / "a.npz", "few": a[:8]}[kind]
    alone, seen = Scorer(network, Runtime()).of_source(source), []
    network.register_forward_hook(lambda module, inputs, output: seen.append(len(inputs[0])))
    for side in on_three_ranks(network, lambda scorer: scorer.of_source(source)):
        np.testing.assert_allclose(side.features, alone.features)
        np.testing.assert_allclose(side.covariance, alone.covariance)
        assert (side.count, side.inception_score) == (alone.count, pytest.approx(alone.inception_score))
    assert sum(seen) == alone.count


def test_a_rank_may_have_no_batches(network, floats):
    shares = [], [floats[:3]], [floats[3:]]
    alone = Scorer(network, Runtime()).of_batches("samples", [floats])
    for side in on_three_ranks(network, lambda scorer: scorer.of_batches("samples", shares[scorer.runtime.rank])):
        np.testing.assert_allclose(side.covariance, alone.covariance)


def test_nan_images_on_one_rank_fail_on_all(network, floats):
    shares = [floats], [floats * torch.nan], []
    for error in on_three_ranks(network, lambda scorer: scorer.of_batches("samples", shares[scorer.runtime.rank])):
        assert isinstance(error, RunError) and "NaN" in str(error)


def test_bad_batches(network, floats):
    cases = {"got 0": [], "got 1": [floats[:1]], "2 channels": [floats.repeat(1, 2, 1, 1)], "float": [floats.byte()]}
    for message, batches in cases.items():
        with pytest.raises(UserError, match=message):
            Scorer(network, Runtime()).of_batches("samples", batches)

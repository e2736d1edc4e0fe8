import numpy as np
import pytest
from scipy.linalg import sqrtm

from trainkeel import UserError
from trainkeel.vision import open_images, pixel_frechet_distance


def pictures(seed, count, high=256):
    return np.random.default_rng(seed).integers(high, size=(count, 10, 10, 1), dtype=np.uint8)


def test_it_is_the_distance_on_the_top_principal_components():
    samples, test, train = pictures(0, 1100, high=200), pictures(1, 300), pictures(2, 400)
    a, b, c = (x.reshape(len(x), -1) / 255 for x in (samples, test, train))
    axes = np.linalg.svd(c - c.mean(0))[2][:64].T
    a, b = a @ axes, b @ axes
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b).real)
    assert pixel_frechet_distance(samples, open_images(test), train) == pytest.approx(expected, rel=1e-4)


def test_sets_that_cannot_be_compared_are_named():
    train = pictures(0, 80)
    with pytest.raises(UserError, match=r"samples has images of \[1, 8, 10\]"):
        pixel_frechet_distance(train[:, :8], train, train)
    with pytest.raises(UserError, match=r"test: .* at least 2"):
        pixel_frechet_distance(train, train[:1], train)

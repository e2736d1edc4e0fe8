import numpy as np
import pytest
from scipy.linalg import sqrtm
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from trainkeel.vision import Moments, frechet_distance, image_grid, psnr, ssim, to_pixels


def test_psnr_and_ssim_match_scikit_image(rng):
    a = rng.uniform(-1, 1, (3, 2, 17, 23))
    b = a + rng.normal(size=a.shape) * np.array([0.02, 0.2, 1])[:, None, None, None]
    options = {"data_range": 2, "gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    pairs = list(zip(a, b, strict=True))
    assert psnr(a, b) == pytest.approx([peak_signal_noise_ratio(x, y, data_range=2) for x, y in pairs])
    assert ssim(a, b) == pytest.approx([structural_similarity(x, y, **options) for x, y in pairs], abs=1e-10)
    assert psnr(a, a) == pytest.approx([100] * 3)
    with pytest.raises(ValueError, match="one shape"):
        psnr(a, b[:1])


@pytest.mark.parametrize("size", [(1, 1), (4, 7), (10, 30)])
def test_ssim_of_small_flat_images_is_the_luminance_term(size):
    a, b = np.full((1, 1, *size), 0.5), np.full((1, 1, *size), 0.25)
    assert ssim(a, b) == pytest.approx([(0.25 + 0.0004) / (0.3125 + 0.0004)])


def test_frechet_distance_matches_scipy(rng):
    x, y = rng.normal(size=(50, 6)), rng.normal(size=(50, 6)) @ rng.normal(size=(6, 6)) + 1
    s1, s2 = np.cov(x.T), np.cov(y.T)
    expected = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(s1 + s2 - 2 * sqrtm(s1 @ s2).real)
    assert frechet_distance(x.mean(0), s1, y.mean(0), s2) == pytest.approx(expected, rel=1e-9)


def test_frechet_distance_of_singular_covariances(rng):
    u, v, zero = *rng.normal(size=(2, 30)), np.zeros(30)
    distance = frechet_distance(zero, np.outer(u, u), zero, np.outer(v, v))
    assert distance == pytest.approx(u @ u + v @ v - 2 * abs(u @ v), rel=1e-6)
    cov = np.cov(rng.normal(size=(30, 5)))
    assert 0 <= frechet_distance(u, cov, u, cov) < 1e-6


def test_frechet_distance_refuses_bad_statistics(refused):
    refused("one D", frechet_distance, np.zeros(2), np.eye(2), np.zeros(3), np.eye(3))
    refused("finite", frechet_distance, [np.nan, 0], np.eye(2), np.zeros(2), np.eye(2))


def test_moments_stream_and_merge_far_from_zero(rng, caplog, refused):
    rows = rng.normal(size=(40, 5)) + 1e7
    total, other = Moments(), Moments()
    total.update(rows[:1])
    refused("at least 2", lambda: total.covariance)
    total.update(rows[1:5])
    assert total.covariance.shape == (5, 5) and "only 5 images" in caplog.text
    caplog.clear()
    other.update(rows[5:5])
    total.merge(other)
    other.update(rows[5:])
    total.merge(other)
    assert (total.count, other.count) == (40, 35)
    np.testing.assert_allclose(total.mean, rows.mean(0), rtol=1e-14)
    np.testing.assert_allclose(total.covariance, np.cov(rows.T), atol=1e-8)
    assert not caplog.text


def test_to_pixels_restores_every_level_and_clamps():
    levels = np.arange(256).reshape(1, 1, 16, 16)
    restored = to_pixels((levels / 127.5 - 1).astype(np.float16))
    assert restored.dtype == np.uint8 and restored.ravel().tolist() == list(range(256))
    units = to_pixels(np.array([-3, 0, 0.5, 3]).reshape(1, 4, 1, 1), (100, 4100))
    assert units.dtype == np.float32 and units.tolist() == [[[[100, 2100, 3100, 4100]]]]


def test_grid_places_images_in_rows_and_channels_side_by_side():
    grid = image_grid(np.array([-1, 0, -0.5]).reshape(3, 1, 1, 1), columns=2)
    assert grid.shape == (8, 8, 3) and grid[2::3, 2::3, 1].tolist() == [[0, 128], [64, 255]]
    assert image_grid(np.array([-1, 0, 1]).reshape(1, 3, 1, 1), 4)[2, 2].tolist() == [0, 128, 255]
    two = np.array([-1, -0.5, 0, 0.5]).reshape(1, 2, 1, 2)
    assert image_grid(two, 1)[2, 2:-2, 0].tolist() == [0, 64, 128, 191]

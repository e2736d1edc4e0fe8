"""A caller's values arrive unchanged, or are refused."""

import numpy as np
import pytest

from trainkeel.vision import DataConfig, Moments, open_data, open_images, psnr, to_pixels


def test_masked_values_are_refused_wherever_they_come_in(rng, refused):
    plain = rng.uniform(size=(4, 8, 8))
    masked, labels = np.ma.masked_greater(plain, 0.9), np.ma.masked_equal([0, 1, 99, 1], 99)
    for source in (masked, list(masked), (plain, labels), (plain, list(labels)), list(zip(plain, labels, strict=True))):
        refused("some values are masked", open_images, source)
    refused("masked", psnr, masked[None], plain[None])
    refused("masked", to_pixels, masked[None])
    refused("masked", Moments().update, list(masked[0]))
    refused("real numbers, got complex", psnr, plain[None] * 1j, plain[None])
    assert len(open_images(np.ma.masked_greater(plain, 2))) == 4


@pytest.mark.parametrize("indices", [[True, False, True], [0.5]])
def test_a_mask_or_a_fraction_is_no_index(indices):
    with pytest.raises(ValueError, match="whole numbers"):
        open_images(np.zeros((3, 8, 8), np.uint8)).load_batch(np.array(indices))


def test_a_narrow_range_far_from_zero_keeps_its_levels_on_the_way_out():
    images = np.array([-1, 0, 0.5]).reshape(1, 1, 1, 3)
    assert (to_pixels(images, (1e9, 1e9 + 1)).ravel() - 1e9).tolist() == [0, 0.5, 0.75]
    assert to_pixels(images, (1000, 1100)).dtype == np.float32


def test_clipping_and_unused_arrays_are_logged(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=np.linspace(0, 2, 128).reshape(2, 8, 8), species=[0, 1])
    open_images(tmp_path / "a.npz", DataConfig(intensity_range=(0, 1)))
    assert "run from 0 to 2 and are clipped" in caplog.text and "not used: species" in caplog.text


def test_labels_that_would_merge(refused):
    images = np.zeros((2, 8, 8), np.uint8)
    refused("not UTF-8", open_images, (images, np.array([b"gr\xf6n", b"gr\xfcn"])))


def test_classes_that_share_a_name_keep_their_numbers(tmp_path):
    for name, level in (("a.npz", 0), ("b.npz", 1)):
        np.savez(tmp_path / name, x=np.full((2, 8, 8), level, np.uint8), y=[0, 1], classes=["crane", "crane"])
    data = open_data(DataConfig(source=str(tmp_path / "a.npz"), eval_source=str(tmp_path / "b.npz")))
    assert data.test.labels.tolist() == [0, 1]

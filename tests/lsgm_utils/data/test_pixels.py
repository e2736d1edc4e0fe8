"""The preparation of images for a VAE."""

import numpy as np

from lsgm_utils.data.pixels import fixed_thresholds


def test_held_out_images_are_binarised_by_numpys_first_stream():
    expected = np.random.default_rng(0).random((50, 784))[[0, 7, 49]].astype(np.float32)
    assert np.array_equal(fixed_thresholds([0, 7, 49], (1, 28, 28)).flatten(1), expected)

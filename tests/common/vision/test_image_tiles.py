import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainkeel.vision import DataConfig, open_data
from trainkeel.vision.data.tiles import TileCodec, decode_picture, encode_picture


class Blurring(TileCodec):
    """Both directions look one cell beyond each cell, and see zeros outside the tile."""

    shape, stride, bits_per_cell, fingerprint = (1, 32, 48), 2, None, ""

    def encode(self, tiles):
        return F.avg_pool2d(F.pixel_unshuffle(tiles, 2), 3, 1, 1).permute(0, 2, 3, 1)

    def decode(self, codes):
        return F.pixel_shuffle(F.avg_pool2d(codes.permute(0, 3, 1, 2), 3, 1, 1), 2)

    def check(self, codes, name):
        pass


@pytest.mark.parametrize("size", [(32, 48), (34, 50), (100, 250), (131, 97), (5, 7)])
def test_tiles_give_what_a_local_model_gives_on_the_whole_picture(size):
    codec, picture = Blurring(), np.random.default_rng(0).uniform(-1, 1, (1, *size)).astype(np.float32)
    padding = [(0, max(side + side % 2, least) - side) for side, least in zip(size, (32, 48), strict=True)]
    whole = codec.encode(torch.from_numpy(np.pad(picture, [(0, 0), *padding], mode="edge"))[None])
    codes = encode_picture(codec, picture)
    np.testing.assert_allclose(codes, whole[0], atol=1e-6)
    np.testing.assert_allclose(
        decode_picture(codec, codes, size), codec.decode(whole)[0, :, : size[0], : size[1]], atol=1e-5
    )


def test_native_crops_keep_the_pixels_and_reach_every_place():
    ramp = np.arange(120, dtype=np.uint8).reshape(1, 10, 12, 1)
    data = open_data(DataConfig(image_size=8, crop="native", eval_fraction=0), ramp)
    crops = (data.train.load_batch(np.zeros(300, int), np.arange(300, dtype=np.uint64))["images"][:, 0] + 1) * 127.5
    np.testing.assert_allclose(crops - crops[:, :1, :1], np.broadcast_to(ramp[0, :8, :8, 0], crops.shape), atol=1e-3)
    assert set(crops[:, 0, 0].round()) == set(ramp[0, :3, :5].ravel())
    assert round((data.validation.load_batch(np.zeros(1, int))["images"][0, 0, 0, 0] + 1) * 127.5) == ramp[0, 1, 2, 0]
    assert "1 of 1 images are cropped to 8×8" in data.train.change_of_size()

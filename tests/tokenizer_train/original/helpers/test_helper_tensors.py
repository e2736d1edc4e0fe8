import math

import numpy as np
import pytest
import torch
from torch.nn.functional import unfold

from tokenizer_train import (
    build_ar_logit_mask,
    img_denormalize,
    img_norm_to_uint8,
    img_uint8_to_norm,
    patchify,
    unpatchify,
)


def test_patches_against_unfold():
    images = torch.randn(2, 3, 4, 6)
    patches = patchify(images, 2)
    assert torch.equal(patches, unfold(images, 2, stride=2).view(2, 3, 4, 6).permute(0, 3, 2, 1).flatten(2))
    assert torch.equal(unpatchify(patches, (4, 6), 2), images)


@pytest.mark.parametrize(("image_size", "patch_size"), [(5, 2), (6, 2), (4, 0)])
def test_patches_that_do_not_fit(image_size, patch_size):
    with pytest.raises(ValueError, match="patches"):
        unpatchify(torch.zeros(1, 4, 4), image_size, patch_size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_all_256_levels_survive(dtype):
    levels = torch.arange(256).to(torch.uint8)
    assert torch.equal(img_norm_to_uint8(img_uint8_to_norm(levels).to(dtype)), levels)
    assert img_denormalize(img_uint8_to_norm(levels)).numpy() == pytest.approx(np.arange(256) / 255, abs=1e-6)


def test_the_logit_mask_keeps_each_row_to_its_codebook():
    mask = build_ar_logit_mask(torch.zeros(1, 2, dtype=torch.bfloat16), torch.tensor([[-1.0]]), 2, 1)
    assert mask.dtype == torch.float32
    assert mask.tolist() == [[-math.inf, -math.inf, -1], [0, 0, -math.inf]]
    with pytest.raises(ValueError, match=r"\[positions, 3\]"):
        build_ar_logit_mask(torch.zeros(1, 2), None, 3, 0)


def test_the_logit_mask_is_on_its_inputs_device():
    mask = build_ar_logit_mask(torch.zeros(4, 3, device="meta"), torch.zeros(1, 2, device="meta"), 3, 2)
    assert mask.is_meta and mask.shape == (5, 5)

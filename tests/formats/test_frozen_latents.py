"""The latents of whole pictures that earlier releases of lsgm-utils stored still decode."""

import shutil
from pathlib import Path

import numpy as np
import PIL.Image

import lsgm_utils as lsgm


def test_latents_decode_to_the_picture_that_they_did(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "formats" / "lsgm-utils-latents-v1.zip", tmp_path)
    lsgm.decode(tmp_path / "export", tmp_path / "again", source=tmp_path / "codes")
    then, now = (np.asarray(PIL.Image.open(tmp_path / name / "000000.png"), int) for name in ("decoded", "again"))
    assert then.std() > 5 and np.abs(now - then).max() <= 1

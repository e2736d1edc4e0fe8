"""The quantizers and the codes of pictures that earlier releases of tokenizer-train stored open in this one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tokenizer_train as tt
from tests.formats.quantizer_samples import KINDS, PICTURE
from trainkeel.vision import read_image


@pytest.mark.parametrize("sample", ["tokenizer-train-v1"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_encodes_and_decodes_as_it_did(sample, kind, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "formats" / f"{sample}.zip", tmp_path)
    tt.decode(tmp_path / kind, tmp_path / "decoded", source=tmp_path / f"{kind}-codes")
    now, then = (read_image(tmp_path / folder / "000000.png") for folder in ("decoded", f"{kind}-decoded"))
    np.testing.assert_allclose(now, then, atol=1)
    tt.encode(tmp_path / kind, tmp_path / "codes", source=PICTURE)
    now, then = (np.load(tmp_path / folder / "000000.npz")["codes"] for folder in ("codes", f"{kind}-codes"))
    assert (now == then).mean() > 0.97  # Another CPU may round a near tie the other way.

import numpy as np
import pytest
from PIL import Image

from trainkeel.errors import UserError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def put(tmp_path):
    """Write a file below tmp_path: bytes, text, a PIL image, an array of pixels, or a grey level for a 4×4 image."""

    def write(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            content = np.full((4, 4), content, np.uint8)
        if isinstance(content, bytes | str):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".npy":
            np.save(path, content)
        else:
            (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path, **options)
        return path

    return write


@pytest.fixture
def pixels():
    """All images of a set in their stored units, [n, H, W, C]."""

    def load(images, seeds=None):
        low, high = images.intensity_range
        batch = images.load_batch(np.arange(len(images)), seeds)["images"]
        assert batch.dtype == np.float32 and batch.shape == (len(images), *images.shape) and batch.flags.c_contiguous
        values = (batch.transpose(0, 2, 3, 1).astype(float) + 1) / 2 * (high - low) + low
        return values.round(3) if (low, high) == (0, 255) else values

    return load


@pytest.fixture
def refused():
    """Assert that a call fails with one line that matches a pattern."""

    def check(pattern, function, *args, **kwargs):
        with pytest.raises(UserError, match=pattern) as caught:
            function(*args, **kwargs)
        assert "\n" not in str(caught.value)

    return check

import pytest
from PIL import Image

from tests.common.vision.fidelity.conftest import a, b, network  # noqa: F401 (fixtures)


@pytest.fixture
def folder_of(tmp_path):
    def write(name, images):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / name / f"{index:03}.png")
        return tmp_path / name

    return write

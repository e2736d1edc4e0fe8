import pytest

import layered_flux as lf
from layered_flux import __main__
from tests.recorded_cases import DATA

RECORDED = DATA / "layered_flux"
MODEL = RECORDED / "model"


def infer_yaml(*without):
    """The recorded infer.yaml as a mapping with absolute paths."""
    kept = {key: value for key, value in lf.load_config(MODEL / "infer.yaml").items() if key not in without}
    return {key: str(MODEL / value) if isinstance(value, str) else value for key, value in kept.items()}


@pytest.fixture
def main():
    return __main__.main


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run of the pixel model, to read only."""
    lf.train(out := tmp_path_factory.mktemp("flux") / "tiny", preset="tiny")
    return out


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """The recorded FLUX as an export."""
    return lf.import_original(MODEL / "infer.yaml", tmp_path_factory.mktemp("flux") / "imported")


@pytest.fixture(scope="session")
def original():
    return lf.load_original(MODEL / "infer.yaml")


@pytest.fixture(scope="session")
def designs():
    """48-pixel designs with 2 to 5 layers."""
    return lf.DesignGenerator(lf.SynthConfig(count=6, text=0.5), 48)

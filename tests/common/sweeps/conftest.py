import pytest

import trainkeel.__main__
import trainkeel.report
from tests.processes import ENV


@pytest.fixture
def main():
    return trainkeel.__main__.main


@pytest.fixture(scope="module", autouse=True)
def _quick_trials():
    """Trials find the toy from any folder. The report is slow, so only the test that asks for it writes one."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            patch.setenv(name, ENV[name])
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr(trainkeel.report, "write_report", lambda runs, out, **options: out)
        yield

import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from tests.common.vision.fidelity.conftest import a, b, network  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    yield
    # accelerate keeps its state in the class, where other tests would find it.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def accelerator():
    return Accelerator(cpu=True)

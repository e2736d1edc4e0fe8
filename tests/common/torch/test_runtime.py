import pytest

from trainkeel import RunConfig, UserError
from trainkeel.torch import Runtime


def test_auto_is_resolved_and_a_missing_device_is_named():
    assert Runtime(RunConfig(device="cpu")).config == RunConfig(device="cpu", precision="fp32")
    for name in ("gpu", "cuda:99"):
        with pytest.raises(UserError, match=f"run.device={name}"):
            Runtime(RunConfig(device=name))

import pytest
import torch

from tests.devices.cases import CASES
from tests.devices.stand_ins import meta_for_gpu
from tools.bench.trainers import ready


def test_the_stand_in_notices_waits_and_strays():
    from trainkeel.logs.metrics import scalars
    from trainkeel.torch import mean_of

    with meta_for_gpu() as watch:
        scalars({"x": torch.ones((), device="meta")})
        with pytest.raises(RuntimeError):
            mean_of([{"x": torch.ones(2, device=device)} for device in ("meta", "cpu")])
    assert watch.waits and watch.strays


@pytest.mark.parametrize("case", CASES)
def test_a_step_neither_waits_nor_mixes_devices(case):
    name, overrides = CASES[case]
    with meta_for_gpu() as watch, ready(name, "tiny", overrides) as trainer:
        watch.waits.clear()
        if name == "agent":
            trainer.pace.due = 3  # So that no environment step falls between the updates.
        for step in (1, 2):
            trainer.step(step)
        assert (watch.waits, watch.strays) == ([], [])
        if name == "agent":
            trainer.step(3)  # The actions must come back, and the latents that were held follow them.
            assert watch.waits[0] == "checked_actions" and not watch.strays
            assert set(watch.waits) <= {"checked_actions", "WriteBack.flush"}

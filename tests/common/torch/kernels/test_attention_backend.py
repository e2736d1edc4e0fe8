from functools import partial

import pytest
import torch

from tests.common.torch.kernels.comparing import assert_near
from trainkeel.torch.kernels import attention, switch


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": torch.arange(20)[None] < 15}])
def test_attention_in_bfloat16_leaves_torchs_settings_alone(monkeypatch, options):
    monkeypatch.setattr(switch, "is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    attend = partial(attention, **options)
    assert_near(attend, attend, [torch.randn(2, 3, 20, 16).bfloat16().requires_grad_() for _ in "qkv"], rel=0.02)
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()

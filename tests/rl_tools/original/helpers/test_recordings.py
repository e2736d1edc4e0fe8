import pytest

from tests.recorded_cases import load_cases


@pytest.mark.parametrize("case", load_cases("rl_tools"), ids=str)
def test_recorded(case):
    case.check()

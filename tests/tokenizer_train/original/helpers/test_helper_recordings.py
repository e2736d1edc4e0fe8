import pytest

from tests.recorded_cases import Case, load_cases


@pytest.mark.parametrize("case", load_cases("tokenizer_train"), ids=str)
def test_recorded(case):
    case.check()


@pytest.mark.parametrize(
    "record",
    [
        {"call": "entropy_from_counts", "args": [[1, 1]], "expect": 1.001},
        {"call": "entropy_from_counts", "args": [[1, 1]], "expect": [1.0]},
        {"call": "entropy_from_counts", "args": [[1, 1]], "raises": "ValueError"},
        {"call": "entropy_from_counts", "args": [[-1]], "raises": "KeyError"},
        {"call": "Target", "expect": [False]},
        {"call": "TrieNode", "args": [10**9], "then": [{"attr": "count", "expect": 10**9 + 1}]},
        {"call": "img_denormalize", "args": [{"$torch": [0.0]}], "dtype": "uint8"},
    ],
)
def test_the_runner_notices_a_wrong_result(record):
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        Case("tokenizer_train", record).check()

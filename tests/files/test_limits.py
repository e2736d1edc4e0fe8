import json
import sys
import tempfile

import pytest

from tests.files.oversized import CASES
from tests.processes import python, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")


def test_what_is_past_a_limit_is_refused_within_little_memory_and_time():
    with tempfile.TemporaryDirectory() as folder:  # Not kept, since its sparse files look huge.
        lines = run(python("-m", "tests.files.oversized", folder)).stdout.splitlines()
    refusals = {name: message for name, is_refusal, message in map(json.loads, lines) if is_refusal}
    wrong = {name: refusals.get(name) for name, (*_, cause) in CASES.items() if cause not in refusals.get(name, "")}
    assert not wrong, lines
    assert not any("\n" in message for message in refusals.values())

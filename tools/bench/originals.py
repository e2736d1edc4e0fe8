"""Races against the original projects. Their code is not here, so these rows are recorded, and not measured again."""

import json
from pathlib import Path

from tools.bench.harness import Row


def originals() -> list[Row]:
    return [row | {"recorded": True} for row in json.loads(Path(__file__).with_suffix(".json").read_text())]

"""The commands and the code on each first page, in their order. Only training is cut short, and C2ST's."""

import importlib
import itertools
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.processes import ROOT

PAGES = ["README.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("[dp]*/*/README.md")))]
COMMANDS = {"trainkeel", "tokenizer-train", "lsgm-utils", "mdn-jax", "rl-tools", "layered-flux"}
TESTED_ELSEWHERE = ("pip install ", "tools/hatch run ", "phases=")
OUTPUTS = {"--out", "--plot", "--video"}


def write_the_users_files():
    rng = np.random.default_rng(0)
    for index in range(120):
        (folder := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40, 56, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    Image.new("RGB", (640, 400), "navy").save("poster.png")
    shutil.copytree(ROOT / "examples", "examples")


def shortened(words):
    if words[1] not in ("train", "train-prior"):
        return words
    # A preset for the user's own data stays, since the other keys on the line must fit it.
    if "--preset" in words and "data.source=photos" not in words:
        words[words.index("--preset") + 1] = "tiny"
    return [*words, "run.steps=3"]


def run_line(line):
    words = shlex.split(line, comments=True)
    if words[0] not in COMMANDS:
        assert words[0] == "printf", f"nothing tests `{line}`"
        subprocess.run(line, shell=True, check=True)
        return
    main = importlib.import_module(f"{words[0].replace('-', '_')}.__main__").main
    assert main(shortened(words)[1:]) == 0, line
    for flag, path in itertools.pairwise(words):
        assert flag not in OUTPUTS or Path(path).exists(), line


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_a_first_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mdn_jax.diagnostics.suite.C2ST_DRAWS", 50)
    monkeypatch.setattr("mdn_jax.diagnostics.suite.C2ST_OBSERVATIONS", 1)
    write_the_users_files()
    if page == "packages/common/README.md":
        for name in "ab":
            run_line(f"tokenizer-train train --preset tiny --out runs/{name}")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    for language, text in blocks:
        if language == "json":
            Path("boxes.json").write_text(json.dumps(json.loads(text)))
    for language, text in blocks:
        if language == "python":
            exec(compile(text, page, "exec"), {})
        elif language != "json":
            for line in text.replace("\\\n", " ").splitlines():
                if not line.startswith(TESTED_ELSEWHERE):
                    run_line(line)
    assert list(Path("runs").glob("*/report.html"))

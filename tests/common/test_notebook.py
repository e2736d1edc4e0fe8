"""Cells in a real Jupyter kernel."""

import base64
import io
import re
import signal
import tempfile
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
import pytest
from jupyter_client import KernelManager

from tests.common import toys
from tests.processes import ENV, outcome, saved_step

SETUP = """
import time
from pathlib import Path
from tests.common import toys
import trainkeel.signals as signals
from trainkeel import fit
from trainkeel.logs import Progress

class Waiting(toys.Regression):
    def step(self, step):
        if step == 13:
            print("press Stop", flush=True)
            while not signals._current.get().received:
                time.sleep(0.01)
        return super().step(step)
"""


@dataclass
class Cell:
    error: str | None = None
    result: dict = field(default_factory=dict)
    displays: list = field(default_factory=list)  # The HTML of each new output.
    updates: list = field(default_factory=list)


@pytest.fixture(scope="module")
def execute():
    """Run a cell, and press Stop when it asks for that."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be shorter than pytest's folders are.
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        manager.start_kernel(cwd=folder, env=ENV | {"IPYTHONDIR": folder})
        client = manager.client()
        client.start_channels()

        def run(code, fails=False):
            cell = Cell()

            def receive(message):
                kind, content = message["msg_type"], message["content"]
                if kind == "stream" and "press Stop" in content["text"]:
                    manager.interrupt_kernel()
                elif kind == "execute_result":
                    cell.result = content["data"]
                elif kind in ("display_data", "update_display_data"):
                    (cell.displays if kind == "display_data" else cell.updates).append(content["data"]["text/html"])

            reply = client.execute_interactive(code, output_hook=receive, stop_on_error=False, timeout=600)["content"]
            cell.error = reply.get("ename")
            assert fails or cell.error is None, "\n".join(reply["traceback"])
            return cell

        try:
            client.wait_for_ready(timeout=600)
            run(SETUP)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_train_shows_one_bar_and_a_table(execute, tmp_path):
    cell = execute(f"results = toys.train({str(tmp_path / '<b>')!r}); results")
    (first,), last = cell.displays, cell.updates[-1]
    assert 'value="0" max="40"' in first and 'value="40" max="40"' in last and "&lt;b&gt;" in last
    error = outcome(tmp_path / "<b>")[0][-1]["eval/error"]
    assert re.search(rf">metrics.eval/error</th><td[^>]*>{error:.5g}<", cell.result["text/html"])


def test_results_are_plain_dicts_and_no_other_dict_changes(execute):
    assert execute("results = toys.train(None); type(results) is dict").result["text/plain"] == "True"
    assert "&lt;i&gt;" in execute("results['note'] = '<i>'; results").result["text/html"]
    assert "text/html" not in execute("{'step': 1}").result
    assert "text/html" not in execute("results.clear(); results").result  # As if another dict had its address.


def test_a_bar_within_a_bar_leaves_nothing_behind(execute):
    cell = execute("with Progress('outer', 2):\n    with Progress('inner', 1) as inner: inner.update(1)")
    assert len(cell.displays) == 1 and "inner" in cell.updates[-2] and "inner" not in cell.updates[-1]


def test_stop_saves_and_ends_the_cell(execute, tmp_path):
    runs = [str(tmp_path / name) for name in ("first", "second")]
    cell = execute(f"for out in {runs}: fit(Waiting(toys.configure()), toys.configure(), out)", fails=True)
    assert cell.error == "KeyboardInterrupt" and 'value="13"' in cell.updates[-1]
    assert saved_step(runs[0]) == 13 and not (tmp_path / "second").exists()
    execute(f"toys.train({runs[0]!r})")
    toys.train(tmp_path / "straight")
    assert outcome(runs[0]) == outcome(tmp_path / "straight")


def test_a_script_still_gets_the_results_after_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Regression, "step", lambda self, step: signal.raise_signal(signal.SIGINT) or {})
    assert toys.train(tmp_path)["status"] == "interrupted"


def test_a_sweep_shows_a_bar_and_a_table_of_its_trials(execute, tmp_path):
    options = "vary={'lr': [0.01]}, overrides=['name=missing']"
    cell = execute(f"import trainkeel; trainkeel.sweep('tests.common.sweeps.toy', {str(tmp_path)!r}, {options})")
    assert "0/1 trials" in cell.displays[0] and "1/1 trials" in cell.updates[-1]
    assert re.search(r">settings.lr</th>.*>0.01</td>.*>the data is missing</td>", cell.result["text/html"])


def test_a_long_list_says_how_much_is_left_out(execute):
    cell = execute("from trainkeel.notebook import as_table; as_table({'returns': [1 / 3] * 25})")
    assert "[" + "0.33333, " * 20 + "and 5 more]" in cell.result["text/html"]


def test_samples_show_as_a_picture(execute):
    execute(
        "import torch; from trainkeel.torch import Runtime; from trainkeel.vision.commands import write_samples\n"
        "def sample(out): return write_samples(iter([torch.zeros(6, 1, 4, 4)]), 6, out, Runtime(), (0, 9), 3, {'n': 6})"
    )
    for out in ("None", "Path('grid.png')"):
        html = execute(f"sample({out})").result["text/html"]
        pixels = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', html)[1]))))
        assert pixels.shape == (14, 20, 3) and (pixels == 128).sum() == 6 * 4 * 4 * 3
        assert ("float32 [6, 4, 4, 1]" if out == "None" else "grid.png") in html

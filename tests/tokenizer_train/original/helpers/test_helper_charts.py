import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tokenizer_train as helpers
from tokenizer_train.analysis.plots import COLOURS, bar_figure
from tokenizer_train.original.helpers import charts

STEP = "Step=10-rFID=1.2500-gFID=0.0000"


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker = "notebook", False, None

    def __init__(self):
        super().__init__()
        self.values = {}

    def log(self, values, step):
        assert step == values["global_step"] == 10
        self.values |= values


@pytest.fixture
def notebook():
    return Notebook()


@pytest.fixture
def out(notebook, monkeypatch):
    """The keywords of a chart helper, with an accelerator that logs to `notebook`, and wandb not importable."""
    accelerator = Accelerator(cpu=True, log_with=notebook)
    accelerator.init_trackers("run")
    monkeypatch.setitem(sys.modules, "wandb", None)
    return {"accelerator": accelerator, "save_dir": "run", "global_step": 9, "rFID": 1.25}


@pytest.fixture
def drawn(monkeypatch):
    """The (series, title, ylabel, limit) of each chart; they are still drawn."""
    calls = []

    def watched(series, *rest):
        calls.append((list(series.values()), *rest))
        return bar_figure(series, *rest)

    monkeypatch.setattr(charts, "bar_figure", watched)
    return calls


def colours_at(figure, points):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1] / 255
    assert pixels.shape[:2] == (300, 640)
    return [to_hex(pixels[y, x]) for x, y in figure.axes[0].transData.transform(points).astype(int)]


def test_few_bars_stand_side_by_side():
    figure = bar_figure({"a": [1, math.nan, 3], "b": [2, 2]}, "title", "bits", [4, 4, 5])
    points = [(-0.2, 0.9), (-0.2, 1.1), (0.2, 1.9), (0.8, 0.5), (1.8, 2.9), (2.2, 0.5)]
    assert colours_at(figure, points) == [COLOURS[0], "#ffffff", COLOURS[1], "#ffffff", COLOURS[0], "#ffffff"]
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["a", "b", "log K"]
    assert axes.patches[-1].get_data().values.tolist() == [4, 4, 5] and axes.get_ylim()[1] > 5


def test_of_many_bars_the_lower_is_in_front():
    figure = bar_figure({"a": [1] * 100 + [3] * 173, "b": [2] * 273}, "title", "bits", 4)
    assert colours_at(figure, [(50, 0.5), (50, 1.5), (200, 1.5), (200, 2.5)]) == [*COLOURS, *COLOURS[::-1]]


@pytest.mark.parametrize("values", [[], [0], [math.nan, math.inf]])
def test_a_chart_of_nothing_still_draws(values):
    assert colours_at(bar_figure({"a": values}, "title", "bits"), [(0, 0.5)]) == ["#ffffff"]


def test_entropy_charts_as_files(drawn):
    assert helpers.plot_data_conditional_entropy("new/data.png", [1.0, 2.0], codebook_size=8) is True
    assert helpers.plot_ar_prefix_conditional_entropy("prior.png", torch.ones(1, dtype=torch.bfloat16), math.e) is True
    assert drawn == [
        ([[1, 2]], "Data conditional entropy", "bits", 3),
        ([[1]], "AR predictive conditional entropy", "nats", None),
    ]
    for path in "new/data.png", "prior.png":
        with Image.open(path) as image:
            assert (image.format, image.size) == ("PNG", (640, 300))


def test_no_matplotlib_no_chart(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert helpers.plot_data_conditional_entropy("data.png", [1.0]) is False
    assert not list(Path().iterdir())


def test_code_charts_need_no_wandb(out, notebook, drawn):
    helpers.plot_posterior_entropy([1, 2], [3, 4], **out, codebook_size=16)
    helpers.plot_posterior_entropy(None, np.array([3.0]), **out, out_name="one.png")
    helpers.plot_codebook_usage(torch.tensor([[9, 0, 0, 0], [1, 1, 5, 0]]), **out)
    assert [(call[0], call[3]) for call in drawn] == [([[1, 2], [3, 4]], 4), ([[3]], None), ([[0.25, 0.75]], None)]
    folder = Path("run/analysis_ae", STEP)
    assert {path.stem for path in folder.iterdir()} == {"ae_pos_posterior_entropy", "one", "ae_pos_code_usage_rate"}
    assert notebook.values["analysis/ae_pos_posterior_entropy"] == str(folder / "one.png")
    assert notebook.values["analysis/ae_pos_code_usage_rate"] == str(folder / "ae_pos_code_usage_rate.png")


def test_without_data_nothing_is_written_or_logged(out, notebook):
    helpers.plot_posterior_entropy(None, [], **out)
    helpers.plot_codebook_usage(None, **out)
    helpers.draw_conditional_entropy({}, **out, finalize=True)
    assert helpers.draw_data_conditional_entropy(None, **out) is None
    assert helpers.draw_data_conditional_entropy(None, **out, finalize=True) is None
    assert not notebook.values and not list(Path().iterdir())


def test_a_wandb_tracker_gets_an_image(out, notebook, monkeypatch):
    notebook.name = "wandb"
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(Image=lambda path: Path(path).read_bytes()))
    helpers.plot_codebook_usage(torch.eye(2), **out)
    assert notebook.values["analysis/ae_pos_code_usage_rate"].startswith(b"\x89PNG")


def test_tensorboard_gets_an_image():
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir="logs")
    accelerator.init_trackers("run")
    helpers.plot_codebook_usage(torch.eye(2), accelerator=accelerator, save_dir="run", global_step=9)
    accelerator.end_training()
    (image,) = EventAccumulator("logs/run").Reload().Images("analysis/ae_pos_code_usage_rate")
    assert (image.step, image.width, image.height) == (10, 640, 300)


def test_the_priors_entropy_over_batches_of_any_length(out, notebook, drawn):
    acc = {}
    for batch, length, codes in (1, 2, 2), (2, 3, 16), (1, 1, 2):  # Uniform logits: 1, 4 and 1 bits.
        helpers.draw_conditional_entropy(acc, logits=torch.zeros(batch, length, codes, requires_grad=True), **out)
    assert acc["ent_cnt"].tolist() == [4, 3, 2] and not acc["ent_sum"].requires_grad
    helpers.draw_conditional_entropy(acc, **out, finalize=True)
    assert drawn[0][0] == [pytest.approx([2.5, 3, 4])]
    assert notebook.values["analysis/ar_entropy_mean_per_pos"] == pytest.approx(9.5 / 3)
    assert Path("run/analysis_ar", STEP, "ar_prefix_conditional_entropy.png").is_file()


@pytest.mark.parametrize(("max_depth", "expected"), [(0, [1] + [0] * 298 + [1]), (2, [1, 0])])
def test_the_datas_entropy_to_any_depth(out, notebook, drawn, max_depth, expected):
    tokens, trie = torch.zeros(4, 300, dtype=torch.int64), None
    tokens[:2, 0], tokens[::2, -1] = 1, 1
    for batch in tokens.split(3):
        trie = helpers.draw_data_conditional_entropy(trie, idx=batch, **out, max_depth=max_depth)
    assert helpers.draw_data_conditional_entropy(trie, **out, finalize=True) is trie
    assert drawn[0][0] == [pytest.approx(expected)]
    assert notebook.values["analysis/ae_data_cond_entropy_mean"] == pytest.approx(np.mean(expected))
    assert Path("run/analysis_ae", STEP, "ae_data_conditional_entropy.png").is_file()


@pytest.mark.parametrize("shape", [(11, 3, 4, 6), (3, 1, 4, 1), (1, 3, 4, 6), (2, 4, 4, 6), (3, 4, 6)])
def test_the_grid_is_torchvisions(shape):
    save_image = pytest.importorskip("torchvision.utils").save_image
    images = torch.rand(shape) * 1.2 - 0.1
    save_image(images, "expected.png")
    helpers.save_tensor_image_png_pdf(images, "new/grid.v2.png", dpi=36)
    with Image.open("new/grid.v2.png") as found, Image.open("expected.png") as expected:
        np.testing.assert_array_equal(found, expected)
        page = re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", Path("new/grid.v2.pdf").read_bytes())
        assert [float(points) / 2 for points in page.groups()] == list(found.size)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (1, 2, 4, 4), (1, 1, 3, 4, 4)])
def test_a_grid_needs_images(shape):
    with pytest.raises(ValueError, match="expected images"):
        helpers.save_tensor_image_png_pdf(torch.zeros(shape), "grid.png")

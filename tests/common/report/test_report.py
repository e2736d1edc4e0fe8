import csv
import json
from html.parser import HTMLParser

import pytest

from tests.common.toys import train
from trainkeel import Image, read_metrics, write_report
from trainkeel.__main__ import main

HOSTILE = "=1+<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train(folder / "slow", "lr=0.001", f"name={HOSTILE}")
    train(folder / "<b>fast", "lr=0.05")
    return folder


def test_a_runs_page_is_self_contained(sweep):
    page = Page(sweep / "slow" / "report.html")
    assert {"loss", "eval/error", "picture"} <= page.images.keys()
    assert all(source.startswith("data:image/") for source in page.images.values())
    assert "lr: 0.001" in page.text and "finished" in page.text
    assert HOSTILE in page.text and not {"script", "link"} & page.tags


def test_a_sweep_gets_a_table_of_what_differs(sweep, tmp_path, capsys):
    assert main(["report", str(sweep), "--csv", str(tmp_path / "runs.csv")]) == 0
    assert capsys.readouterr().out.strip() == str(sweep / "report.html")
    assert "b" not in Page(sweep / "report.html").tags
    with (tmp_path / "runs.csv").open() as file:
        fast, slow = csv.DictReader(file)
    assert list(fast) == ["run", "lr", "name", "status", "step", "best_metric", "best_value", "best_step"]
    assert (slow["run"], slow["lr"], slow["name"]) == ("slow", "0.001", f"'{HOSTILE}")
    errors = [row["eval/error"] for row in read_metrics(sweep / "<b>fast") if "eval/error" in row]
    assert float(fast["best_value"]) == min(errors) < float(slow["best_value"])


def test_an_unfinished_run_has_a_report_too(tmp_path):
    train(tmp_path, signal_at=2)
    assert "interrupted" in Page(write_report(tmp_path)).text


def test_inspect_says_which_checkpoints_verify(tmp_path, capsys):
    train(tmp_path)
    (tmp_path / "checkpoints" / "step_00000040" / "model.safetensors").write_bytes(b"")
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["step"] == 35
    assert [(row["step"], row["verified"]) for row in found["checkpoints"]][-2:] == [(35, True), (40, False)]
    main(["inspect", str(tmp_path)])
    assert "DAMAGED: model.safetensors does not match" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["report", "inspect"])
def test_a_folder_without_a_run_is_one_line(tmp_path, capsys, command):
    assert main([command, str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_the_links_to_runs_stay_beside_sections_of_ones_own(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(f"{name}: 1")
        (tmp_path / name / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    page = write_report(tmp_path, sections={"Mine": "text"}).read_text()
    assert '<a href="#s3">c</a>' in page and '<section id="s3"><h2>c</h2>' in page


def test_sections_of_ones_own_come_first_and_are_escaped(tmp_path):
    train(tmp_path / "run")
    rows = [{"arm": HOSTILE, "score": 0.25}, {"arm": "other", "late": 7}]
    sections = {HOSTILE: HOSTILE, "Scores": rows, "Drawn": Image([[0.0, 1.0]])}
    path = write_report(tmp_path, title=HOSTILE, sections=sections)
    page = Page(path)
    assert page.text.count(HOSTILE, 0, page.text.index("Drawn")) == 5 and "script" not in page.tags
    assert page.text.index("Drawn") < page.text.index("Curves") and page.images["Drawn"].startswith("data:image/png")
    assert "<tr><td>other</td><td></td><td>7</td></tr>" in path.read_text()


@pytest.mark.parametrize(("width", "is_smoothed"), [(28, False), (1600, True)])
def test_only_a_small_picture_is_shown_without_smoothing(tmp_path, width, is_smoothed):
    path = write_report([], tmp_path / "report.html", sections={"Drawn": Image([[0.5] * width])})
    assert ('class="pixels"' not in path.read_text()) == is_smoothed

"""No output replaces what a command reads, or what a run or an export owns."""

import os
from pathlib import Path

import pytest

from tests.common import toys
from trainkeel import Checkpoints, UserError, fit, open_checkpoint, write_export, write_report
from trainkeel.io.atomic import atomic_file, check_output


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/cats").mkdir(parents=True)
    for name in ("images.npz", "photos/cats/1.png", "photos/labels.csv", "data.zip", "x-001.tar", "old.npz"):
        Path(name).write_text(name)
    Path("link.npz").symlink_to("images.npz")
    Path("hard.npz").hardlink_to("images.npz")
    Checkpoints("run/checkpoints").save(1, {"model": {"w": 1}})
    write_export("export", {"model": {"w": 1}}, step=1)


@pytest.mark.parametrize(
    ("out", "source"),
    [
        ("images.npz", "images.npz"),
        ("link.npz", "images.npz"),
        ("hard.npz", Path("photos/../images.npz")),
        ("data.zip", "data.zip/train"),
        ("x-001.tar", "x-*.tar"),
        ("x-001.tar", "x-{000..127}.tar"),
        ("photos/labels.csv", "photos"),
        ("photos/cats/new.png", "photos"),
        ("run/metrics.jsonl", None),
        ("run/media/grid/1.png", None),
        ("run/superseded/1/metrics.jsonl", None),
        ("run/checkpoints/step_00000001/new.npz", None),
        ("export/model.json", None),
    ],
)
def test_an_output_that_would_destroy_something_is_refused(project, out, source):
    with pytest.raises(UserError, match=out):
        check_output(out, inputs=[source])


@pytest.mark.parametrize("out", ["old.npz", "photos/tokens.npz", "run/samples.png", "export/samples.png", "new/a.png"])
def test_other_outputs_are_allowed(project, out):
    inputs = ["images.npz", "photos", "run", "export", "sample:test", "", None, [1.0], "long text " * 100]
    assert check_output(out, inputs=inputs) == Path(out)


def test_arrays_beside_the_images_of_a_folder_are_written_again(project):
    Path("photos/tokens.npz").touch()
    assert check_output("photos/tokens.npz", inputs=["photos"])
    with pytest.raises(UserError, match="is an input"):
        check_output("photos/tokens.npz", inputs=["photos", "photos/tokens.npz"])


def test_a_folder_of_data_is_no_output_but_may_hold_one(project):
    with pytest.raises(UserError, match="photos is an input"):
        check_output("photos", folder=True, inputs=["photos"])
    assert check_output("runs/a", folder=True, inputs=["."]) == Path("runs/a")


def test_links_and_pipes_are_written_through(project):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("pipe", "link.npz"):
        with atomic_file(check_output(name)) as file:
            file.write(b"?ew")
            file.seek(0)
            file.write(b"n")
    assert os.read(reader, 9) == b"new" and Path("pipe").is_fifo()
    assert Path("images.npz").read_text() == "new" and Path("link.npz").is_symlink()
    os.close(reader)


def test_standard_output_is_written_through_when_it_is_a_file(capfd):
    os.write(1, b"first ")
    with atomic_file("/dev/stdout") as file:
        file.write(b"second")
    assert capfd.readouterr().out == "first second"


def test_a_run_does_not_start_in_its_folder_of_data(project):
    config = toys.configure("name=./photos")
    trainer = toys.Regression(config)
    trainer.identity = {"name": "fingerprint"}
    with pytest.raises(UserError, match="photos is an input"):
        fit(trainer, config, "photos")
    assert sorted(os.listdir("photos")) == ["cats", "labels.csv"]


def test_a_run_may_start_in_a_folder_that_is_named_like_its_data_set(project):
    Path("sample").mkdir()
    Path("sample/job.log").touch()
    config = toys.configure("name=sample", "run.steps=2")
    trainer = toys.Regression(config)
    trainer.identity = {"name": "fingerprint"}
    assert fit(trainer, config, "sample")["step"] == 2


def test_a_report_replaces_no_log(project):
    toys.train("toy", "run.steps=4")
    for outputs in ({"csv": "toy/metrics.jsonl"}, {"out": "toy/config.yaml"}, {"out": "both", "csv": "both"}):
        with pytest.raises(UserError, match=r"belongs to the run|cannot hold both"):
            write_report("toy", **outputs)


def test_an_export_into_the_current_folder_is_visible_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_export(".", {"old": {"w": 1}}, step=1)
    write_export(".", {"model": {"w": 2}}, step=2)
    assert sorted(os.listdir()) == ["config.json", "manifest.json", "model.json"]
    assert open_checkpoint(".").read("model") == {"w": 2}

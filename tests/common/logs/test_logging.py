import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainkeel import Histogram, Image, MetricLogger, UserError, Video, read_metrics


def board(folder):
    return EventAccumulator(
        str(folder / "tensorboard"), {"images": 0, "histograms": 0}, purge_orphaned_data=False
    ).Reload()


def test_tensorboard_reads_every_kind(tmp_path):
    frames = np.random.default_rng(0).integers(0, 2, (3, 4, 6, 1), np.uint8) * 255
    media = {
        "a/picture": Image(torch.ones(4, 6, 3).bfloat16()),
        "clip": Video(frames),
        "h": Histogram([1, 2, 2, np.nan]),
    }
    with MetricLogger(tmp_path) as logger:
        logger.log(1, {"loss": torch.tensor(0.5, requires_grad=True), **media})
    found = board(tmp_path)
    assert [(event.step, event.value) for event in found.Scalars("loss")] == [(1, 0.5)]
    picture, clip = (
        PIL.Image.open(io.BytesIO(found.Images(tag)[0].encoded_image_string)) for tag in ("a/picture", "clip")
    )
    assert np.array_equal(picture, np.full((4, 6, 3), 255)) and clip.n_frames == 3
    histogram = found.Histograms("h")[0].histogram_value
    assert (histogram.num, histogram.sum, sum(histogram.bucket)) == (3, 5, 3)


def test_rows_are_strict_json_and_one_per_step(tmp_path):
    with MetricLogger(tmp_path) as logger:
        logger.log(1, {"a": float("nan"), "n": np.int64(3)})
        logger.log(1, {"b": np.float32("inf")})
        with pytest.raises(ValueError, match="step 0 after step 1"):
            logger.log(0, {"a": 1})
        with pytest.raises(TypeError, match="cannot log v"):
            logger.log(1, {"v": np.ones(3)})
    row = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert row == {"step": 1, "a": None, "n": 3, "b": None}


@pytest.mark.parametrize("kept", [2, 4])
def test_history_stays_up_to_the_step_and_torn_ends_go(tmp_path, kept):
    with MetricLogger(tmp_path) as logger:
        for step in range(1, 5):
            logger.log(step, {"x": step, "picture": Image(np.eye(2))})
    for path in (tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()):
        path.write_bytes(path.read_bytes() + b'{"step": 5, "x": 12')
    with MetricLogger(tmp_path, step=kept) as logger:
        logger.log(kept + 1, {"x": -1})
    expected = [(step, step) for step in range(1, kept + 1)] + [(kept + 1, -1)]
    assert [(row["step"], row["x"]) for row in read_metrics(tmp_path)] == expected
    assert [(event.step, event.value) for event in board(tmp_path).Scalars("x")] == expected
    assert len(list(tmp_path.glob("media/picture/*"))) == kept


def test_a_picture_that_a_kill_cut_short_goes(tmp_path):
    with MetricLogger(tmp_path) as logger:
        logger.log(1, {"picture": Image(np.eye(2))})
    (tmp_path / "media" / ".DS_Store").touch()
    (tmp_path / "media" / "picture" / ".tmp-0123456789ab").write_bytes(b"\x89PNG")
    MetricLogger(tmp_path, step=1).close()
    assert [path.name for path in (tmp_path / "media" / "picture").iterdir()] == ["00000001.png"]


def test_a_name_cannot_leave_the_media_folder(tmp_path):
    with MetricLogger(tmp_path / "run") as logger:
        logger.log(1, {"../../x": Image(np.eye(2)), "..": Image(np.eye(2))})
    assert {path.parent.parent for path in tmp_path.rglob("*.png")} == {tmp_path / "run" / "media"}


def test_later_history_is_moved_and_the_users_pictures_stay(tmp_path):
    with MetricLogger(tmp_path) as logger:
        for step in (1, 2, 3):
            logger.log(step, {"x": step, "picture": Image(np.eye(2))})
    mine = [tmp_path / "media" / "picture" / name for name in ("0002.png", "00000003.png", "00000009.png")]
    for path in mine:
        path.write_text("mine")
    MetricLogger(tmp_path, step=1).close()
    moved = tmp_path / "superseded" / "1"
    assert read_metrics(moved) == [{"step": 2, "x": 2}, {"step": 3, "x": 3}]
    assert [path.name for path in moved.glob("media/picture/*")] == ["00000002.png"]
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_another_tools_rows_are_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(UserError, match="not written by trainkeel"):
        MetricLogger(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"step": 1}\n']


@pytest.mark.parametrize("values", [[1.0, 1 + 2e-16], [1e20] * 3, [-1.7e308, 1.7e308], [0, 5e-324], [], [2, 2]])
def test_a_histogram_of_any_finite_values_counts_each_once(values):
    histogram = Histogram(values)
    assert histogram.counts.sum() == len(values) and len(histogram.counts) == 64
    assert np.isfinite(histogram.edges).all() and (histogram.edges[1:] >= histogram.edges[:-1]).all()


def test_a_histogram_of_ordinary_values_is_numpys():
    values = np.random.default_rng(0).normal(size=500)
    np.testing.assert_equal((Histogram(values).counts, Histogram(values).edges), np.histogram(values, 64))

import io
import json
import math
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from rl_tools import Logger, Tee, setup_console_log
from rl_tools.original.helpers import logbook


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def picture(folder, tag):
    (event,) = events(folder).Images(tag)
    return PIL.Image.open(io.BytesIO(event.encoded_image_string))


def test_a_tee_skips_closed_streams_and_finds_a_descriptor(tmp_path):
    memory = io.StringIO()
    with (tmp_path / "file").open("w") as file:
        tee = Tee(memory, None, file)
        print("both", file=tee)
        assert tee.fileno() == file.fileno()
    print("one", file=tee, flush=True)
    assert (memory.getvalue(), (tmp_path / "file").read_text()) == ("both\none\n", "both\n")
    assert not tee.isatty()


def test_the_console_log_appends_lines_at_once_and_restores_the_streams(tmp_path, capsys):
    before, path = (sys.stdout, sys.stderr), tmp_path / "new/run/console.log"
    with setup_console_log(str(path.parent)):
        print("λ")
        assert path.read_bytes().decode().split() == ["λ"]
    file = setup_console_log(path.parent)
    print("error", file=sys.stderr)
    file.close()
    print("after")
    assert (sys.stdout, sys.stderr) == before
    assert path.read_text(encoding="utf-8") == "λ\nerror\n"
    assert capsys.readouterr() == ("λ\nafter\n", "error\n")


def test_console_logs_may_close_in_any_order(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    first, second = setup_console_log(tmp_path, "a"), setup_console_log(tmp_path, "b")
    first.close()
    print("kept")
    second.close()
    print("after")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["", "kept\n"]
    assert capsys.readouterr().out == "kept\nafter\n"


def test_scalars_reach_the_console_strict_json_and_tensorboard(tmp_path, capsys):
    with Logger(str(tmp_path / "run")) as logger:
        for name, value in {"a": torch.ones((), requires_grad=True), "opt/lr": 4e-5, "b": math.nan, "c": 12345}.items():
            logger.scalar(name, value)
        logger.write(np.int64(7))
        found = events(tmp_path / "run")
    assert capsys.readouterr().out == "[7] a 1.0 / opt/lr 4e-05 / b nan / c 12345.0\n"
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert row == {"step": 7, "a": 1, "opt/lr": 4e-5, "b": None, "c": 12345}
    assert found.Tags()["scalars"] == ["scalars/a", "opt/lr", "scalars/b", "scalars/c"]
    assert [(event.step, event.value) for event in found.Scalars("scalars/a")] == [(7, 1)]


def test_a_second_logger_appends_even_after_a_torn_write(tmp_path):
    for step in (5, 2):
        with Logger(tmp_path, "log.jsonl") as logger:
            logger.scalar("a", step)
            logger.write(step)
        for path in tmp_path.iterdir():
            path.write_bytes(path.read_bytes() + b'{"st')
    assert [json.loads(line)["a"] for line in (tmp_path / "log.jsonl").read_text().splitlines()[::2]] == [5, 2]
    assert [event.step for event in events(tmp_path).Scalars("scalars/a")] == [5, 2]


def test_the_rate_starts_at_zero_and_survives_a_still_clock(tmp_path, monkeypatch):
    with Logger(tmp_path) as logger:
        for step, now, fps in [(10, 1.0, True), (20, 2.0, False), (50, 3.0, True), (60, 3.0, True)]:
            monkeypatch.setattr(logbook.time, "perf_counter", lambda now=now: now)
            logger.write(step, fps=fps)
    assert [event.value for event in events(tmp_path).Scalars("fps/fps")] == [0, 20, 0]


def test_media_are_written_once(tmp_path):
    image = torch.randint(256, (3, 4, 5), dtype=torch.uint8)
    clips = torch.zeros(2, 3, 4, 5, 3, dtype=torch.bfloat16)
    clips[1, range(3), :, :, range(3)] = 1  # The second clip is red, then green, then blue.
    with Logger(tmp_path) as logger:
        logger.image("image", image)
        logger.video("video", clips.requires_grad_())
        logger.histogram("spread", torch.arange(10.0, requires_grad=True))
        logger.write(1)
        logger.write(2)
    assert np.array_equal(picture(tmp_path, "image"), image.permute(1, 2, 0))
    video = picture(tmp_path, "video")
    assert (video.size, video.n_frames, video.info["duration"]) == ((10, 4), 3, 60)  # GIF counts in 10 ms.
    video.seek(1)
    assert np.array(video.convert("RGB"))[0].tolist() == [[0, 0, 0]] * 5 + [[0, 255, 0]] * 5
    (spread,) = events(tmp_path).Histograms("spread")
    assert (spread.step, spread.histogram_value.num, spread.histogram_value.sum) == (1, 10, 45)


def test_a_wrong_shape_is_refused_by_name(tmp_path):
    with Logger(tmp_path) as logger, pytest.raises(ValueError, match=r"frame: expected \[C, H, W\].*\[8, 8, 3\]"):
        logger.image("frame", np.zeros((8, 8, 3)))


@pytest.mark.parametrize(("kind", "run"), [(dict, "."), (OmegaConf.create, "trial")])
def test_a_config_becomes_text_and_hparams(tmp_path, kind, run):
    config = kind({"seed": 3, "env": {"seed": "${seed}", "size": [64, 64], "camera": None, "grey": True}})
    with Logger(tmp_path) as logger:
        logger.log_hydra_config(config, step=4, log_hparams=True, hparams_run_name=run)
        logger.scalar("later", 1)
        logger.write(5)
    (text,) = events(tmp_path).Tensors("config/yaml")
    assert text.step == 4 and "env:\n  seed: 3\n" in text.tensor_proto.string_val[0].decode()
    content = events(tmp_path / run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    stored = metadata.parse_session_start_info_plugin_data(content).hparams
    found = {key: getattr(value, value.WhichOneof("kind")) for key, value in stored.items()}
    assert found == {"seed": 3, "env.seed": 3, "env.size": "[64, 64]", "env.camera": "null", "env.grey": True}
    assert events(tmp_path).Scalars("scalars/later")[0].step == 5

"""A user's mistake is one line, and a mistake in the code keeps its traceback."""

import json
import os
import subprocess
import zipfile

import numpy as np
import pytest
import torch

from tests.common import toys
from tests.processes import ENV, python
from trainkeel import CommandLine, UserError, inspect_run, open_checkpoint, write_report
from trainkeel.config.overrides import absolute_paths
from trainkeel.io.archives import reading
from trainkeel.logs.progress import Progress
from trainkeel.torch import Muon


def command(handler, *words):
    cli = CommandLine("toy", "A toy.")
    cli.add("do", handler, "do it")
    return cli.main(words or ["do"])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "not enough memory"),
        (lambda: torch.empty(2**40, 2**40), "not enough memory"),
        (lambda: np.empty(2**60, np.uint8), "not enough memory"),
        (lambda: np.empty((2**40, 2**40)), "not enough memory"),
        (lambda: torch.ones(1).add_(torch.ones(1), alpha=1e300), "too large for its type"),
    ],
)
def test_what_the_machine_cannot_hold_is_one_line(capsys, action, message):
    assert command(lambda args: action()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        command(lambda args: 1 / 0)


@pytest.mark.parametrize("words", [("do", "--debug"), ("--debug", "do")])
def test_debug_shows_where_an_error_came_from(capsys, words):
    def refuse(args):
        raise UserError(f"given {sorted(vars(args))}")

    assert command(refuse, *words) == 2
    said = capsys.readouterr().err
    assert "in refuse" in said and said.endswith("toy: error: given ['handler']\n")


def test_a_commands_own_debug_flag_stays_its_own(capsys):
    cli = CommandLine("toy", "A toy.")
    cli.add("do", lambda args: args.debug, "do it").add_argument("--debug")
    assert cli.main(["do", "--debug", "level"]) == 0 and capsys.readouterr().out == "level\n"


@pytest.mark.parametrize(("flag", "status"), [("--print-config", 141), ("--help", 0)])
def test_a_closed_pipe_ends_the_command_quietly(flag, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(python("-m", toys.__name__, "train", flag), env=ENV, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


def test_braces_in_a_title_are_shown(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Progress("run_{seed}", 1) as progress:
        progress.update(1)
    assert "run_{seed}" in capsys.readouterr().err


def test_an_address_is_not_taken_for_a_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    message = "s3://bucket/run is an address and not a path"
    for words in (["--out", "s3://bucket/run"], ["--out", "run", "--config", "s3://bucket/run"]):
        assert toys.main(["train", *words]) == 2 and message in capsys.readouterr().err

    def in_a_config(path):
        absolute_paths(toys.configure(f"run.init_from={path}"), {"run": ["init_from"]})

    for call in (open_checkpoint, inspect_run, write_report, in_a_config):
        with pytest.raises(UserError, match=message):
            call("s3://bucket/run")
    assert not os.listdir()


@pytest.mark.parametrize("decode", [lambda: zipfile.ZipFile(__file__), lambda: json.loads(None), lambda: {}["shape"]])
def test_what_a_decoder_raises_names_the_file(decode):
    with pytest.raises(UserError, match=r"^a\.bin cannot be read as data: "), reading("a.bin", "data"):
        decode()


@pytest.mark.parametrize("mistake", [lambda: None.shape, lambda: len(1), lambda: undefined])  # noqa: F821
def test_a_mistake_in_the_code_is_not_blamed_on_the_file(mistake):
    with pytest.raises((AttributeError, TypeError, NameError)), reading("a.bin", "data"):
        mistake()


def test_muon_calls_its_closure_and_returns_the_loss():
    by_hand, by_closure = (torch.nn.Parameter(torch.arange(6.0).view(2, 3)) for _ in range(2))

    def closure(weight=by_closure):
        loss = weight.square().sum()
        loss.backward()
        return loss

    closure(by_hand)
    Muon([by_hand], 0.1).step()
    with torch.no_grad():
        assert Muon([by_closure], 0.1).step(closure) == 55
    assert torch.equal(by_closure, by_hand) and by_hand.square().sum() < 55

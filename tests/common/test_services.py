"""The Hugging Face Hub, against a server on this machine, and Weights & Biases in its offline mode."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import pytest

from tests.common import toys
from tests.processes import ENV, python, run
from trainkeel import UserError, open_checkpoint, read_metrics, write_export
from trainkeel.config.overrides import absolute_paths

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def hub(tmp_path):
    """The environment of a process whose Hub serves the folders in tmp_path/me."""

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.strip("/").partition("/resolve/")
            revision, _, name = rest.partition("/")
            path = tmp_path / repository / name
            found = revision in ("main", "v1", COMMIT) and path.is_file()
            body = path.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
            for item in (headers if found else {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(*item)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        yield {key: value for key, value in ENV.items() if not key.startswith("HF_")} | own
        server.shutdown()


def test_an_export_loads_by_its_repository_id_and_nothing_else_is_fetched(tmp_path, hub):
    for name in ("model", "odd"):
        write_export(tmp_path / "me" / name, {"model": {"w": np.arange(3)}}, step=7)
    (tmp_path / "me" / "model" / "extra.pkl").write_text("not in the manifest")
    manifest = json.loads((tmp_path / "me" / "odd" / "manifest.json").read_text())
    (tmp_path / "me" / "odd" / "manifest.json").write_text(json.dumps(manifest | {"sha256": {"../x.json": ""}}))
    script = """
import trainkeel
for name in ("me/model", "hf://me/model@v1", "me/absent", "me/odd"):
    try:
        print(trainkeel.open_checkpoint(name).read("model")["w"])
    except trainkeel.UserError as error:
        print(error)
"""
    (tmp_path / "elsewhere").mkdir()
    first, second, absent, odd = run(python("-c", script), env=hub, cwd=tmp_path / "elsewhere").stdout.splitlines()
    assert first == second == "[0 1 2]"
    assert absent.startswith("me/absent does not exist here") and "404" in absent
    assert "'../x.json' is no part of an export" in odd
    assert list(tmp_path.glob("home/**/model.safetensors")) and not list(tmp_path.glob("home/**/extra.pkl"))


def test_a_mistyped_path_is_not_taken_for_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "mine").mkdir()
    for name in ("mine/typo", "runs/mine"):
        with pytest.raises(UserError, match=f"^{name} does not exist$"):
            open_checkpoint(name)


def wandb_history(path):
    """The rows of an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pieces = path.read_bytes(), 7, b""
    while at < len(raw):
        at += left if (left := -at % 32768) < 7 else 0
        length, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        pieces, at = pieces + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            record, pieces = Record.FromString(pieces), b""
            if record.HasField("history"):
                yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}


@pytest.mark.slow
def test_wandb_gets_the_history_of_a_continued_run_under_one_id(tmp_path):
    out, own = tmp_path / "run", {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}
    offline = ENV | own | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for steps in (20, 40):
        words = "train", "--out", out, "run.wandb=me/toys", f"run.steps={steps}"
        json.loads(run(python("-m", toys.__name__, *words), env=offline).stdout)
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for path in files for row in wandb_history(path)]
    assert [(row["_step"], row["loss"]) for row in rows] == [(row["step"], row["loss"]) for row in read_metrics(out)]
    assert sum("picture" in row for row in rows) == 4


def test_a_run_goes_on_when_wandb_stops(tmp_path, monkeypatch, caplog):
    wandb = mock.Mock()
    wandb.init.return_value.configure_mock(step=0, **{"log.side_effect": ConnectionResetError})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert toys.train(tmp_path, "run.wandb=toys")["status"] == "finished"
    assert caplog.text.count("Weights & Biases has stopped") == 1 and open_checkpoint(tmp_path, "last").step == 40


def test_a_repository_id_stays_one_where_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for given, kept in [("me/model", "me/model"), ("hf://runs/a", "hf://runs/a"), ("runs/a", str(tmp_path / "runs/a"))]:
        config = absolute_paths(toys.configure(f"run.init_from={given}"), {"run": ["init_from"]})
        assert config.run.init_from == kept

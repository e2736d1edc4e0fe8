import json

import torch
import torch.nn.functional as F

from tools.bench import __main__ as bench
from tools.bench import harness, limit, tables


def test_sides_take_turns_and_the_warm_up_does_not_count():
    calls, seconds = [], iter([100, 100, *[1, 3] * 5, 100, 100])

    def side(name):
        return lambda: calls.append(name) or harness.Elapsed(next(seconds))

    row = harness.race(side("ours"), side("theirs"))
    assert calls == ["ours", "theirs"] * 7
    assert (row["ratio"], row["ours, s"]) == (3, "1 (1 to 1)")


def test_attention_is_counted_like_its_products():
    q = torch.randn(2, 3, 16, 8, requires_grad=True)
    fused = limit.count_flops(lambda: F.scaled_dot_product_attention(q, q, q).sum().backward())
    assert fused == limit.count_flops(lambda: ((q @ q.mT).softmax(-1) @ q).sum().backward())


def test_only_measured_tables_are_written_and_a_narrow_miss_shows(tmp_path, monkeypatch):
    other = "<!-- bench: a b -->\nold\n<!-- /bench -->\n"
    (page := tmp_path / "page.md").write_text(f"<!-- bench: a -->\nold\n<!-- /bench -->\n{other}")
    row = {"name": "a", "peer": "them", "ratio": 1.999, "target": 2, "machine": "an abacus"}
    (rows := tmp_path / "rows.json").write_text(json.dumps([row]))
    monkeypatch.setattr(bench, "PAGE", page)
    monkeypatch.setattr("sys.argv", ["bench", "--rows", str(rows), "--write"])
    assert bench.main() == 0
    text = page.read_text()
    assert "| them | **1.999, missed** | 2 |" in text and "an abacus" in text
    assert text.endswith(other) and text.count("old") == 1


def test_a_table_shows_only_the_columns_that_it_names():
    row = {"name": "a", "case": "x", "ours, s": 2.0, "ours, MB": 7, "machine": "an abacus"}
    page = tables.fill("<!-- bench: a | ours, s | case -->\n<!-- /bench -->", [row])
    assert "| Ours, s | Case |\n| --- | --- |\n| 2 | x |\n\n" in page


def test_the_page_has_a_table_for_each_speed_benchmark():
    shown = {name for found in tables.SECTION.finditer(bench.PAGE.read_text()) for name in found[2].split()}
    assert set(bench.SPEED) <= shown <= set(bench.KNOWN)

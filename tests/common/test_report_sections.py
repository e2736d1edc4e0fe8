from tests.common.test_report import HOSTILE, Page
from tests.common.toys import train
from trainkeel import Image, write_report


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

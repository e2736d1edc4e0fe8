from tests.common.test_report import HOSTILE, Page
from tests.common.toys import train
from trainkeel import Image, write_report


def test_sections_of_ones_own_come_first_and_are_escaped(tmp_path):
    train(tmp_path / "run")
    rows = [{"arm": HOSTILE, "score": 0.25}, {"arm": "other", "late": 7}]
    sections = {HOSTILE: HOSTILE, "Scores": rows, "Drawn": Image([[0.0, 1.0]])}
    path = write_report(tmp_path, title=HOSTILE, sections=sections)
    page = Page(path)
    assert page.text.count(HOSTILE, 0, page.text.index("Drawn")) == 5 and "script" not in page.tags
    assert page.text.index("Drawn") < page.text.index("Curves") and page.images["Drawn"].startswith("data:image/png")
    assert "<tr><td>other</td><td></td><td>7</td></tr>" in path.read_text()

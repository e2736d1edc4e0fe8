import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdn_jax.config import DataConfig
from mdn_jax.data.cells import read_number
from mdn_jax.data.sources import read_source
from mdn_jax.inference.observed import read_observations
from mdn_jax.models.observations import Layout
from trainkeel import UserError

CLEAN = "a,größe,y\n0.5,1234.5,-3\n1.25,2,0.004\n"
SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": "a;größe;y\n0,5;1.234,5;−3\n1,25;2;4e-3\n".encode(),
    "quoted decimal commas": 'a,größe,y\n"0,5","1234,5",-3\n"1,25",2,"0,004"\n'.encode(),
    "title and blank rows": f"Run 7, May 2024\n,,\n{CLEAN}\n,,\n".replace("\n1.25", "\n\n1.25").encode(),
    "pandas index": ",a,größe,y\n0,0.5,1234.5,-3\n1,1.25,2,0.004\n".encode(),
    "r row names": '"a" "größe" "y"\n"1" 0.5 1234.5 -3\n"2" 1.25 2 0.004\n'.encode(),
    "remarks": "a,größe,note,y\n0.5,1234.5,good run,-3\n1.25,2,,0.004\n".encode(),
    "total": "id,a,größe,y\nA,0.5,1234.5,-3\nB,1.25,2,0.004\nTotal,1.75,1236.5,-2.996\n".encode(),
    "fortran": "a größe y\n5.0D-01 1.2345D3 -3.D0\n1.25d+00 2 4D-3\n".encode(),
    "labels like numbers": "a,größe,die,month,y\n0.5,1234.5,3d6,2021_03,-3\n1.25,2,1d20,2021_04,0.004\n".encode(),
    "savetxt": ("# " + CLEAN).encode(),
    "excel hint and trailing delimiters": ("sep=;\n" + CLEAN.replace(",", ";").replace("\n", ";\n")).encode(),
}


def read(tmp_path, raw, **keys):
    (tmp_path / "t.csv").write_bytes(raw if isinstance(raw, bytes) else raw.encode())
    return read_source(str(tmp_path / "t.csv"), DataConfig(**{"parameters": ("a",)} | keys))


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    data = read(tmp_path, SAVED[name])
    assert (data.theta.tolist(), data.x.tolist()) == ([[0.5], [1.25]], [[1234.5, -3], [2, 0.004]])
    assert data.columns == ("größe", "y")
    x, _ = read_observations(tmp_path / "t.csv", Layout((2,), ("y", "größe")), DataConfig(), False)
    assert x.tolist() == [[-3, 1234.5], [0.004, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;y\n1;2\n3;1,234\n", "row 3, column y: '1,234' could be 1.234 or 1234"),
        ("a;y\n1,5;2.5\n3;1.234\n", "row 3, column y: '1.234' could be"),
        ("a,y\n1,2\n\n3,4 mm\n", "row 4, column y: '4 mm' is not a number"),
        ("a,y\n1,2\n3,2021_03\n", "row 3, column y: '2021_03' is not a number"),
        ("a,y\n1,2\n3,3d6\n", "row 3, column y: '3d6' is not a number"),
        ("a;y\n1;2\n3;1,234 567.5\n", "row 3, column y: '1,234 567.5' is not a number"),
        ("a,y\n1,2\n3,4,5\n6,7\n", "row 3: 3 cells"),
        ("a,y\n1,2,5\n3,4,5\n", "row 2: 3 cells"),
        ("a,y,z\n1,2,3\n3,4\n", "row 3: 2 cells"),
        ("a,y,y\n1,2,3\n", "2 columns named y"),
        ("aa,y\n1,2\n", "no column a"),
        ("a,y\n", "no rows"),
        ("", "no rows"),
        (b"PK\x03\x04\0\0", "not a text table"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_the_user_settles_an_ambiguous_mark_and_missing_rows_are_counted(tmp_path, caplog):
    assert read(tmp_path, "a;y\n1;NA\n3;1,234\n4;\n", decimal="comma").x.tolist() == [[1.234]]
    assert "dropped 2 of 3 rows that hold NaN or inf, the first being row 2" in caplog.text
    with pytest.raises(UserError, match="row 2, column y: an observation cannot have a missing"):
        read_observations(tmp_path / "t.csv", Layout((1,), ("y",)), DataConfig(decimal="comma"), False)


def test_a_long_table_becomes_rows_with_masks_and_times(tmp_path):
    data = read(tmp_path, "run,a,t,y\nA,1,0.5,7\nB,2,0,9\nA,1,2,8\n", group="run", time="t")
    assert data.theta.tolist() == [[1], [2]] and data.x.values[..., 0].tolist() == [[7, 8], [9, 0]]
    assert data.x.mask.tolist() == [[True, True], [True, False]] and data.x.times[0].tolist() == [0.5, 2]
    with pytest.raises(UserError, match="row 3: the parameters change within one run"):
        read(tmp_path, "run,a,y\nA,1,7\nA,2,8\n", group="run")


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", theta=np.array([{}], object), x=np.ones(1))
    with pytest.raises(UserError, match="plain arrays"):
        read_source(str(tmp_path / "t.npz"), DataConfig())


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:,}", "{:.17E}"]))
def test_any_number_survives_either_convention(value, pattern):
    text = pattern.format(value)
    assert read_number(text, ".") == read_number(text.translate(str.maketrans(".,", ",.")), ",") == value


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("0,5;1,25\n", [[0.5, 1.25]]),
        ("0,5 1,25\n2 3,5\n", [[0.5, 1.25], [2, 3.5]]),
        ("Run 7 of May\n\nu;v\n0,5;2\n", [[0.5, 2]]),
        ("u     v\n0.5  12\n1.25 2\n", [[0.5, 12], [1.25, 2]]),
        ("site|u|v\nfar north|1|2\n", [[1, 2]]),
        ("y\n1,5\n2,5\n", [[1.5], [2.5]]),
        ("1,5\n2\n3,5\n", [[1.5], [2], [3.5]]),
        ("body mass\n1.5\n2.5\n", [[1.5], [2.5]]),
    ],
)
def test_the_delimiter_is_found_without_known_names(tmp_path, text, values):
    (tmp_path / "t.csv").write_text(text)
    x, _ = read_observations(tmp_path / "t.csv", Layout((len(values[0]),)), DataConfig(), False)
    assert x.tolist() == values

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkeel import Presets, UserError, at_least, load_config, require, to_dict, to_yaml


@dataclass(frozen=True)
class Model:
    dim: int = at_least(8, 1)
    heads: int = 2
    dims: tuple[int, ...] = (1, 2)
    kind: Literal["1d", "none"] = "1d"

    def __post_init__(self):
        require(self.dim % self.heads == 0, "dim", "must divide by heads")


@dataclass(frozen=True)
class Config:
    model: Model = Model()
    other: Model = Model(dim=4)
    name: str = "a"
    note: str | None = None
    lr: float = 0.1
    flag: bool = False
    size: int | tuple[int, int] | Literal["auto"] = "auto"
    folder: Path = Path("x")
    kwargs: dict[str, Any] = field(default_factory=dict)


def load(*overrides):
    return load_config(Config, overrides=overrides)


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8", name="c.yaml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_later_layers_win(file, tmp_path):
    file("about: Base\ntrain: {lr: 1, name: base, flag: true}", name="_base.yaml")
    file("about: Small\nextends: _base\ntrain: {lr: 2, model: {dim: 16}}", name="small.yaml")
    presets = Presets(tmp_path)
    layers = presets.layers("small", "train")
    config = load_config(Config, *layers, file("name: file\nlr: 3", name="_c.yaml"), overrides=["lr=4"])
    assert config == Config(model=Model(dim=16), name="file", lr=4.0, flag=True)
    assert presets.describe() == {"small": "Small"}
    with pytest.raises(UserError, match="unknown preset smal; did you mean small"):
        presets.layers("smal", "train")


@pytest.mark.parametrize("text", ["no", "007", "1.10", "a #b", "1:30", "1e5", "null", "[a]", "x=y", "", "日本"])
def test_text_stays_text(text):
    assert load(f"name={text}").name == text


def test_the_fields_type_decides_in_files_too(file):
    config = load_config(Config, file("name: 007\nnote: no\nlr: 1e-4\nmodel: {dim: 010, kind: none}\nflag: Yes"))
    assert config == Config(Model(dim=10, kind="none"), name="007", note="no", lr=1e-4, flag=True)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.dim=1e3", Config(Model(dim=1000))),
        ("model.dim=1_000_000", Config(Model(dim=10**6))),
        ("model.dim=1e23", Config(Model(dim=10**23))),
        ("lr=0.000_01", Config(lr=1e-5)),
        ("kwargs={month: 2021_03, dice: 3d6}", Config(kwargs={"month": "2021_03", "dice": "3d6"})),
        ("model.dims=[3,4,5]", Config(Model(dims=(3, 4, 5)))),
        ("model.dims.0=5", Config(Model(dims=(5, 2)))),
        ("other={heads: 4}", Config(other=Model(dim=4, heads=4))),
        ("size=32", Config(size=32)),
        ("size=[32, 48]", Config(size=(32, 48))),
        ("note=null", Config()),
        ("kwargs.rate=1e-3", Config(kwargs={"rate": 0.001})),
        ("kwargs={a: [1, b], id: 007}", Config(kwargs={"a": [1, "b"], "id": "007"})),
        ("other.dim=${model.dim}", Config(other=Model(dim=8))),
    ],
)
def test_overrides(override, expected):
    assert load(override) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dmi=4", "unknown key model.dmi; did you mean model.dim"),
        ("heads=4", "did you mean model.heads"),
        ("lr.x=4", "unknown key lr.x"),
        ("lr", "expected key=value"),
        ("model.dim=2021_03", "model.dim: expected a whole number"),
        ("lr=3d6", "lr: expected a number"),
        ("lr=nan", "lr: expected a number"),
        ("lr=0,5", "write decimals with a point"),
        ("flag=2", "flag: expected true or false"),
        ("model.dim=2.5", "model.dim: expected a whole number"),
        ("model.dim=0", "model.dim: must be at least 1"),
        ("other.dim=3", "other.dim: must divide by heads"),
        ("model.kind=3d", "expected 1d or none"),
        ("size=[1,2,3]", "size: expected"),
        ("model=3", "model is a section"),
        ("model.dims.7=1", "model.dims"),
        ("name=${nowhere}", "name: .*nowhere"),
    ],
)
def test_a_bad_override_gets_one_line(override, message):
    with pytest.raises(UserError, match=message) as caught:
        load(override)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\tdim: 4", "line 2: not valid YAML"),
        ("lr: 1\nlr: 2", "line 2: duplicate key lr"),
        ("- 1", "expected lines of"),
        ("word", "expected lines of"),
        ("lrr: 1", "unknown key lrr"),
        ("lr: fast", "lr: expected a number"),
        ("name: !!python/object/apply:os.getcwd []", "tag"),
        ("kwargs: &a {x: *a}", "past the limit"),
        ("kwargs: " + "[" * 5000, "nested too deeply"),
        (
            "a0: &a0 [1,1,1,1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i},*a{i},*a{i},*a{i}]\n" for i in range(20)),
            "limit",
        ),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(file, text, message):
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        load_config(Config, file(text))


def test_references_cannot_multiply(file):
    lines = "".join(f"  k{i + 1}: {f'${{kwargs.k{i}}}' * 9}\n" for i in range(9))
    with pytest.raises(UserError, match="could expand"):
        load_config(Config, file("kwargs:\n  k0: x\n" + lines))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(file, encoding, newline):
    text = "name: café\n\nother:\nmodel:\n  dim: 16  \n".replace("\n", newline)
    assert load_config(Config, file(text, encoding)) == Config(Model(dim=16), name="café")


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ("name: größe\nnote: 5 ".encode() + b"\xb5m", "line 2: the byte 0xB5 is not valid utf-8"),
        (b"\xef\xbb\xbfname: a\n\nnote: \xb5", "line 3: the byte 0xB5"),
        ("lr: 1\nname: a".encode("utf-16")[:-1], "line 2: .* not valid utf-16"),
        (b"name: \x81", "line 1: the byte 0x81 is not valid cp1252"),
    ],
)
def test_bytes_that_fit_no_encoding_are_named_by_line(tmp_path, raw, problem):
    (tmp_path / "c.yaml").write_bytes(raw)
    with pytest.raises(UserError, match=f"c.yaml, {problem}"):
        load_config(Config, tmp_path / "c.yaml")


def test_a_file_copied_from_a_web_page(file):
    assert load_config(Config, file("model:\n\xa0\xa0dim:\xa016\nname: a\xa0b")) == Config(Model(dim=16), name="a\xa0b")


words = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=12) | st.sampled_from(
    ["null", "None", "no", "~", "1e5", "007", "${name}", "\\${name}", "a\\", "???", "[a]"]
)


@given(words, words | st.none(), st.floats(allow_nan=False, allow_infinity=False), st.integers(1, 10**20))
def test_a_saved_config_reloads_equal(tmp_path_factory, name, note, lr, dim):
    config = Config(Model(dim=2 * dim), name=name, note=note, lr=lr, size=(3, 4), kwargs={"a": [name, lr, dim]})
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(Config, path) == config
    assert load_config(Config, to_dict(config)) == config


@given(
    st.sampled_from(["", "model.", "size", "lr", "kwargs.", "model.dims."]), st.text("ad.=[]{}$:,0-\\' ", max_size=12)
)
def test_any_override_loads_or_is_refused(key, text):
    try:
        assert isinstance(load(key + text), Config)
    except UserError as error:
        assert "\n" not in str(error)

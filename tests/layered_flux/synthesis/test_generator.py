import json
import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

import layered_flux as lf
from layered_flux.formats.files import DesignFiles
from layered_flux.synthesis.generator import place


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture
def art(tmp_path):
    """Twelve discs of different reds, in wide clear margins, and a copy of each under another name."""
    (folder := tmp_path / "art").mkdir()
    for index in range(24):
        image = Image.new("RGBA", (200, 150))
        ImageDraw.Draw(image).ellipse((70, 60, 129, 89), (20 * (index % 12), 0, 0, 255))
        image.save(folder / f"red_disc-{index}.PNG")
    (folder / "broken.png").write_bytes(b"not a picture")
    return folder


def test_shards_make_up_the_whole_and_read_back(tmp_path, command, refused):
    keys = "synth.size=40", "synth.text=0.5"
    command("synth", "--out", tmp_path / "whole", "--n", 5, "--sheet", tmp_path / "sheet.png", *keys)
    command("synth", "--out", tmp_path / "parts", "--n", 3, "--start", 2, *keys)
    assert command("synth", "--out", tmp_path / "parts", "--n", 3, *keys)["skipped"] == 1
    assert contents(tmp_path / "whole") == contents(tmp_path / "parts")
    assert len({path.read_bytes() for path in tmp_path.glob("whole/*/whole_image.png")}) == 5
    assert "other settings" in refused("synth", "--out", tmp_path / "whole", "synth.seed=1", *keys)
    assert "not empty" in refused("synth", "--out", tmp_path)
    generator = lf.DesignGenerator(lf.SynthConfig(size=40, text=0.5))
    for source in ("whole", "whole/scaleup_meta.jsonl"):
        got, want = DesignFiles.below(tmp_path / source, "data.source")[3], generator[3]
        assert (got.boxes, got.caption) == (want.boxes, want.caption) and np.array_equal(
            got.merged[..., :3], want.image
        )
    record = json.loads((tmp_path / "whole/sample_000003/metadata.json").read_text())
    assert {"id", "sample_dir", "width", "height", "whole_caption", "base_caption", "layer_count"} < record.keys()


def test_boxes_are_tight_and_captions_name_their_cells(designs):
    cells = np.array(
        [["Top left", "Top", "Top right"], ["Left", "Centre", "Right"], ["Bottom left", "Bottom", "Bottom right"]]
    )
    for design in map(designs.__getitem__, range(20)):
        found = re.findall(r"\. ([\w ]+): ", design.caption)
        for layer, cell in zip(design.layers, found, strict=True):
            assert Image.fromarray(layer.on_canvas(design.size)[..., 3]).getbbox() == layer.box
            x, y = np.digitize(np.add(layer.box[:2], layer.box[2:]) / 96, [0.33, 0.67])
            assert cells[y, x] == cell


def test_a_layer_takes_the_first_free_place_or_else_the_least_covered():
    free = place(np.random.default_rng(0), (10, 10), [(0, 0, 30, 18)], (30, 30), 300, 0)
    assert free[1] >= 18
    assert place(np.random.default_rng(0), (10, 10), [(0, 0, 12, 12), (0, 0, 11, 11)], (12, 12), 300, 0) == (2, 2)


def test_own_art_is_cropped_and_held_out_by_content(art, caplog):
    config = lf.SynthConfig(art=str(art), backgrounds=str(art), photos=str(art), photo=0, sides=(0.5, 0.5))
    train, held = lf.DesignGenerator(config, 64).split(0.3, 10)
    reds = []
    for side in (train, held):
        layers = [layer for index in range(25) for layer in side[index].layers]
        assert {layer.pixels.shape for layer in layers} == {(16, 32, 4)} and layers[0].name.startswith("red disc")
        reds.append({round(layer.pixels[8, 16, 0] / 20) for layer in layers})
    assert not reds[0] & reds[1] and len(reds[0] | reds[1]) == 12 and "broken.png" in caplog.text


def test_designs_are_mixed_anew_with_their_layers_at_their_own_size(designs, tmp_path):
    for index in range(6):
        lf.write_ora(designs[index], tmp_path / f"{index}.ora")
    mixed = lf.DesignGenerator(lf.SynthConfig(designs=str(tmp_path), elements=(0, 0), tries=300), 48)
    owner = {layer.pixels.tobytes(): index for index in range(6) for layer in designs[index].layers}
    borrowed = 0
    for design in map(mixed.__getitem__, range(8)):
        base, *others = (owner[layer.pixels.tobytes()] for layer in design.layers)
        assert np.array_equal(design.background, designs[base].background)
        assert others.count(base) + 1 < len(designs[base].layers)
        borrowed += len(others) - others.count(base)
    assert borrowed > 4

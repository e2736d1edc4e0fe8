import tracemalloc

import numpy as np
import pytest

from tokenizer_train import fid
from trainkeel import UserError
from trainkeel.io import arrays as npz
from trainkeel.vision import DataConfig, open_images


def numbers(scores):
    return [scores[key] for key in ("fid", "precision", "recall", "inception_score")]


def test_every_kind_of_source_gives_the_same_scores(network, a, b, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "CHUNK_BYTES", 11 * a[0].nbytes)
    np.savez(tmp_path / "plain.npz", a)
    np.savez_compressed(tmp_path / "packed.npz", a, np.arange(len(a)))
    np.savez(tmp_path / "planes.npz", a.transpose(0, 3, 1, 2))
    np.savez(tmp_path / "named.npz", images=a)
    expected = pytest.approx(numbers(fid(a, b, features=network)))
    for source in (folder_of("a", a), open_images(a), a / 255, *tmp_path.glob("*.npz")):
        assert numbers(fid(source, b, features=network, batch_size=7)) == expected


def test_a_score_names_its_network_sides_and_counts(network, a, b, folder_of, tmp_path):
    np.savez(tmp_path / "a.npz", a)
    scores = fid(str(tmp_path / "a.npz"), folder_of("b", b), features=network)
    assert scores["features"] == "Pooled"
    assert (scores["samples"]["name"], scores["samples"]["count"]) == (str(tmp_path / "a.npz"), 40)
    assert (scores["reference"]["name"], scores["reference"]["count"]) == (str(tmp_path / "b"), 50)


def test_a_compressed_npz_is_streamed(network, b, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "CHUNK_BYTES", 2**18)
    images = np.zeros((1000, 64, 64, 3), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", images)
    fid(b, b, features=network)  # Imports would count too.
    tracemalloc.start()
    try:
        fid(tmp_path / "a.npz", b, features=network, batch_size=16)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 4
    finally:
        tracemalloc.stop()


def test_grey_and_mixed_modes_count_as_rgb(network, a, b, folder_of, tmp_path):
    grey = a[..., :1]
    rgb = grey.repeat(3, 3)
    np.savez(tmp_path / "grey.npz", grey)
    expected = pytest.approx(numbers(fid(rgb, b, features=network)))
    for source in (grey, tmp_path / "grey.npz", folder_of("mixed", [*grey[:9, ..., 0], *rgb[9:]])):
        assert numbers(fid(source, b, features=network)) == expected


def test_mixed_sizes_take_the_given_size_or_the_other_sides(network, a, b, folder_of):
    wide = np.pad(a[:9], ((0, 0), (0, 0), (3, 3), (0, 0)))
    mixed = folder_of("mixed", [*wide, *a[9:]])
    assert numbers(fid(mixed, b, features=network)) == pytest.approx(numbers(fid(a, b, features=network)))
    assert numbers(fid(b, mixed, features=network)) == pytest.approx(numbers(fid(b, a, features=network)))
    assert fid(mixed, mixed, features=network, image_size=4)["reference"]["image_size"] == [4, 4]
    with pytest.raises(UserError, match=r"mixed: the images differ in size .* set --image-size$"):
        fid(mixed, mixed, features=network)


def test_image_size_crops_an_npz_like_any_other_source(network, a, b, tmp_path):
    np.savez(tmp_path / "a.npz", a)
    small = [open_images(x, DataConfig(image_size=6)) for x in (a, b)]
    scores = fid(tmp_path / "a.npz", b, features=network, image_size=6, batch_size=13)
    assert numbers(scores) == pytest.approx(numbers(fid(*small, features=network)))


def test_sides_of_different_sizes_get_a_warning(network, a, b, caplog):
    fid(a[:, :6, :6], b, features=network)
    assert "6×6" in caplog.text and "8×8" in caplog.text


def test_bad_sources_are_errors_that_name_them(network, a, b, folder_of, tmp_path):
    np.savez(tmp_path / "whole.npz", a)
    raw = (tmp_path / "whole.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(raw[:-300])
    (tmp_path / "flipped.npz").write_bytes(raw[:7000] + bytes([raw[7000] ^ 1]) + raw[7001:])
    np.savez(tmp_path / "one.npz", a[:1])
    np.savez(tmp_path / "none.npz", a[:0])
    np.savez(tmp_path / "floats.npz", a / 127.5 - 1)
    np.savez(tmp_path / "pickled.npz", np.array([{}]))
    np.savez(tmp_path / "four.npz", np.zeros((5, 8, 8, 4), np.uint8))
    (folder_of("broken", a) / "007.png").write_bytes(b"no image")
    folder_of("empty", [])
    files = [f"{name}.npz" for name in ("cut", "flipped", "one", "none", "floats", "pickled", "four", "absent")]
    for name in (*files, "broken", "empty", "nowhere"):
        with pytest.raises(UserError, match=name) as error:
            fid(tmp_path / name, b, features=network)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"device": "abacus"}, "^device=abacus"),
        ({"image_size": 0}, "--image-size"),
    ],
)
def test_bad_options(network, a, b, options, message):
    with pytest.raises(UserError, match=message):
        fid(a, b, features=network, **options)


def test_an_array_in_the_models_range_is_not_taken_for_black_pixels(network, a, b):
    with pytest.raises(UserError, match="to_pixels"):
        fid(a / 127.5 - 1, b, features=network)

"""Single files: as a viewer shows them, and at full precision."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from trainkeel.vision import DataConfig, open_data, open_images, read_image


def png(values, colour_type, size=None):
    """A 16-bit PNG, written from the specification: Pillow cannot write most of them."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("name", ["a.PNG", "ü 猫.bmp", "a.TIFF", "a.webp", "a.ppm", "a.gif"])
def test_lossless_formats(name, put, rng, pixels):
    image = rng.integers(0, 256, (5, 7, 3), np.uint8)
    path = put(name, image, lossless=True)
    np.testing.assert_array_equal(read_image(path), image)
    np.testing.assert_array_equal(pixels(open_images(path.parent))[0], image)
    np.testing.assert_array_equal(pixels(open_images(path))[0], image)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(name, orientation, put, rng, pixels):
    image = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8))
    expected = Image.open(put(f"plain/{name}", image)).convert("RGB")
    exif = expected.getexif()
    exif.clear()
    exif[274] = orientation
    path = put(name, image, exif=exif.tobytes())
    expected = np.asarray(ImageOps.exif_transpose(expected))
    np.testing.assert_array_equal(read_image(path), expected)
    np.testing.assert_array_equal(pixels(open_images(path))[0], expected)


def test_transparency_is_on_white(put):
    palette = Image.new("P", (1, 1), 1)
    palette.putpalette([9, 9, 9, 200, 0, 0])
    cases = [
        (put("a.png", Image.new("RGBA", (1, 1), (255, 0, 0, 51))), [255, 204, 204]),
        (put("a.tif", Image.new("RGBA", (1, 1), (255, 0, 0, 51))), [255, 204, 204]),
        (put("b.png", Image.new("LA", (1, 1), (0, 51))), [204] * 3),
        (put("c.png", palette), [200, 0, 0]),
        (put("c.tif", palette), [200, 0, 0]),
        (put("d.png", palette, transparency=1), [255] * 3),
        (put("e.png", Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3)), [255] * 3),
        (put("f.png", png(np.array([[[0, 13107]]]), 4)), [204] * 3),
        (put("g.png", png(np.array([[[65535, 0, 0, 13107]]]), 6)), [255, 204, 204]),
        (put("h.png", np.array([[700]], np.uint16), transparency=700), [255] * 3),
    ]
    assert [read_image(path)[0, 0].tolist() for path, _ in cases] == [expected for _, expected in cases]


def test_cmyk_bilevel_deep_and_animated(put, tmp_path):
    for name in ("a.jpg", "a.tif"):
        assert read_image(put(name, Image.new("CMYK", (8, 8), (255, 0, 0, 0))))[0, 0].tolist() == [0, 255, 255]
    assert read_image(put("b.png", np.array([[True, False]])))[0, :, 0].tolist() == [255, 0]
    for name in ("c.png", "c.tif"):
        assert read_image(put(name, np.array([[0, 25700, 65535]], np.uint16)))[0, :, 0].tolist() == [0, 100, 255]
    assert read_image(put("d.tif", np.array([[0, 0.2]], np.float32)))[0, :, 0].tolist() == [0, 51]
    for name in ("e.gif", "e.tif"):
        path = put(name, 10, save_all=True, append_images=[Image.new("L", (4, 4), 200)])
        assert (read_image(path) == 10).all()
    planes = np.arange(1, 6, dtype=np.uint16)[:, None, None] * np.full((6, 6), 257, np.uint16)
    tifffile.imwrite(tmp_path / "z.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    assert (read_image(tmp_path / "z.tif") == 1).all()


def test_icc_profile_is_applied(put):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = Image.new("RGB", (1, 1), (200, 0, 0))
    assert read_image(put("a.png", red, icc_profile=swapped))[0, 0] == pytest.approx([0, 0, 200], abs=1)
    assert read_image(put("b.png", red, icc_profile=b"damaged"))[0, 0].tolist() == [200, 0, 0]


def test_bad_files_are_named(put, rng, tmp_path, refused):
    whole = put("whole.jpg", rng.integers(0, 256, (64, 64, 3), np.uint8)).read_bytes()
    refused("cut.jpg.*truncated", read_image, put("cut.jpg", whole[: len(whole) // 2]))
    refused("text.png.*damaged", read_image, put("text.png", "<html>"))
    refused("empty.tif", read_image, put("empty.tif", b"II*\0"))
    refused("absent.png.*No such file", read_image, tmp_path / "absent.png")
    refused("huge.png.*limit", read_image, put("huge.png", png(np.zeros((1, 1)), 0, size=(10**5, 10**5))))
    refused("object.npy.*pickled", read_image, put("object.npy", np.array([[{}]])))


WRITERS = {
    "grey png": (1, "png", lambda path, x: path.write_bytes(png(x, 0))),
    "colour png": (3, "png", lambda path, x: path.write_bytes(png(x, 2))),
    "grey tiff": (1, "tif", lambda path, x: tifffile.imwrite(path, x[..., 0], byteorder=">")),
    "lzw tiff": (1, "tif", lambda path, x: Image.fromarray(x[..., 0]).save(path, compression="tiff_lzw")),
    "four samples": (4, "tif", lambda path, x: tifffile.imwrite(path, x, photometric="rgb")),
    "imagej": (2, "tif", lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), imagej=True)),
    "float hwc": (5, "tif", lambda path, x: tifffile.imwrite(path, x.astype(np.float32), compression="zlib")),
    "float chw": (5, "tif", lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1).astype(float))),
    "npy hwc": (6, "npy", lambda path, x: np.save(path, x)),
    "npy chw": (2, "npy", lambda path, x: np.save(path, x.transpose(2, 0, 1).astype(np.int32))),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_scientific_files_keep_every_level(kind, tmp_path, rng, pixels):
    channels, extension, write = WRITERS[kind]
    values = rng.integers(300, 60000, (2, 18, 20, channels), np.uint16)
    for index, image in enumerate(values):
        write(tmp_path / f"{index}.{extension}", image)
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0))
    assert data.config.intensity_range == (values.min(), values.max()) and data.config.channels == channels
    np.testing.assert_allclose(pixels(data.train), values, atol=0.01)
    np.testing.assert_allclose(pixels(open_images(tmp_path / f"1.{extension}", data.config)), values[1:], atol=0.01)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((6, 8, 9), {}), ((6, 2, 8, 8), {}), ((6, 2, 8, 9), {"imagej": True, "metadata": {"axes": "TCYX"}})],
)
def test_a_tiff_stack_is_a_source(shape, options, tmp_path, rng, pixels, refused):
    values = rng.normal(size=shape).astype(np.float32)
    tifffile.imwrite(tmp_path / "stack.tif", values, **options)
    expected = values[..., None] if len(shape) == 3 else values.transpose(0, 2, 3, 1)
    np.testing.assert_allclose(pixels(open_images(tmp_path / "stack.tif")), expected, atol=1e-6)
    if len(shape) == 4:
        refused("stack.tif is a stack", open_images, tmp_path)


@pytest.mark.parametrize("crop", ["center", "random", "none"])
def test_resizing_keeps_differences_far_below_one_eight_bit_level(crop, put, tmp_path, pixels):
    for index in range(3):
        put(f"{index}.npy", np.full((40, 50, 2), 30000 + index, np.uint16))
    config = DataConfig(source=str(tmp_path), eval_fraction=0, image_size=8, intensity_range=(0, 65535), crop=crop)
    values = pixels(open_data(config).train, np.arange(3, dtype=np.uint64))
    np.testing.assert_allclose(values[:, 3, 3, 1], [30000, 30001, 30002], atol=0.01)


def test_a_stray_deep_image_is_scaled_like_a_photo(put, tmp_path, pixels, refused):
    put("a.png", 200)
    deep = put("b.png", np.full((4, 4), 100 * 257, np.uint16))
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0))
    assert pixels(data.train)[:, 0, 0, 0].tolist() == [200, 100]
    assert (pixels(open_images(deep, data.config)) == 100).all()
    put("c.png", np.full((4, 4), 900, np.uint16))
    refused("a.png has 8 bits", open_images, tmp_path)


def test_the_range_comes_from_training_images_and_is_reused(rng, pixels, caplog):
    values = rng.uniform(1e9, 1e9 + 1, (40, 4, 4))
    held = open_data(DataConfig(), values).validation
    row = int(held.item_name(0).partition("[")[2][:-1])
    values[row] = 2e9
    data = open_data(DataConfig(), values)
    assert data.config.intensity_range[1] < 1e9 + 1
    assert (data.validation.load_batch([0])["images"] == 1).all()
    np.testing.assert_allclose(pixels(open_images(values[:1] * 0 + 1e9 + 0.5, data.config)), 1e9 + 0.5, 0, 1e-6)
    caplog.clear()
    open_images(values / 1e9, data.config)
    assert "far from data.intensity_range" in caplog.text


def test_bad_scientific_data(put, tmp_path, refused):
    put("a.npy", np.ones((8, 8, 3), np.float32))
    put("b.npy", np.ones((8, 8), np.float32))
    refused(r"b.npy has 1 channel\(s\), but .*a.npy has 3", open_images, tmp_path)
    put("b.npy", np.full((8, 8, 3), np.nan))
    refused("b.npy holds NaN", open_images, tmp_path)
    refused("a.npy has 3 .*data.channels=2", open_images, tmp_path / "a.npy", DataConfig(channels=2))
    for row in range(4):  # On either side of the split.
        values = np.ones((4, 8, 8))
        values[row, 1, 1] = np.inf
        refused(rf"\[{row}\] holds NaN or infinity", open_data, DataConfig(), values)

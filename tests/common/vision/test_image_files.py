"""Single files: as a viewer shows them, and at full precision."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from trainkeel.vision import DataConfig, open_data, open_images, read_image


def png(values, colour_type, size=None, transparent=None):
    """A 16-bit PNG, written from the specification: Pillow cannot write most of them."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    key = b"" if transparent is None else chunk(b"tRNS", struct.pack(">HHH", *transparent))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + key + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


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
        (put("i.png", png(np.array([[[1, 2, 3]]]), 2, transparent=(1, 2, 3))), [255] * 3),
        (put("j.png", png(np.array([[[257, 2, 3]]]), 2, transparent=(1, 2, 3))), [1, 0, 0]),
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
    deep = png(rng.integers(0, 65536, (64, 64, 3)), 2)
    refused("cut.png cannot be read", read_image, put("cut.png", deep[: len(deep) // 2]))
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
    "lzw colour": (3, "tif", lambda path, x: tifffile.imwrite(path, x, photometric="rgb", compression="lzw")),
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


def linear_profile():
    """The built-in sRGB profile under another name, with its three curves set to gamma 1."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for index in range(struct.unpack_from(">I", profile, 128)[0]):
        tag, start, _ = struct.unpack_from(">4sII", profile, 132 + 12 * index)
        if tag.endswith(b"TRC"):
            profile[start : start + 14] = b"curv" + bytes(4) + struct.pack(">IH", 1, 256)
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "lRGB".encode("utf-16-be"))


@pytest.mark.parametrize("kind", ["tiff", "planar tiff", "stack", "png"])
def test_a_sixteen_bit_profile_is_applied_between_the_eight_bit_levels(kind, tmp_path, rng, pixels):
    values, profile = rng.integers(3000, 65536, (2, 6, 7, 3), np.uint16), linear_profile()
    path = tmp_path / ("a.png" if kind == "png" else "a.tif")
    if kind == "png":
        body = b"iCCP" + b"linear\0\0" + zlib.compress(profile)
        chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        path.write_bytes(png(values[0], 2)[:33] + chunk + png(values[0], 2)[33:])
    else:
        stored = {"tiff": values[0], "planar tiff": values[0].transpose(2, 0, 1), "stack": values}[kind]
        tifffile.imwrite(path, stored, photometric="rgb", iccprofile=profile)
    expected = 1.055 * (values / 65535) ** (1 / 2.4) - 0.055  # The curve of sRGB.
    found = pixels(open_images(path, DataConfig(intensity_range=(0, 65535))))
    np.testing.assert_allclose(found / 257, 255 * expected[: 1 + (kind == "stack")], atol=0.6)
    assert (found.round() % 257 != 0).mean() > 0.5  # 8 bits would leave only multiples of 257.
    np.testing.assert_allclose(read_image(path), 255 * expected[0], atol=1.1)


def test_what_cannot_be_read_of_a_file_is_named(put, tmp_path, caplog):
    for name in ("a.gif", "b.tif", "c.png"):
        put(f"frames/{name}", 10, save_all=True, append_images=[Image.new("L", (4, 4), 200)])
    put("frames/d.png", 10)
    put("frames/e.ppm", b"P6 4 4 65535 " + bytes(96))
    put("frames/f.ppm", np.zeros((4, 4, 3), np.uint8))
    assert len(open_images(tmp_path / "frames")) == 6
    assert f"in 3 file(s) such as {tmp_path}/frames/a.gif, only the first of several frames" in caplog.text
    assert f"in 1 file(s) such as {tmp_path}/frames/e.ppm, only 8 of the stored bits" in caplog.text


@pytest.mark.parametrize("kind", ["appended", "positions"])
def test_every_series_of_a_tiff_is_read(kind, tmp_path, rng, pixels, caplog):
    values, path = rng.integers(0, 4096, (12, 8, 9), np.uint16), tmp_path / "a.tif"
    with tifffile.TiffWriter(path, ome=kind == "positions") as file:
        for part in values if kind == "appended" else values.reshape(2, 6, 8, 9):
            file.write(part, metadata={"axes": "TYX"[-part.ndim :]})
    np.testing.assert_allclose(pixels(open_images(path))[..., 0], values, atol=0.01)
    if kind == "appended":
        assert len(open_images(tmp_path)) == 1 and "only the first of several frames" in caplog.text


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK"])
def test_the_pages_of_a_scanned_document_may_differ_in_size(mode, put, pixels):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 0, 0)]
    first, *others = (Image.new("RGB", (8 + (i > 2), 8), colour).convert(mode) for i, colour in enumerate(colours))
    images = open_images(put("a.tif", first, save_all=True, append_images=others), DataConfig(image_size=8))
    np.testing.assert_array_equal(pixels(images)[:, 0, 0], colours)


def test_a_thumbnail_is_not_the_image(tmp_path, rng, pixels, caplog):
    image = rng.integers(0, 256, (16, 16, 3), np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(image[::3, ::3], subfiletype=1, metadata=None)
        file.write(image, metadata=None)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), image)
    np.testing.assert_array_equal(pixels(open_images(tmp_path / "a.tif")), image[None])
    assert not caplog.text


def test_an_ome_set_of_files_gives_no_blank_planes(tmp_path, pixels, refused):
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1"><UUID FileName="{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in range(3)
    )
    sizes = 'DimensionOrder="XYCZT" Type="uint16" SizeX="8" SizeY="8" SizeC="1" SizeZ="1" SizeT="3"'
    for t in range(3):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{t}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{t}.ome.tif", np.full((8, 8), t + 1, np.uint16), description=xml, metadata=None)
    for source in (tmp_path, tmp_path / "1.ome.tif"):
        assert pixels(open_images(source))[:, 0, 0, 0].tolist() == [1, 2, 3]
    (tmp_path / "2.ome.tif").unlink()
    refused("1.ome.tif lacks 1 of the planes", open_images, tmp_path / "1.ome.tif")

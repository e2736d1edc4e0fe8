"""Arrays, IDX files, the built-in sets and a caller's own objects."""

import gzip
import hashlib
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from trainkeel.vision import DataConfig, open_data, open_images
from trainkeel.vision.sources import arrays, fashion


def idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()


@pytest.fixture
def colour(rng):
    return rng.integers(0, 256, (4, 6, 7, 3), np.uint8)


def test_layouts(colour, put, pixels, refused):
    for stored in (colour, colour.transpose(0, 3, 1, 2), np.asfortranarray(colour)):
        np.testing.assert_array_equal(pixels(open_images(put("a.npy", stored))), colour)
    np.testing.assert_array_equal(pixels(open_images(colour[..., 0])), colour[..., :1])
    unclear = np.zeros((2, 20, 30, 40), np.uint8)
    refused("set data.channels to 20 or 40", open_images, unclear)
    assert open_images(unclear, DataConfig(channels=40)).shape == (40, 20, 30)
    refused("shape", open_images, np.zeros((5, 784)))
    refused("holds no images", open_images, np.zeros((0, 4, 4)))
    refused("complex", open_images, np.zeros((2, 4, 4), complex))
    refused("b.npy is cut short", open_images, put("b.npy", put("a.npy", colour).read_bytes()[:-1]))


def test_channels_are_converted(colour, pixels):
    luma = np.stack([Image.fromarray(image).convert("L") for image in colour])
    np.testing.assert_allclose(pixels(open_images(colour, DataConfig(channels=1)))[..., 0], luma, atol=1)
    np.testing.assert_array_equal(pixels(open_images(luma, DataConfig(channels=3))), np.stack([luma] * 3, -1))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, colour, tmp_path, pixels, refused, monkeypatch):
    monkeypatch.setattr(arrays, "MAPPED_BYTES", 0)
    path = tmp_path / "a.npz"
    save(path, colour, np.eye(3)[[2, 0, 1, 0]])
    images = open_images(path)
    assert images.labels.tolist() == [2, 0, 1, 0]
    np.testing.assert_array_equal(pixels(images), colour)
    save(path, x_train=colour[:3], y_train=["b", "a", "b"], x_test=colour[3:], y_test=[["b"]])
    data = open_data(DataConfig(source=str(path)))
    assert data.classes == ("a", "b") and data.test.labels.tolist() == [1]
    np.testing.assert_array_equal(pixels(data.test), colour[3:])
    for content, message in [
        ({"images": colour, "labels": [0, 1]}, "4 images, but labels"),
        ({"images": colour, "labels": np.array([0, 1, 2, None])}, "pickled"),
        ({"mu": colour, "sigma": colour}, "it holds mu, sigma"),
    ]:
        save(path, **content)
        refused(message, open_images, path)


def test_large_arrays_are_mapped_or_refused(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(arrays, "MAPPED_BYTES", 1000)
    monkeypatch.setattr("trainkeel.io.arrays.MAX_ARRAY_BYTES", 1000)
    values = np.zeros((10, 100, 100), np.uint8)
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "a.npz", values)
    assert all(len(pickle.dumps(open_images(tmp_path / name))) < 5000 for name in ("a.npy", "a.npz"))
    np.savez_compressed(tmp_path / "b.npz", values)
    refused("limit.*save it uncompressed", open_images, tmp_path / "b.npz")


def test_idx(colour, put, tmp_path, pixels, refused):
    values = colour[..., 0]
    train = put("train-images-idx3-ubyte", idx(values[:3]))
    put("train-images-idx3-ubyte.gz", gzip.compress(idx(values[:3])))
    put("train-labels-idx1-ubyte.gz", gzip.compress(idx(np.array([1, 0, 2]))))
    put("t10k-images.idx3-ubyte.gz", gzip.compress(idx(values[3:])))
    put("t10k-labels.idx1-ubyte", idx(np.array([1])))
    data = open_data(DataConfig(source=str(tmp_path), eval_fraction=0))
    assert data.train.labels.tolist() == open_images(train).labels.tolist() == [1, 0, 2]
    assert data.test.labels.tolist() == [1] and data.test.classes == ("0", "1", "2")
    np.testing.assert_array_equal(np.concatenate([pixels(data.train), pixels(data.test)])[..., 0], values)
    refused("cut short", open_images, put("a-idx3-ubyte", idx(values)[:-1]))
    refused("limit", open_images, put("b-idx3-ubyte.gz", gzip.compress(b"\0\0\x08\x03" + b"\x7f" * 12)))
    refused("several IDX data sets", open_images, tmp_path)


def test_sample(pixels):
    train, test = open_images("sample:train"), open_images("sample:test")
    assert np.bincount(train.labels).tolist() == [400] * 10 and np.bincount(test.labels).tolist() == [100] * 10
    # The first image of both published splits is an ankle boot, with these sums of pixels.
    assert [images.classes[images.labels[0]] for images in (train, test)] == ["Ankle boot"] * 2
    assert [pixels(images)[0].sum() for images in (train, test)] == [76247, 33456]
    data = open_data(DataConfig())
    assert (len(data.train) + len(data.validation), data.test.name) == (4000, "sample:test")
    assert data.config == DataConfig(image_size=28, channels=1, intensity_range=(0, 255), workers=0)


def test_fashion_mnist_download(colour, put, tmp_path, monkeypatch, refused):
    content = {name: idx(colour[..., 0] if "images" in name else np.array([9, 0, 1, 2])) for name in fashion.FILES}
    monkeypatch.setattr(fashion, "FILES", {name: hashlib.sha256(raw).hexdigest() for name, raw in content.items()})
    monkeypatch.setattr(fashion, "DEBIAN", tmp_path / "absent")
    monkeypatch.setattr(fashion, "URL", (tmp_path / "site").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = next(iter(content))
    refused("cannot download.*data.source=sample", open_images, "fashion-mnist")
    put(f"site/{first}", gzip.compress(b"other"))
    refused("wrong checksum", open_images, "fashion-mnist")
    assert not (tmp_path / "cache").exists()
    served = [put(f"site/{name}", gzip.compress(raw)) for name, raw in content.items()]
    put(f"cache/trainkeel/fashion-mnist/{first}", "damaged")
    assert open_images("fashion-mnist").labels.tolist() == [9, 0, 1, 2]
    for path in served:
        path.unlink()
    images = open_images("fashion-mnist:test")
    assert (images.name, images.classes[9]) == ("fashion-mnist:test", "Ankle boot")


class Tensor:
    """What is used of a torch tensor."""

    def __init__(self, values):
        self.values, self.shape, self.ndim, self.dtype = values, values.shape, values.ndim, values.dtype

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.values


def test_python_objects(colour, pixels, refused):
    labels = [1, 0, 1, 2]
    pictures = [Image.fromarray(image) for image in colour]
    tensors = [Tensor(image.transpose(2, 0, 1) / 255) for image in colour]
    for source in (
        (colour, labels),
        (Tensor(colour.transpose(0, 3, 1, 2)), Tensor(np.array(labels))),
        (pictures, labels),
        list(zip(tensors, np.array(labels), strict=True)),
        [{"image": image, "label": label} for image, label in zip(pictures, labels, strict=True)],
    ):
        images = open_images(source, DataConfig(intensity_range=(0, 255)))
        assert images.labels.tolist() == labels
        np.testing.assert_array_equal(pixels(images), colour)
    for two in (pictures[:2], tuple(colour[:2]), tensors[:2]):
        assert open_images(two).labels is None
    refused("got generator", open_images, (image for image in colour))
    refused("pass it again, or set data.source", open_data, open_data(DataConfig(), colour).config)


def test_a_dataset_that_augments_keeps_doing_so_and_keeps_its_fingerprint(rng):
    class Noise:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return rng.integers(0, 256, (4, 4), np.uint8)

    data = open_data(DataConfig(), Noise())
    assert data.fingerprint == open_data(DataConfig(), Noise()).fingerprint
    assert (data.train.load_batch([0])["images"] != data.train.load_batch([0])["images"]).any()


def test_factory(put, tmp_path, monkeypatch, pixels, refused):
    put("flat_images.py", "import numpy\ndef make(level): return numpy.full((3, 4, 4), level, 'u1')")
    monkeypatch.syspath_prepend(tmp_path)
    assert (pixels(open_data(DataConfig(source="flat_images:make", source_kwargs={"level": 7})).train) == 7).all()
    refused("data.source=flat_images:make.*level", open_data, DataConfig(source="flat_images:make"))


def test_the_config_imports_nothing_heavy():
    code = "import sys; from trainkeel.vision import DataConfig; print({'numpy', 'PIL', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

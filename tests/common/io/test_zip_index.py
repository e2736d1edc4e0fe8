"""Members of a zip are read by their positions, as zipfile reads them by their names."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from trainkeel.io.zip_index import ZipIndex
from trainkeel.vision.sources.folders import ZipStore

CONTENT = bytes(range(256)) * 300


def index_of(path):
    with zipfile.ZipFile(path) as archive:
        return ZipIndex(path, archive, archive.infolist())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_members_are_read_and_sought_in_every_compression(tmp_path, method):
    path = tmp_path / "a.zip"
    path.write_bytes(b"A self-extracting archive begins with a program.")
    with zipfile.ZipFile(path, "a", method) as archive:
        archive.writestr("empty", b"")
        with archive.open("größe", "w", force_zip64=True) as member:  # Only its local header has an extra field.
            member.write(CONTENT)
    index = index_of(path)
    with index.open(0) as empty, index.open(1) as member:
        assert (empty.read(), member.read()) == (b"", CONTENT)
        member.seek(1000)
        assert member.read(5) == CONTENT[1000:1005]


@pytest.mark.parametrize(
    ("marker", "offset", "cause"),
    [(b"PK\3\4", 0, "damaged"), (b"PK\3\4", 99, "CRC"), (b"PK\1\2", 8, "encrypted"), (b"PK\1\2", 20, "overlaps")],
)
def test_a_damaged_member_is_refused(tmp_path, marker, offset, cause):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", CONTENT)
        archive.writestr("b", CONTENT)
    data = bytearray(path.read_bytes())
    data[data.index(marker) + offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(zipfile.BadZipFile, match=cause), index_of(path).open(0) as member:
        member.read()


def test_a_worker_reads_images_without_parsing_the_directory(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for value in (2, 0, 1):
            Image.new("L", (4, 4), value).save(file := io.BytesIO(), "png")
            archive.writestr(f"{value}.png", file.getvalue())
    sent = pickle.dumps(ZipStore(tmp_path / "a.zip", "", 1))
    monkeypatch.delattr(zipfile.ZipFile, "_RealGetContents")
    assert [np.unique(pickle.loads(sent).read(row)).item() for row in range(3)] == [0, 1, 2]

"""A TensorBoard event file, written without torch or TensorFlow, that can be cut back to a step."""

import hashlib
import io
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainkeel.io.ownership import EVENTS
from trainkeel.logs.media import Histogram, Image, Video

HEADER, FOOTER = 12, 4  # A record is its length, a checksum, the event, and another checksum.


class EventFile:
    """A folder's single event file, opened for appending."""

    def __init__(self, folder: Path, step: int | None) -> None:
        """Keep the events up to `step`, or all of them for None. The file is cut, as viewers ignore purge markers."""
        self.dropped_images: list[tuple[str, int, str]] = []  # The tag, step and SHA-256 of each cut image.
        folder.mkdir(parents=True, exist_ok=True)
        self.file = (folder / Path(EVENTS).name).open("a+b")
        keep, cut = 0, step == 0
        for event, end in self._read():
            cut = cut or (step is not None and event.step > step)
            if not cut:
                keep = end
                continue
            images = (value for value in event.summary.value if value.HasField("image"))
            self.dropped_images += [(x.tag, event.step, _digest(x.image.encoded_image_string)) for x in images]
        self.file.truncate(keep)
        self._records = RecordWriter(self.file)
        if not keep:
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def _read(self) -> Iterator[tuple[Any, int]]:
        """Yield each whole event and the offset of its end; a kill may have torn the last one."""
        size = self.file.seek(0, io.SEEK_END)
        self.file.seek(0)
        while len(header := self.file.read(HEADER)) == HEADER:
            count = struct.unpack_from("<Q", header)[0]
            if self.file.tell() + count + FOOTER > size:
                return
            try:
                event = Event.FromString(self.file.read(count))
            except DecodeError:
                return
            yield event, self.file.seek(FOOTER, io.SEEK_CUR)

    def write(self, step: int, values: dict[str, float | Image | Video | Histogram]) -> None:
        self._append(step, Summary(value=[_summary(name, value) for name, value in values.items()]))

    def write_text(self, step: int, name: str, markdown: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._append(step, text_pb(name, markdown))

    def write_hparams(self, step: int, values: dict[str, bool | float | str]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._append(step, hparams_pb(values))

    def close(self) -> None:
        self.file.close()

    def _append(self, step: int, summary: Summary) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _summary(tag: str, value: float | Image | Video | Histogram) -> Summary.Value:
    if isinstance(value, Image | Video):
        width, height = PIL.Image.open(io.BytesIO(value.data)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=value.data)
        return Summary.Value(tag=tag, image=image)
    if isinstance(value, Histogram):
        x, edges = value.values, value.edges
        moments = {"min": edges[0], "max": edges[-1], "num": len(x), "sum": x.sum(), "sum_squares": x @ x}
        return Summary.Value(tag=tag, histo=HistogramProto(bucket_limit=edges[1:], bucket=value.counts, **moments))
    return Summary.Value(tag=tag, simple_value=value)

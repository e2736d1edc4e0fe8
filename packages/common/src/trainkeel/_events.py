"""A TensorBoard event file, written without torch or TensorFlow, that can be cut back to a step."""

import io
import math
import struct
import time
from pathlib import Path

import PIL.Image
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainkeel.media import Histogram, Image, Video

HEADER, FOOTER = 12, 4  # A record is its length, a checksum, the event, and another checksum.


class EventFile:
    def __init__(self, folder: Path, step: int | None) -> None:
        """Open the folder's one file, keeping its events up to `step` (None: all). Viewers ignore purge markers."""
        folder.mkdir(parents=True, exist_ok=True)
        self.file = (folder / "events.out.tfevents.trainkeel").open("a+b")
        keep = 0 if step == 0 else self._length_up_to(math.inf if step is None else step)
        self.file.truncate(keep)
        self._records = RecordWriter(self.file)
        if not keep:
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def _length_up_to(self, step: float) -> int:
        size, length = self.file.seek(0, io.SEEK_END), self.file.seek(0)
        while len(header := self.file.read(HEADER)) == HEADER:
            count = struct.unpack_from("<Q", header)[0]
            try:
                if self.file.tell() + count + FOOTER > size or Event.FromString(self.file.read(count)).step > step:
                    break
            except DecodeError:
                break
            length = self.file.seek(FOOTER, io.SEEK_CUR)
        return length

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

"""Writing frames to a video file."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, atomic_file, check_output

MIN_SIDE = 256  # Smaller frames are enlarged, pixel by pixel.
MAX_GIF_PIXELS = 2**30  # Its frames wait in memory.
Write = Callable[[NDArray[Any]], None]


def check_video(path: PathLike, inputs: Iterable[object] = ()) -> Path:
    path = check_output(path, ".gif", ".mp4", inputs=inputs)
    if path.suffix.lower() == ".mp4":
        import_extra("imageio_ffmpeg", "rl-tools", "video")
    return path


def frame_pixels(frame: NDArray[Any], size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """RGB [H, W, 3], resized to the height and width in `size`. Of a stack of grey frames it shows the last."""
    frame = frame[..., :3] if frame.shape[2:] in ((3,), (4,)) else frame.reshape(*frame.shape[:2], -1)[..., -1]
    if frame.dtype != np.uint8:
        frame = (frame * 255 if frame.dtype.kind == "f" and frame.max() <= 1 else frame).clip(0, 255).astype(np.uint8)
    picture = PIL.Image.fromarray(frame).convert("RGB")
    return np.asarray(picture if size is None else picture.resize((size[1], size[0]), PIL.Image.Resampling.BILINEAR))


def _picture(frame: NDArray[Any]) -> PIL.Image.Image:
    zoom = max(1, MIN_SIDE // min(frame.shape[:2]))
    return PIL.Image.fromarray(frame_pixels(frame).repeat(zoom, 0).repeat(zoom, 1))


@contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Write]:
    """A function that takes frames [H, W, C]. The file appears when the block ends without an error."""
    with (_gif if path.suffix.lower() == ".gif" else _mp4)(path, fps) as write:
        yield lambda frame: write(_picture(frame))


@contextmanager
def _gif(path: Path, fps: float) -> Iterator[Callable[[PIL.Image.Image], None]]:
    frames: list[PIL.Image.Image] = []

    def write(picture: PIL.Image.Image) -> None:
        if len(frames) * picture.width * picture.height > MAX_GIF_PIXELS:
            raise UserError(f"{path} would pass the limit of {MAX_GIF_PIXELS:,} pixels for a GIF; write an .mp4")
        frames.append(picture.quantize(method=PIL.Image.Quantize.FASTOCTREE))

    yield write
    with atomic_file(path) as file:  # Browsers slow down what is faster than 50 frames a second.
        frames[0].save(file, "gif", save_all=True, append_images=frames[1:], duration=max(20, 1000 / fps), loop=0)


@contextmanager
def _mp4(path: Path, fps: float) -> Iterator[Callable[[PIL.Image.Image], None]]:
    ffmpeg = import_extra("imageio_ffmpeg", "rl-tools", "video")

    def encode(temporary: Path) -> Any:
        picture = yield
        options = {"fps": fps, "macro_block_size": 2, "output_params": ["-f", "mp4"]}
        with closing(ffmpeg.write_frames(str(temporary), picture.size, **options)) as stream:
            stream.send(None)
            while True:
                stream.send(picture.tobytes())
                picture = yield

    with tempfile.TemporaryDirectory() as folder:  # ffmpeg seeks in its file, and `path` may be a pipe.
        with closing(encode(temporary := Path(folder, "video.mp4"))) as encoder:
            next(encoder)
            yield encoder.send
        with temporary.open("rb") as source, atomic_file(path) as file:
            shutil.copyfileobj(source, file)

"""Getting frames from an environment, and writing them to a video file."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from rl_tools.envs.pool import Pool
from rl_tools.envs.task import Row
from rl_tools.models.agent import Agent
from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, atomic_file, check_output

log = logging.getLogger(__name__)
MIN_SIDE = 256  # Smaller frames are enlarged by repeating pixels.
MAX_GIF_PIXELS = 2**30  # A GIF's frames stay in memory until it is written.


class Camera:
    """Films what environment 0 renders or, if it renders nothing, what the agent sees."""

    def __init__(self, agent: Agent, pool: Pool) -> None:
        self._pool, self._warned = pool, False
        self._images = [x.name for x in agent.observations.inputs if x.is_pixels]

    def frame(self, row: Row) -> NDArray[Any]:
        rendered = self._pool.call({0: ("frame",)})[0]
        if rendered is None and not self._images:
            raise UserError(f"env.id={self._pool.config.id} has no render_mode rgb_array or camera: nothing to film")
        frame = np.asarray(row[self._images[0]] if rendered is None else rendered)
        if not self._warned and frame.dtype != np.uint8 and not (frame.min() >= 0 and frame.max() <= 255):
            self._warned = True
            log.warning("render() gives values from %g to %g, which are clipped to 0...255", frame.min(), frame.max())
        return frame


def check_video(path: PathLike, inputs: Iterable[object] = ()) -> Path:
    """Check that a video can be written to `path`, before any episode is played."""
    path = check_output(path, ".gif", ".mp4", inputs=inputs)
    if path.suffix.lower() == ".mp4":
        import_extra("imageio_ffmpeg", "rl-tools", "video")
    return path


def frame_pixels(frame: NDArray[Any], size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """Convert a frame to RGB [H, W, 3], resized to `size` (height, width). A stack of grey frames gives its last."""
    frame = frame[..., :3] if frame.shape[2:] in ((3,), (4,)) else frame.reshape(*frame.shape[:2], -1)[..., -1]
    if frame.dtype != np.uint8:
        frame = (frame * 255 if frame.dtype.kind == "f" and frame.max() <= 1 else frame).clip(0, 255).astype(np.uint8)
    picture = PIL.Image.fromarray(frame).convert("RGB")
    return np.asarray(picture if size is None else picture.resize((size[1], size[0]), PIL.Image.Resampling.BILINEAR))


def enlarged(frame: NDArray[Any]) -> PIL.Image.Image:
    """Convert a frame to an RGB picture that is large enough to watch."""
    zoom = max(1, MIN_SIDE // min(frame.shape[:2]))
    return PIL.Image.fromarray(frame_pixels(frame).repeat(zoom, 0).repeat(zoom, 1))


def video_writer(path: Path, fps: float) -> AbstractContextManager[Callable[[PIL.Image.Image], None]]:
    """Return a context that gives a function to add a picture. The file appears if the block ends without an error."""
    return _gif(path, fps) if path.suffix.lower() == ".gif" else _mp4(path, fps)


@contextmanager
def _gif(path: Path, fps: float) -> Iterator[Callable[[PIL.Image.Image], None]]:
    frames: list[PIL.Image.Image] = []

    def write(picture: PIL.Image.Image) -> None:
        if len(frames) * picture.width * picture.height > MAX_GIF_PIXELS:
            raise UserError(f"{path} would pass the limit of {MAX_GIF_PIXELS:,} pixels for a GIF; write an .mp4")
        frames.append(picture.quantize(method=PIL.Image.Quantize.FASTOCTREE))

    yield write
    with atomic_file(path) as file:  # Browsers slow down a GIF with more than 50 frames a second.
        frames[0].save(file, "gif", save_all=True, append_images=frames[1:], duration=max(20, 1000 / fps), loop=0)


@contextmanager
def _mp4(path: Path, fps: float) -> Iterator[Callable[[PIL.Image.Image], None]]:
    ffmpeg = import_extra("imageio_ffmpeg", "rl-tools", "video")
    options = {"fps": fps, "macro_block_size": 2, "output_params": ["-f", "mp4"]}
    stream: Any = None

    def write(picture: PIL.Image.Image) -> None:
        nonlocal stream
        if stream is None:  # ffmpeg needs the size of the frames before it starts.
            stream = stack.enter_context(closing(ffmpeg.write_frames(str(temporary), picture.size, **options)))
            stream.send(None)
        stream.send(picture.tobytes())

    with tempfile.TemporaryDirectory() as folder:  # ffmpeg seeks in its file, and `path` may be a pipe.
        temporary = Path(folder, "video.mp4")
        with ExitStack() as stack:
            yield write
        with temporary.open("rb") as source, atomic_file(path) as file:
            shutil.copyfileobj(source, file)

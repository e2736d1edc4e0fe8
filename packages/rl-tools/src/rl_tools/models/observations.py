"""Turning an environment's observations into the named arrays that the networks take and the replay stores."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import PIL.Image
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rl_tools.models.config import ModelConfig, Scales
from rl_tools.spaces.trees import SUPPORTED, Route, choices, leaves, pick, pick_numbers
from trainkeel.errors import UserError

MIN_SIDE = 16  # A grid with a shorter side is treated as a vector.
MAX_VECTOR = 2**16  # The most entries that a vector observation may have.
FLAGS = ("is_first", "is_last", "is_terminal")
LOSS_NAMES = [field.name for field in dataclasses.fields(Scales)]
# Batches, losses and predictions use these names, so an observation with one of them gets a prefix.
RESERVED = {"action", "continue", "episode", "total", "stoch", "deter", *LOSS_NAMES}


@dataclass(frozen=True)
class Input:
    """One leaf of the observation space, as the networks see it: an image [H, W, C] or a vector."""

    name: str
    route: Route
    shape: tuple[int, ...]
    dtype: str
    space: Space[Any] = dataclasses.field(compare=False)
    height_axis: int = 0  # For an image, the axis of the space that is its height.

    @property
    def key(self) -> str:
        """The name that the config's patterns match, and that messages show."""
        return "/".join(map(str, self.route)) or self.name

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_pixels(self) -> bool:
        return self.is_image and self.dtype == "uint8"

    @property
    def is_measurement(self) -> bool:
        """Whether the entries are quantities in some unit, and not flags or one-hot classes."""
        return isinstance(self.space, spaces.Box) and self.space.dtype != np.bool_

    def convert(self, x: NDArray[Any]) -> NDArray[Any]:
        """Convert values of the space [N, ...] to a new array [N, *shape]."""
        if not isinstance(self.space, spaces.Box | spaces.MultiBinary):
            sizes, firsts = choices(self.space)
            index = self._cast(x.reshape(len(x), -1), "int64") - firsts
            if ((index < 0) | (index >= sizes)).any():
                raise UserError(f"the observation {self.name} is outside its space, {self.space}")
            hot = np.zeros((len(x), sum(sizes)), np.uint8)
            np.put_along_axis(hot, index + np.cumsum([0, *sizes[:-1]]), 1, 1)
            return hot
        if not self.is_image:
            x = self._cast(x.reshape(len(x), -1), self.dtype)
            if not np.isfinite(x).all():
                raise UserError(f"the observation {self.name} holds a value that is not finite")
            return x
        x = np.moveaxis(x, (self.height_axis + 1, self.height_axis + 2), (1, 2))
        x = self._cast(x.reshape(*x.shape[:3], -1), self.dtype)
        if not self.is_pixels:
            x = np.nan_to_num(x, nan=0, posinf=0, neginf=0)  # Depth cameras mark a missing reading this way.
        return x if x.shape[1:] == self.shape else np.stack([self._resize(image) for image in x])

    def _cast(self, x: NDArray[Any], dtype: str) -> NDArray[Any]:
        """Return a copy of `x` as `dtype`. Rounding to float32 is allowed, and any other change is refused."""
        if np.can_cast(x.dtype, dtype):
            return x.astype(dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = x.astype(dtype)
        changed = np.isfinite(x) & ~np.isfinite(cast) if dtype == "float32" else cast != x
        if not changed.any():
            return cast
        found = f"the observation {self.name} holds {x[changed][0]:g}"
        if dtype == "float32":
            raise UserError(f"{found}, which is too large for float32; scale it in a wrapper")
        raise UserError(f"{found}, but its space says {self.space.dtype}; declare a Box of floats, or fix the value")

    def _resize(self, image: NDArray[Any]) -> NDArray[Any]:
        # Depths are not averaged, because that would invent a surface between two objects.
        method = PIL.Image.Resampling.BILINEAR if self.is_pixels else PIL.Image.Resampling.NEAREST
        parts = [image] if self.is_pixels and image.shape[2] == 3 else np.moveaxis(image, 2, 0)
        size = self.shape[1], self.shape[0]
        return np.dstack([np.asarray(PIL.Image.fromarray(x).resize(size, method)) for x in parts])


class Observations:
    """Chooses the leaves of an observation space that a model uses, and refuses those that it cannot take.

    Attributes:
        encoded: The inputs that the encoder reads, in the order of the space.
        decoded: The inputs that the decoder predicts.
        inputs: The inputs that are in either list.
        unused: The names of all other leaves.
    """

    def __init__(self, space: Space[Any], model: ModelConfig, image_size: tuple[int, int] | None = None) -> None:
        self.space, self.image_size = space, image_size
        found = [_describe(route, leaf, image_size, model.flatten_keys) for route, leaf in leaves(space)]
        found = [x for x in found if not (x.key in (*FLAGS, "reward") or x.key.startswith("log_"))]
        self.encoded = _select(found, model, "encoder")
        decodes = model.kind == "dreamer" and model.rep_loss == "dreamer"
        self.decoded = _select(found, model, "decoder") if decodes else []
        self.inputs = [x for x in found if x in self.encoded or x in self.decoded]
        self.unused = [x.key for x in found if x not in self.inputs]
        names = [x.name for x in self.inputs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two observations would be named {twice[0]}; rename one in a wrapper")
        if image_size and not any(x.is_image for x in self.inputs):
            raise UserError("env.image_size is set, but no observation in use is an image")

    def read(self, obs: Any) -> tuple[dict[str, Any], bool]:
        """Return the encoder's inputs [N, ...] from one observation or a stack of them, and whether it was a stack."""
        if isinstance(obs, Mapping) and not isinstance(self.space, spaces.Dict):
            obs = pick(obs, ("observation",), "the observation")
        first = self.encoded[0]
        batched = _pick_array(obs, first).ndim > len(first.space.shape or ())
        return self.convert(obs, self.encoded, batched), batched

    def convert(self, obs: Any, inputs: list[Input], batched: bool = False) -> dict[str, NDArray[Any]]:
        """Return the given inputs as arrays [N, ...]. N is 1 unless `obs` is `batched`."""
        rows = {}
        for x in inputs:
            value = _pick_array(obs, x) if batched else _pick_array(obs, x)[None]
            shape = x.space.shape or ()
            is_one_number = value[0].size == math.prod(shape) == 1
            if value.shape[1:] != shape and not is_one_number:
                raise UserError(f"the observation {x.key} has the shape {value.shape[1:]}, but its space says {shape}")
            rows[x.name] = x.convert(value)
        return rows

    def __str__(self) -> str:
        def listed(inputs: list[Input]) -> str:
            return ", ".join(f"{x.name} ({'×'.join(map(str, x.shape))})" for x in inputs)

        text = f"observes {listed(self.encoded)}"
        if self.decoded and self.decoded != self.encoded:
            text += f"; predicts {listed(self.decoded)}"
        return text + (f"; ignores {', '.join(self.unused)}" if self.unused else "")


def _pick_array(obs: Any, x: Input) -> NDArray[Any]:
    value = pick(obs, x.route, "the observation")
    array = pick_numbers(obs, x.route, "the observation")
    # The value under a mask is a filler, not a reading, so it counts as NaN.
    return np.where(value.mask, np.nan, array) if np.ma.is_masked(value) else array


def _describe(route: Route, space: Space[Any], image_size: tuple[int, int] | None, flatten: str | None) -> Input:
    """Decide whether a leaf is an image or a vector, and give it its name, shape and stored dtype."""
    path = "/".join(map(str, route))
    shape, height_axis = tuple(space.shape or ()), 0
    dtype = "uint8" if space.dtype in (np.uint8, np.bool_) or not isinstance(space, spaces.Box) else "float32"
    # Height and width are the largest two neighbouring axes. The others, such as stacked frames, become channels.
    sides = [min(pair) for pair in pairwise(shape)] if isinstance(space, spaces.Box) and len(shape) <= 4 else []
    if max(sides, default=0) >= MIN_SIDE and not (flatten and re.match(flatten, path or "observation")):
        height_axis = sides.index(max(sides))
        size = shape[height_axis : height_axis + 2]
        shape = (*(image_size or size), math.prod(shape) // math.prod(size))
        dtype = "float32" if space.dtype == np.bool_ else dtype  # A mask is not on the scale of pixels.
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        shape = (sum(choices(space)[0]),)
    else:
        shape = (math.prod(shape),)
    name = path or ("image" if len(shape) == 3 else "observation")
    return Input(f"obs_{name}" if name in RESERVED else name, route, shape, dtype, space, height_axis)


def _select(found: list[Input], model: ModelConfig, part: str) -> list[Input]:
    """Return the inputs that the patterns of the `encoder` or `decoder` match, and check that it can take them."""
    config, section = getattr(model, part), f"model.{part}"
    cnn_keys, mlp_keys = config.cnn_keys or model.encoder.cnn_keys, config.mlp_keys or model.encoder.mlp_keys
    chosen = [x for x in found if re.match((cnn_keys if x.is_image else mlp_keys) or "", x.key)]
    if not chosen:
        there = ", ".join(f"{x.key} ({'image' if x.is_image else 'vector'})" for x in found) or "none"
        raise UserError(f"{section}.mlp_keys and .cnn_keys match no observation; there are: {there}")
    factor = 2 ** len(config.mults)
    images = [x for x in chosen if x.is_image]
    for x in chosen:
        leave_out = f"leave it out with {section}.mlp_keys='(?!{re.escape(x.key)}$)'"
        if not isinstance(x.space, SUPPORTED):
            raise UserError(f"the observation {x.key} is a {type(x.space).__name__}, not numbers; {leave_out}")
        if not x.is_image and x.shape[0] > MAX_VECTOR:
            size = f"has {x.shape[0]:,} entries, past the limit of {MAX_VECTOR:,} for a vector"
            raise UserError(f"the observation {x.key} {size}; make it an image [H, W, C] in a wrapper, or {leave_out}")
        if x.is_image and (x.shape[0] % factor or x.shape[1] % factor or x.shape[:2] != images[0].shape[:2]):
            needs = f"{section} needs one size for all images, with sides that are multiples of {factor}"
            advice = "set env.image_size, or model.flatten_keys if it is not an image"
            raise UserError(f"the image {x.key} is {x.shape[0]}×{x.shape[1]}, and {needs}; {advice}")
    return chosen

"""Latents on their way from the device to the replay."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_tools.models.rssm import Latent
from rl_tools.training.replay import LATENTS, Place, Replay
from trainkeel.torch import to_device

MOST = 64  # Each entry that is held costs every later update a look.


class WriteBack:
    """Holds new latents on the device until something else has waited for it, so that no update has to.

    `starts` gives what the replay would hold had they been written at once, so the delay changes no result.
    """

    def __init__(self, replay: Replay, classes: int, device: torch.device) -> None:
        self.replay, self.classes, self.device = replay, classes, device
        self._held: list[tuple[Place, dict[str, Tensor]]] = []

    def add(self, place: Place, latent: Latent) -> None:
        """z is kept as its classes, and h, which lies in ±1, at half precision."""
        if len(self._held) >= MOST:
            self.flush()
        self._held.append((place, {"stoch": latent.stoch.argmax(-1).byte(), "deter": latent.deter.half()}))

    def flush(self) -> None:
        held, self._held = self._held, []
        for place, latents in held:
            self.replay.write_latents(place, {name: x.cpu().numpy() for name, x in latents.items()})

    def starts(self, windows: Place) -> Latent:
        """The state before each of the windows."""
        before = (windows[0][:, 0] - 1) % self.replay.size, windows[1][:, 0]
        found = {name: to_device(self.replay.arrays[name][before], self.device) for name in LATENTS}
        for place, latents in self._held:
            same = self._numbers(before)[:, None] == self._numbers(place)
            if len(hits := np.flatnonzero(same.any(1))):
                last = same.shape[1] - 1 - same[hits, ::-1].argmax(1)  # Of overlapping windows, the last is written.
                target, source = to_device(np.stack([hits, last]), self.device)
                for name, x in latents.items():
                    found[name][target] = x.flatten(0, -2)[source]
        return Latent(torch.eye(self.classes, device=self.device)[found["stoch"].long()], found["deter"].float())

    def _numbers(self, place: Place) -> NDArray[np.int64]:
        return (place[0] * self.replay.environments + place[1]).ravel()

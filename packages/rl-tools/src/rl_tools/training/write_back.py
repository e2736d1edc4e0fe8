"""Writing new latent states back to the replay, without making an update wait for the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_tools.models.rssm import Latent
from rl_tools.training.replay import LATENTS, Place, Replay
from trainkeel.torch import to_device

MAX_HELD = 64  # Every update searches all the entries that are held, so their number is limited.


class WriteBack:
    """Holds new latents on the device, until `flush` is called at a moment when the device is idle anyway.

    `starts` returns what the replay would hold if they had been written at once, so the delay changes no result.
    With 0 `classes`, the agent is not recurrent, and nothing is kept.
    """

    def __init__(self, replay: Replay, classes: int, device: torch.device) -> None:
        self.replay, self.classes, self.device = replay, classes, device
        self._held: list[tuple[Place, dict[str, Tensor]]] = []

    def add(self, place: Place, latent: Latent) -> None:
        """Hold latents for a place in the replay. z is kept as class indices, and h, which lies in ±1, as float16."""
        if not self.classes:
            return
        if len(self._held) >= MAX_HELD:
            self.flush()
        self._held.append((place, {"stoch": latent.stoch.argmax(-1).byte(), "deter": latent.deter.half()}))

    def flush(self) -> None:
        held, self._held = self._held, []
        for place, latents in held:
            self.replay.write_latents(place, {name: x.cpu().numpy() for name, x in latents.items()})

    def starts(self, windows: Place) -> Latent:
        """Return the latent state of the row before each window."""
        before = (windows[0][:, 0] - 1) % self.replay.size, windows[1][:, 0]
        found = {name: to_device(self.replay.arrays[name][before], self.device) for name in LATENTS}
        for place, latents in self._held:
            same = self._flat_indices(before)[:, None] == self._flat_indices(place)
            hits = np.flatnonzero(same.any(1))
            if len(hits):
                last = same.shape[1] - 1 - same[hits, ::-1].argmax(1)  # Where windows overlap, the last one wins.
                target, source = to_device(np.stack([hits, last]), self.device)
                for name, x in latents.items():
                    found[name][target] = x.flatten(0, -2)[source]
        return Latent(torch.eye(self.classes, device=self.device)[found["stoch"].long()], found["deter"].float())

    def _flat_indices(self, place: Place) -> NDArray[np.int64]:
        """Return one number for each pair of row and environment."""
        return (place[0] * self.replay.environments + place[1]).ravel()

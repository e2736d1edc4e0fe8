"""All scores of a set of results, beside the baselines'."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layered_flux.boxes import Box
from layered_flux.design import Design
from layered_flux.evaluation.baselines import BASELINES
from layered_flux.evaluation.scores import Scores, flattened, score_design
from trainkeel.errors import UserError
from trainkeel.files import PathLike
from trainkeel.ranks import Ranks
from trainkeel.vision import Moments, frechet_distance

if TYPE_CHECKING:
    from torch import nn


class Tally:
    """Takes one design at a time, so memory stays flat.

    Args:
        features, feature_weights: The network for FID, as for `FeatureNetwork`; None for no FID.
    """

    def __init__(
        self, features: "str | nn.Module | None" = None, feature_weights: PathLike | None = None, device: str = "cpu"
    ) -> None:
        self.scores = {name: Scores() for name in ("", *BASELINES)}
        self.moments = {name: (Moments(), Moments()) for name in ("Layer FID", "Composite FID")}
        self.network = None
        if features is None and feature_weights is not None:
            raise UserError("--feature-weights has no effect without --features, the network that they are for")
        if features is not None:
            import torch

            from trainkeel.vision.features import FeatureNetwork

            self.network = FeatureNetwork(features, torch.device(device), feature_weights)

    def add(
        self, truth: Design, boxes: Sequence[Box], result: Design, windows: Sequence[Box], merged: np.ndarray
    ) -> None:
        """The baselines get the true `boxes`, and all are scored inside the same `windows`."""
        self.scores[""] += score_design(truth, result, windows, merged)
        for name, baseline in BASELINES.items():
            self.scores[name] += score_design(truth, baseline(truth.image, boxes), windows)
        if self.network is None:
            return
        for side, (design, whole) in enumerate(((truth, truth.image), (result, flattened(merged)))):
            self._observe(self.moments["Composite FID"][side], whole)
            for layer, box in zip(design.layers, windows, strict=True):
                self._observe(self.moments["Layer FID"][side], flattened(layer.within(box).pixels))

    def _observe(self, moments: Moments, pixels: np.ndarray) -> None:
        import torch

        assert self.network is not None
        moments.update(self.network(torch.tensor(pixels).permute(2, 0, 1)[None])[0].numpy())

    def summary(self, ranks: Ranks | None = None) -> dict[str, Any]:
        gathered = (ranks or Ranks()).gather((self.scores, self.moments))
        totals = {name: sum((scores[name] for scores, _ in gathered), Scores()) for name in self.scores}
        found: dict[str, Any] = totals[""].means()
        for name in self.moments if self.network else ():
            a, b = Moments(), Moments()
            for _, moments in gathered:
                a.merge(moments[name][0])
                b.merge(moments[name][1])
            found[name] = frechet_distance(a.mean, a.covariance, b.mean, b.covariance)
        counts = {"designs": len(totals[""].values["Composite PSNR"]), "layers": len(totals[""].values["Layer PSNR"])}
        return found | counts | {"baselines": {name: totals[name].means() for name in BASELINES}}

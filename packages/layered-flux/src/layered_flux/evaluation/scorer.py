"""Accumulate all scores of a set of results, and those of the baselines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from layered_flux.designs.boxes import Box
from layered_flux.designs.design import Design, Layer
from layered_flux.evaluation.baselines import BASELINES, all_baselines
from layered_flux.evaluation.layer_scores import DesignScore, by_kind, compare, standard_error, summarise
from layered_flux.evaluation.published_scores import Scores, flattened, mean_scores, score_design, windows_of
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.ranks import Ranks
from trainkeel.vision import Moments, frechet_distance

if TYPE_CHECKING:
    from torch import nn

EMPTY = Layer.at(np.zeros((1, 1, 4), np.uint8), 0, 0)  # A true layer without a partner is scored against this.
MODEL = "model"  # The key of the results' own scores, beside those of the baselines.


class Scorer:
    """Scores one design at a time, so that no pictures are kept in memory.

    Args:
        features: The network for FID, as `FeatureNetwork` takes it. Without one, FID is not computed.
        feature_weights: A file with that network's weights.
        device: The device for that network.
    """

    def __init__(
        self, features: "str | nn.Module | None" = None, feature_weights: PathLike | None = None, device: str = "cpu"
    ) -> None:
        self.scores: dict[str, Scores] = {name: [] for name in (MODEL, *BASELINES)}
        self.compared: list[DesignScore] = []
        self.moments = {name: (Moments(), Moments()) for name in ("Layer FID", "Composite FID")}
        self.network = None
        if features is None and feature_weights is not None:
            raise UserError("--feature-weights has no effect without --features, the network that they are for")
        if features is not None:
            import torch

            from trainkeel.vision.fidelity import FeatureNetwork

            self.network = FeatureNetwork(features, torch.device(device), feature_weights)

    def add(
        self, truth: Design, boxes: Sequence[Box], result: Design, by_index: bool, slots: Sequence[Box] | None
    ) -> None:
        """Score one result and the baselines, which are given the true `boxes`.

        `by_index` is passed to `compare`, and `slots`, the layer boxes that the result states, to `windows_of`.
        """
        compared = compare(truth, result, by_index, boxes)
        self.compared.append(compared)
        windows, merged = windows_of(boxes, truth.size, slots), result.merged
        partners = (EMPTY if x.partner is None else result.layers[x.partner] for x in compared.layers)
        result = replace(result, layers=tuple(partners))
        self.scores[MODEL] += score_design(truth, result, windows, merged)
        for name, baseline in all_baselines(truth.image, boxes).items():
            self.scores[name] += score_design(truth, baseline, windows)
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
        """Gather the results of all ranks, and return their mean scores and counts."""
        ranks = ranks or Ranks()
        gathered = ranks.gather((self.scores, self.moments))
        # Restore the order in which the designs were dealt to the ranks, since the standard error depends on it.
        compared = [x for turn in zip_longest(*ranks.gather(self.compared)) for x in turn if x is not None]
        means = {name: mean_scores([x for scores, _ in gathered for x in scores[name]]) for name in self.scores}
        found: dict[str, Any] = means.pop(MODEL) | summarise(compared)
        found["alpha_iou_se"] = standard_error(compared)
        for name in self.moments if self.network else ():
            a, b = Moments(), Moments()
            for _, moments in gathered:
                a.merge(moments[name][0])
                b.merge(moments[name][1])
            found[name] = frechet_distance(a.mean, a.covariance, b.mean, b.covariance)
        counts = {"designs": len(compared), "layers": sum(len(design.layers) for design in compared)}
        counts["predicted_layers"] = sum(design.predicted for design in compared)
        paired = dict(Counter("index" if design.by_index else "assignment" for design in compared))
        return found | counts | {"paired": paired, "by_type": by_kind(compared), "baselines": means}

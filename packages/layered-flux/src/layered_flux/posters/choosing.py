"""Choosing among the finder's candidates."""

import numpy as np

from layered_flux.boxes import Box
from layered_flux.posters.finding import find_candidates
from layered_flux.posters.networks import PosterNetworks


def choose_boxes(networks: PosterNetworks, picture: np.ndarray) -> list[tuple[Box, str]]:
    found = [x for x in find_candidates(networks.finder, picture) if x.score > 0.5]
    return [(x.box, x.kind) for x in sorted(found, key=lambda x: x.height)]

"""The feature statistics of a set of images, and the .npz file that caches them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.errors import UserError
from trainkeel.io.arrays import Npz, open_npz
from trainkeel.io.atomic import PathLike, atomic_file
from trainkeel.vision.fidelity.feature_networks import INCEPTION, INCEPTION_FEATURES, INCEPTIONS, PYTORCH_FID

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# The arrays of a statistics file: the kinds of value that each may have, and its number of axes.
ARRAYS = {
    "format_version": ("iu", 0),
    "mu": ("f", 1),
    "sigma": ("f", 2),
    "features": ("f", 2),
    "network": ("U", 0),
    "fingerprint": ("U", 0),
    "source": ("U", 0),
    "count": ("iu", 0),
    "image_size": ("iu", 1),
    "inception_score": ("f", 0),
}


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """What the scores need to know about a set of images. What another tool's file does not say is None.

    Args:
        name: What results and messages call the images.
        network: The name of the feature network.
        mean: The mean of the features, [D].
        covariance: Their covariance, [D, D].
        count: The number of images behind the mean and the covariance.
        features: The features of single images, [n, D], for precision and recall.
        fingerprint: A hash of the network's weights.
        image_size: The images' height and width.
        inception_score: The images' Inception Score, if the network has logits.
        source: The name of the images that cached statistics were made from.
    """

    name: str
    network: str
    mean: np.ndarray
    covariance: np.ndarray
    count: int | None = None
    features: np.ndarray | None = None
    fingerprint: str | None = None
    image_size: tuple[int, int] | None = None
    inception_score: float | None = None
    source: str | None = None

    def describe(self) -> dict[str, Any]:
        """Describe the images for a table of results.

        Returns:
            `name`, `count`, `precision_recall_count`, `image_size` and, for cached statistics, `statistics_of`.
        """
        return {
            "name": self.name,
            **({"statistics_of": self.source} if self.source else {}),
            "count": self.count,
            "precision_recall_count": 0 if self.features is None else len(self.features),
            "image_size": list(self.image_size) if self.image_size else None,
        }

    def require_network(self, network: str, fingerprint: str | None) -> None:
        """Check that these statistics come from the given network.

        Args:
            network: The network's name.
            fingerprint: The hash of its weights. The weights are compared only if both hashes are known.

        Raises:
            UserError: The network or its weights differ.
        """
        if self.network != network:
            raise UserError(f"{self.name} holds statistics of the network {self.network}, not of {network}")
        if self.fingerprint and fingerprint and self.fingerprint != fingerprint:
            raise UserError(f"{self.name} holds statistics of {network} with other weights; compute them again")


def write_statistics(path: PathLike, statistics: FeatureStatistics) -> None:
    """Cache statistics in an .npz file. The moments are named `mu` and `sigma`, as in other FID tools."""
    values: dict[str, Any] = {key: getattr(statistics, key, None) for key in ARRAYS}
    values |= {"format_version": FORMAT_VERSION, "mu": statistics.mean, "sigma": statistics.covariance}
    values["source"] = statistics.source or statistics.name
    with atomic_file(path) as file:
        np.savez(file, **{key: value for key, value in values.items() if value is not None})


def read_statistics(path: Path, network: str) -> FeatureStatistics | None:
    """Return the statistics in an .npz file, or None if it has none. They must be those of `network`."""
    arrays = _read_arrays(path)
    if not arrays:
        return None
    mean, covariance, features = arrays["mu"], arrays["sigma"], arrays.get("features")
    size = len(mean)
    if not size or covariance.shape != (size, size) or (features is not None and features.shape[1] != size):
        shapes = ", ".join(f"{key} {list(arrays[key].shape)}" for key in ("mu", "sigma", "features") if key in arrays)
        raise UserError(f"{path}: the shapes do not fit together: {shapes}")
    metadata = {key: value.item() for key, value in arrays.items() if not value.ndim and key != "format_version"}
    if "network" not in metadata and network not in INCEPTIONS:
        raise UserError(f"{path} does not name its network; such statistics count as {INCEPTION}'s, not {network}'s")
    if metadata.get("count", 2) < 2:
        raise UserError(f"{path}: statistics need at least 2 images, but count is {metadata['count']}")
    if "network" not in metadata:
        metadata["network"] = _network_of_another_tool(path, network)
    if "image_size" in arrays:
        metadata["image_size"] = tuple(arrays["image_size"].tolist())
    statistics = FeatureStatistics(str(path), mean=mean, covariance=covariance, features=features, **metadata)
    statistics.require_network(network, None)
    if network in INCEPTIONS and size != INCEPTION_FEATURES:
        raise UserError(f"{path} holds statistics of {size} features, but {INCEPTION} has {INCEPTION_FEATURES}")
    return statistics


def _network_of_another_tool(path: Path, asked: str) -> str:
    """Return the kind of Inception that a file without a network's name is taken for."""
    with open_npz(path) as npz:
        if "mu_s" in npz:  # Only ADM's evaluator stores these moments of spatial features.
            return INCEPTION
    if asked == INCEPTION:
        log.warning(
            "%s does not say how its images were resized; if pytorch-fid or LSGM made it, use the features %s",
            *(path, PYTORCH_FID),
        )
    return asked


def _read_arrays(path: Path) -> Mapping[str, np.ndarray]:
    """Return the checked arrays of a statistics file, or nothing if the file holds no moments."""
    with open_npz(path) as npz:
        keys = [key for key in ARRAYS if key in npz]
        moments = [key for key in ("mu", "sigma") if key in keys]
        if not moments:
            return {}
        if len(moments) == 1:
            raise UserError(f"{path}: statistics need both mu and sigma, but it has only {moments[0]}")
        arrays = {}
        for key in keys if "format_version" in keys else moments:  # Another tool may mean other things by the rest.
            arrays[key] = _read_array(npz, key, path)
            if key == "format_version" and arrays[key] != FORMAT_VERSION:
                raise UserError(f"{path} has format version {arrays[key]}; this release reads {FORMAT_VERSION}")
    return arrays


def _read_array(npz: Npz, key: str, path: Path) -> np.ndarray:
    array = npz.read(key)
    kinds, axes = ARRAYS[key]
    if array.dtype.kind not in kinds or array.ndim != axes or (key == "image_size" and len(array) != 2):
        raise UserError(f"{path}: {key} cannot be {array.dtype} of the shape {list(array.shape)}")
    if kinds == "f" and not np.isfinite(array).all():
        raise UserError(f"{path}: {key} holds NaN or infinity")
    return array

"""Separating a layer from what is behind it, where a pixel is alpha · front + (1 − alpha) · back.

Pixels are float32 [N, 3], up to 255.
"""

from typing import NamedTuple

import numpy as np

from layered_flux.posters.views import largest_channel

# To brightness and two colour differences. JPEG keeps the first at full resolution and blurs the others.
YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
NETWORK_ERROR = 0.08  # The typical error of the matting network's coverage at an edge.
JPEG_NOISE = 3.0


class Pixels(NamedTuple):
    """Some pixels of a layer.

    Attributes:
        guess: The network's coverage, from 0 to 1, [N].
        error: How far off `back` may be, [N].
    """

    seen: np.ndarray
    back: np.ndarray
    guess: np.ndarray
    error: np.ndarray
    compressed: bool

    def project(self, front: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pixel: the alpha that explains it best, how far it is from that mix, and the contrast; all [N]."""
        axes = (YCC * np.array([[1], [0.15], [0.15]], np.float32) if self.compressed else YCC).T
        contrast, change = (front - self.back) @ axes, (self.seen - self.back) @ axes
        energy = np.einsum("nc,nc->n", contrast, contrast) + 1e-3
        alpha = np.einsum("nc,nc->n", change, contrast) / energy
        return alpha, largest_channel(np.abs(change - alpha.clip(0, 1)[:, None] * contrast)), np.sqrt(energy)

    def alpha(self, front: np.ndarray) -> np.ndarray:
        """Combine the network's guess with what the colours say, each weighted by how sure it is."""
        alpha, off, contrast = self.project(front)
        noise = JPEG_NOISE if self.compressed else 0.4
        variance = (noise**2 + np.square(2 * off) + np.square(self.error * (1 - alpha.clip(0, 1)))) / contrast**2
        # The network is rarely wrong where it is sure, and there even a fair measurement must not overrule it.
        doubt = np.square(NETWORK_ERROR * (0.3 + 5 * self.guess * (1 - self.guess)))
        alpha = self.guess + doubt / (doubt + variance) * (alpha.clip(0, 1) - self.guess)
        exact = (self.error <= 3) & (np.sqrt(variance) < 0.05)
        alpha = np.where(exact, self.project(front)[0], alpha)
        # What is within the noise of clear or of solid is that.
        margin = np.minimum(2 * np.sqrt(variance), 0.07)
        return np.asarray(np.where(alpha < margin, 0, np.where(alpha > 1 - margin, 1, alpha)))

    def ink(self, leniency: float = 0.12) -> np.ndarray | None:
        """Return the one colour [3] that the layer has, however thin its strokes are, or None if it has several.

        Args:
            leniency: The share of its pixels that may have another.
        """
        sure = self.guess > 0.7 * self.guess.max()
        some = Pixels(self.seen[sure], self.back[sure], self.guess[sure], self.error[sure], self.compressed)
        colour = np.median(some.seen, 0)
        for _ in range(2):  # The pixels that are farthest along the way to that colour are the ones fully covered.
            alpha = some.project(colour)[0]
            top = np.quantile(alpha, 0.9)
            colour = np.median(some.seen[alpha >= top - (0.1 if self.compressed else 0.02)], 0)
        alpha, off, contrast = some.project(colour)
        noise = 3 * JPEG_NOISE if self.compressed else 2
        # Shades of the colour look like less of it, but the network would have seen that they are solid.
        too_thin = (some.guess - alpha) * contrast > noise + (0.06 + 6 * (1 - some.guess)) * contrast
        if np.mean(too_thin | (off > noise + some.error * (1 - alpha.clip(0, 1)))) > leniency:
            return None
        if self.compressed and np.mean(self.error <= 3) > 0.8:
            # JPEG smears a stroke's hue over its surroundings, but keeps the sum.
            alpha = self.alpha(colour)[:, None]
            total = (self.seen - (1 - alpha) * self.back).sum(0) / max(alpha.sum(), 1)
            colour = (total + (colour - total) @ YCC[0]).clip(0, 255)
        return np.asarray(colour, np.float32)

    def front(self, near: np.ndarray) -> np.ndarray:
        """The layer's colours at its edge. The less of a pixel it covers, the more the `near` solid colour counts."""
        alpha = self.guess[:, None]
        left = self.seen - alpha * near - (1 - alpha) * self.back
        return np.asarray(near + left * alpha / (np.square(alpha) + 0.1 * np.square(1 - alpha) + 1e-6)).clip(0, 255)

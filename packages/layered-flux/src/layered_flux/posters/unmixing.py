"""Solving the matting equation, pixel = alpha · front + (1 − alpha) · back, where the background is known.

Colours are float32 [N, 3], from 0 to 255.
"""

from typing import NamedTuple

import numpy as np

from layered_flux.posters.filling.complete import EXACT
from layered_flux.posters.image_ops import largest_channel

# This matrix converts RGB to YCbCr. JPEG keeps the luma at full resolution and blurs the chroma.
YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
NETWORK_ERROR = 0.08  # The typical error of the matting network's coverage at an edge.
JPEG_NOISE = 3.0  # The typical error that JPEG adds to a pixel, in levels.


class Pixels(NamedTuple):
    """Some pixels of a layer.

    Attributes:
        seen: Their colours in the picture, [N, 3].
        back: The colours behind them, [N, 3].
        guess: The network's coverage, from 0 to 1, [N].
        error: How far off `back` may be, [N].
    """

    seen: np.ndarray
    back: np.ndarray
    guess: np.ndarray
    error: np.ndarray
    compressed: bool

    def project(self, front: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Project each pixel onto the line from its background colour to `front`.

        Returns:
            The alpha that explains the pixel best, its residual in levels, and the contrast of the two colours. All
            are [N].
        """
        axes = (YCC * np.array([[1], [0.15], [0.15]], np.float32) if self.compressed else YCC).T
        contrast, change = (front - self.back) @ axes, (self.seen - self.back) @ axes
        energy = np.einsum("nc,nc->n", contrast, contrast) + 1e-3
        alpha = np.einsum("nc,nc->n", change, contrast) / energy
        return alpha, largest_channel(np.abs(change - alpha.clip(0, 1)[:, None] * contrast)), np.sqrt(energy)

    def alpha(self, front: np.ndarray) -> np.ndarray:
        """Return alpha [N]: the network's guess and the alpha that the colours give, weighted by inverse variance."""
        measured, residual, contrast = self.project(front)
        clipped = measured.clip(0, 1)
        noise = JPEG_NOISE if self.compressed else 0.4
        variance = (noise**2 + np.square(2 * residual) + np.square(self.error * (1 - clipped))) / contrast**2
        # The network is rarely wrong where it is sure, and there even a fair measurement must not overrule it.
        guess_variance = np.square(NETWORK_ERROR * (0.3 + 5 * self.guess * (1 - self.guess)))
        blended = self.guess + guess_variance / (guess_variance + variance) * (clipped - self.guess)
        is_exact = (self.error <= EXACT) & (np.sqrt(variance) < 0.05)
        alpha = np.where(is_exact, measured, blended)
        # An alpha that is within the noise of 0 or 1 is rounded to that.
        margin = np.minimum(2 * np.sqrt(variance), 0.07)
        return np.asarray(np.where(alpha < margin, 0, np.where(alpha > 1 - margin, 1, alpha)))

    def ink(self, leniency: float = 0.12) -> np.ndarray | None:
        """Return the one colour [3] that the layer has, however thin its strokes are, or None if it has several.

        Args:
            leniency: The share of its pixels that may have another colour.
        """
        sure = self.guess > 0.7 * self.guess.max()
        inner = Pixels(self.seen[sure], self.back[sure], self.guess[sure], self.error[sure], self.compressed)
        colour = np.median(inner.seen, 0)
        for _ in range(2):  # The pixels that are farthest along the way to that colour are the ones fully covered.
            alpha = inner.project(colour)[0]
            top = np.quantile(alpha, 0.9)
            colour = np.median(inner.seen[alpha >= top - (0.1 if self.compressed else 0.02)], 0)
        alpha, residual, contrast = inner.project(colour)
        noise = 3 * JPEG_NOISE if self.compressed else 2
        # Shades of the colour look like less of it, but the network would have seen that they are solid.
        too_thin = (inner.guess - alpha) * contrast > noise + (0.06 + 6 * (1 - inner.guess)) * contrast
        if np.mean(too_thin | (residual > noise + inner.error * (1 - alpha.clip(0, 1)))) > leniency:
            return None
        if self.compressed and np.mean(self.error <= EXACT) > 0.8:
            # JPEG smears a stroke's hue over its surroundings, but keeps the sum.
            alpha = self.alpha(colour)[:, None]
            total = (self.seen - (1 - alpha) * self.back).sum(0) / max(alpha.sum(), 1)
            colour = (total + (colour - total) @ YCC[0]).clip(0, 255)
        return np.asarray(colour, np.float32)

    def front(self, near: np.ndarray) -> np.ndarray:
        """Return the foreground colours [N, 3] of edge pixels, given the `near` colours of solid pixels beside them.

        The less a pixel is covered, the less it tells about the foreground, and the closer it stays to `near`.
        """
        alpha = self.guess[:, None]
        unexplained = self.seen - alpha * near - (1 - alpha) * self.back
        correction = unexplained * alpha / (np.square(alpha) + 0.1 * np.square(1 - alpha) + 1e-6)
        return np.asarray(near + correction).clip(0, 255)

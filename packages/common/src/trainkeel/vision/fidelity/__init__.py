"""FID, precision, recall and the Inception Score of samples against a reference. This imports torch."""

from trainkeel.vision.fidelity.scorer import Scorer
from trainkeel.vision.fidelity.side import Side

__all__ = ["Scorer", "Side"]

"""FID, precision, recall and the Inception Score of samples against a reference."""

from tokenizer_train.fidelity.command import adm_fid_evaluator, fid
from trainkeel.vision import frechet_distance
from trainkeel.vision.fidelity import Scorer, Side

__all__ = ["Scorer", "Side", "adm_fid_evaluator", "fid", "frechet_distance"]

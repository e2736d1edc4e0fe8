"""FID, precision, recall and the Inception Score of samples against a reference."""

from tokenizer_train.fidelity.command import adm_fid_evaluator, fid
from tokenizer_train.fidelity.scorer import Scorer
from tokenizer_train.fidelity.side import Side

__all__ = ["Scorer", "Side", "adm_fid_evaluator", "fid"]

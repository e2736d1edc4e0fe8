"""Probability on tensors: the decoder's distributions, and the terms of the variational bound."""

"""Scores of a model, during training and after it."""

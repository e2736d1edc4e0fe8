"""Scores and pictures of tokenizers and priors."""

"""Training data: where designs come from, their cached encodings, and the batch of each step."""

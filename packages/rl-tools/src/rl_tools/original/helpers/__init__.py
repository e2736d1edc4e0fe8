"""Small tools for a training loop, under the names of the original project."""

"""Many runs of one training command: over a grid, over seeds, or by a search."""

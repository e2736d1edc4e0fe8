"""The networks. Their parameters have the names that the original Prologue checkpoints use."""

"""What exists for users of the original project: its helpers, its checkpoints and its run folders."""

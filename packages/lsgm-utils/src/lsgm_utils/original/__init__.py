"""What exists for users of NVlabs/LSGM, "the original": its checkpoints, arguments, data files and helpers."""

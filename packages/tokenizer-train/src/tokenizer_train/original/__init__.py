"""What users of the original project, Zyriix/prologue, need: its checkpoints, its configs and its helpers."""

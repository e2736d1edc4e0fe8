"""The checkpoints of the original project, Zyriix/prologue."""

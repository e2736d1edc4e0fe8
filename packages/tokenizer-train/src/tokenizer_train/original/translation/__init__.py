"""The YAML of the original project, Zyriix/prologue, read as our config."""

"""The files of the original project, Zyriix/prologue: its YAML and its checkpoint folders."""

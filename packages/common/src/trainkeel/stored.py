"""A released import path of `StoredModel`, which lives in `trainkeel.commands`."""

from trainkeel.commands.stored import StoredModel

__all__ = ["StoredModel"]

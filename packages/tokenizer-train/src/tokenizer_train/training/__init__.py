"""The two stages, as clients of the core's loop."""

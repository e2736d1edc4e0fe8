"""The generator of layered designs."""

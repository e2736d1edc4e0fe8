"""Filling in what a layer hid: by a flat colour, a gradient, a pattern or, failing those, a smooth blend."""

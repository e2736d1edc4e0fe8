"""Inpainting what a layer occluded: with a flat colour, a gradient, a pattern or, failing those, a smooth blend."""

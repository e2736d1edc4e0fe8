"""Layered designs on disk: sample folders, PSD and OpenRaster."""

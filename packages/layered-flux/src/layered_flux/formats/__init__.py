"""Layered designs on disk: sample folders, PSD files and OpenRaster files."""

"""SVG files, in which flat layers are paths and the others are embedded images."""

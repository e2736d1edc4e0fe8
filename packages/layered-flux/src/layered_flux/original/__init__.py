"""The files of SynLayers and CLD."""

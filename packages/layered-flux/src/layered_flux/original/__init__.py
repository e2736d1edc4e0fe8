"""Support for users of CLD and SynLayers: their config files, weights, checkpoints and helper functions."""

"""The images and tokens that models train on and are scored on."""

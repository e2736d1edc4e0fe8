"""The data that models train on."""
